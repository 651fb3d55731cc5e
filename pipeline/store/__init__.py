"""Files, hashes, the journal, the build lock and the shared cache. Knows no ONNX."""
