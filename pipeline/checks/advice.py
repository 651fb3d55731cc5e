"""The `verify` line to paste when the guessed inputs will not do."""

import math
from collections.abc import Mapping

import onnx

from pipeline.checks.tolerance import is_float
from pipeline.graph.elements import dtype_of
from pipeline.graph.interface import shape_of
from pipeline.util.toml_text import toml_value


def verify_advice(inputs: Mapping[str, onnx.ValueInfoProto], sizes: Mapping[str, list[int]]) -> str:
    """The line that would let the user say what the guesses missed."""
    tables: dict[str, dict[str, object]] = {"shapes": {}, "ranges": {}, "values": {}}
    for name, value in inputs.items():
        dtype = dtype_of(value)
        if dtype is None or dtype.kind == "O":
            continue
        if shape_of(value) != sizes[name]:
            tables["shapes"][name] = sizes[name]
        if math.prod(sizes[name]) == 1 and not is_float(dtype):
            tables["values"][name] = True if dtype.kind == "b" else 1
        else:
            tables["ranges"][name] = [0, 1]
    verify = {key: entries for key, entries in tables.items() if entries}
    real = 'verify = { inputs = "inputs.npz" }'
    return f"add verify = {toml_value(verify)} with the right numbers, or {real}" if verify else f"add {real}"
