"""Doing one job, in a worker process. Each module takes its order and returns the result as JSON data."""
