"""Finding the steps that make a backend take a model, by trying them on a copy."""
