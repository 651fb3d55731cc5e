"""Where artifacts ship to. `catalog` names the backends, and `drive` puts one to work; each has a module of its own."""
