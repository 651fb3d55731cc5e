"""The child process in which onnxruntime and the other runtimes run, since they can crash or hang.

The modules of this package run inside that child, and are reached only through `call`.
"""

import os
import threading
from typing import Any

from pipeline.errors import BuildError
from pipeline.process import Child

DEFAULT_TIMEOUT_SECONDS = 600.0

_child = Child(preload=["onnxruntime"], quiet=True)
_turn = threading.Lock()


def warm_up() -> None:
    """Start the child now, so that its imports overlap other work."""
    _child.start()


def call(function: str, *arguments: object) -> Any:
    """Run "module:name" of this package in the child. Raises `ChildDied` after a crash or past the time limit."""
    with _turn:
        return _child.call(f"{__name__}.{function}", *arguments, timeout=_timeout())


def _timeout() -> float:
    text = os.environ.get("ZOOMAKE_TIMEOUT", "").strip()
    try:
        seconds = float(text) if text else DEFAULT_TIMEOUT_SECONDS
    except ValueError:
        seconds = 0
    if not 0 < seconds < 1e9:
        raise BuildError(f'"{text}" is no time limit', where="ZOOMAKE_TIMEOUT", fix="give seconds, such as 600")
    return seconds
