"""What is stored in an artifact's folder and beside it. It imports neither onnx nor numpy."""
