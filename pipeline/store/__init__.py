"""Hashes, atomic writes, job records, the lock and the shared cache. Knows no ONNX."""
