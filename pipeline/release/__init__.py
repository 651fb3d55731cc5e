"""Releases: publishing, pulling, comparing and reproducing them. It imports neither onnx nor numpy."""
