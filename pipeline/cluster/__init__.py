"""Building on a Dask cluster: one model a task, with every file passing through the shared cache."""
