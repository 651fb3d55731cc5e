"""Searches among the variants of a target: for a cure, or for the layers to keep wider."""
