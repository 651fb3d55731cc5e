"""Deciding what is fresh, and having the rest restored or run. It imports neither onnx nor numpy."""
