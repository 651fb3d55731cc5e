"""The child process in which onnxruntime and the other runtimes run, since they can crash or hang.

The modules of this package run inside that child, and are reached only through `call`.
"""

import threading
from typing import Any

from pipeline.process import Child
from pipeline.settings import number_setting

_child = Child(preload=["onnxruntime"], quiet=True)
_turn = threading.Lock()


def warm_up() -> None:
    """Start the child now, so that its imports overlap other work."""
    _child.start()


def call(function: str, *arguments: object) -> Any:
    """Run "module:name" of this package in the child. Raises `ChildDied` after a crash or past the time limit."""
    timeout = number_setting("ZOOMAKE_TIMEOUT", 600, lowest=0.001, highest=10**9)
    with _turn:
        return _child.call(f"{__name__}.{function}", *arguments, timeout=timeout)
