"""Searching for the layers that a narrowing step should keep in full precision."""
