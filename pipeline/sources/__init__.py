"""Where models come from: downloads, archives and exporters. Knows no ONNX."""
