"""Telling people and programs what a build did: the index, the sums, the log of the last run and the page."""
