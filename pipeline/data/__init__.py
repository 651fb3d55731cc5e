"""Data sets: real samples for a model, from an `.npz` file, images, text or audio."""
