"""The child processes in which onnxruntime and the other runtimes run, since they can crash or hang.

Each runtime has a child of its own, so that one which damages its memory cannot make another crash.
The functions of this package run inside a child, through `call`. Each imports its runtime in its body, so that the
caller can name it without loading that runtime.
"""

import threading
from collections.abc import Callable

from pipeline.errors import out_of_memory
from pipeline.util.process import Arguments, Child, ChildDied, ChildKilled, ChildTimedOut, Result
from pipeline.util.settings import number_setting

_ONNXRUNTIME = "onnxruntime"

_children = {_ONNXRUNTIME: Child(preload=["onnxruntime"], quiet=True)}
_used: set[str] = set()
"""The runtimes whose present child has answered a call."""
_turn = threading.Lock()


def warm_up() -> None:
    """Start onnxruntime's child now, so that its imports overlap other work."""
    _children[_ONNXRUNTIME].start()


def time_limit() -> float:
    """The seconds that a runtime or a converter gets for one call."""
    return number_setting("ZOOMAKE_TIMEOUT", 600, lowest=0.001, highest=10**9)


def call(function: Callable[[*Arguments], Result], *arguments: *Arguments, runtime: str = _ONNXRUNTIME) -> Result:
    """Run a function of this package in the child of `runtime`. Raises `ChildDied` on a crash or a timeout."""
    with _turn:
        was_used = runtime in _used
        try:
            return _call(runtime, function, *arguments)
        except ChildDied as ending:
            if not was_used or isinstance(ending, ChildTimedOut):
                raise
        return _call(runtime, function, *arguments)  # in a fresh process: an earlier model may have done the damage


def _call(runtime: str, function: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
    _used.add(runtime)
    try:
        return _children.setdefault(runtime, Child(quiet=True)).call(function, *arguments, timeout=time_limit())
    except ChildDied as ending:
        _used.discard(runtime)
        if isinstance(ending, ChildKilled):
            raise out_of_memory(f"the runtime {ending}, which is how the system frees memory") from None
        raise
