"""zoomake beside its alternatives. `./doit bench` runs them."""
