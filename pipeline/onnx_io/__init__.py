"""Reading and writing ONNX files, with the large tensors left on disk until they are needed."""
