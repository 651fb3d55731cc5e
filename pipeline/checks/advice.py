"""What a user takes away from a check that did not pass: a `verify` line to paste, and the input that failed."""

import json
import math
import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx

from pipeline.checks.route import dtype_of
from pipeline.checks.snapshot import Values
from pipeline.checks.tolerance import is_float
from pipeline.graph.interface import shape_of


def verify_advice(inputs: Mapping[str, onnx.ValueInfoProto], sizes: Mapping[str, list[int]]) -> str:
    """The line that would let the user say what the guesses missed."""
    tables: dict[str, list[str]] = {"shapes": [], "ranges": [], "values": []}
    for name, value in inputs.items():
        key, dtype = _toml_string(name), dtype_of(value)
        if dtype is None or dtype.kind == "O":
            continue
        if shape_of(value) != sizes[name]:
            tables["shapes"].append(f"{key} = {sizes[name]}")
        if math.prod(sizes[name]) == 1 and not is_float(dtype):
            tables["values"].append(f"{key} = {'true' if dtype.kind == 'b' else 1}")
        else:
            tables["ranges"].append(f"{key} = [0, 1]")
    line = ", ".join(f"{key} = {{ {', '.join(entries)} }}" for key, entries in tables.items() if entries)
    real = 'verify = { inputs = "inputs.npz" }'
    return f"add verify = {{ {line} }} with the right numbers, or {real}" if line else f"add {real}"


def save_feed(feed: Values, path: Path) -> None:
    """Write the tensors of a feed as an `.npz` that `verify.inputs` can read."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w") as archive:  # numpy.savez would take an input named "file" for its own parameter
        for name, value in feed.items():
            if isinstance(value, np.ndarray):
                portable = {"O": str, "V": np.float32}.get(value.dtype.kind, value.dtype)
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, value.astype(portable), allow_pickle=False)


def _toml_string(text: str) -> str:
    """JSON's escapes are TOML's too, but JSON leaves some unprintable characters as they are."""
    escaped = json.dumps(text, ensure_ascii=False)
    return "".join(letter if letter.isprintable() else f"\\U{ord(letter):08x}" for letter in escaped)
