"""`models.toml` as frozen dataclasses. Knows no ONNX."""
