"""What a user takes away from a check that did not pass: a `verify` line to paste, and the input that failed."""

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
from pipeline.manifest.writing import toml_value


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


def save_feed(feed: Values, path: Path) -> None:
    """Write the tensors of a feed as an `.npz` that `verify.inputs` can read."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w") as archive:  # numpy.savez would take an input named "file" for its own parameter
        for name, value in feed.items():
            if isinstance(value, np.ndarray):
                portable = {"O": str, "V": np.float32}.get(value.dtype.kind, value.dtype)
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, value.astype(portable), allow_pickle=False)
