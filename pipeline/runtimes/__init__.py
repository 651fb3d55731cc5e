"""The child process in which onnxruntime and the other runtimes run, since they can crash or hang.

The functions of this package run inside that child, through `call`. Each imports its runtime in its body, so that the
caller can name it without loading that runtime.
"""

import threading
from collections.abc import Callable

from pipeline.errors import out_of_memory
from pipeline.util.process import Arguments, Child, ChildKilled, Result
from pipeline.util.settings import number_setting

_child = Child(preload=["onnxruntime"], quiet=True)
_turn = threading.Lock()


def warm_up() -> None:
    """Start the child now, so that its imports overlap other work."""
    _child.start()


def time_limit() -> float:
    """The seconds that a runtime or a converter gets for one call."""
    return number_setting("ZOOMAKE_TIMEOUT", 600, lowest=0.001, highest=10**9)


def call(function: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
    """Run a function of this package in the child. Raises `ChildDied` after a crash or past the time limit."""
    with _turn:
        try:
            return _child.call(function, *arguments, timeout=time_limit())
        except ChildKilled as ending:
            raise out_of_memory(f"the runtime {ending}, which is how the system frees memory") from None
