"""Finding steps, and running one from a file to a file."""
