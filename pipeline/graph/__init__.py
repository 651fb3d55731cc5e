"""Analysing and editing ONNX graphs: what the steps, checks and backends share."""
