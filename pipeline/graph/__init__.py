"""Model files with lazy weights, the lossless bridge to graphsurgeon, and helpers for matching."""
