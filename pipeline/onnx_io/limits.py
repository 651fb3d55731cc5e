"""The limits on a model file. They are judged before it is read, so this module does not import onnx."""

import os
from pathlib import Path

from pipeline.errors import BuildError
from pipeline.onnx_io.wire import PROTOBUF_LIMIT
from pipeline.store.file_types import describe_wrong_format

TEXT_SUFFIX = ".onnxtxt"
MAX_TEXT_BYTES = 64 << 20
MAX_SUBGRAPH_DEPTH = 31
"""Protobuf parses messages to a depth of 100, and each level of subgraphs takes three."""


def is_text(name: str) -> bool:
    return name.lower().endswith(TEXT_SUFFIX)


def is_oversized(path: str | Path, name: str = "") -> bool:
    limit = MAX_TEXT_BYTES if is_text(name or str(path)) else PROTOBUF_LIMIT
    try:
        return os.path.getsize(path) > limit
    except (OSError, ValueError):  # whoever reads the file reports that
        return False


def refuse_oversized(path: str | Path, name: str = "") -> None:
    """`name` is what the error calls the file, and its suffix tells text from binary."""
    name = name or str(path)
    if not is_oversized(path, name):
        return
    if is_text(name):
        raise BuildError(f"{name} is larger than the limit of {MAX_TEXT_BYTES >> 20} MiB", fix="save it as an .onnx")
    what, fix = describe_wrong_format(Path(path)) or (
        f"it takes {os.path.getsize(path) / 1e9:.1f} GB, and one holds 2 GB at most",
        "name the model and not its data file, or export it with external data",
    )
    raise BuildError(f"{name} is not an ONNX model: {what}", fix=fix)


def too_deep(name: str) -> BuildError:
    return BuildError(
        f"{name} is nested past the limit of {MAX_SUBGRAPH_DEPTH} levels of subgraphs, which is protobuf's",
        fix="export it with fewer If, Loop and Scan nodes inside each other; onnx itself cannot load it",
    )
