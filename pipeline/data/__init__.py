"""Data sets: real samples for a model, from an `.npz` file or a folder of images."""
