"""The child processes in which onnxruntime and the other runtimes run, since they can crash or hang.

Each runtime has a child of its own, so that one which damages its memory cannot make another crash.
The functions of this package run inside a child, through `call` or a `Session`. Each imports its runtime in its
body, so that the caller can name it without loading that runtime.
"""

import threading
from collections.abc import Callable

from pipeline.errors import out_of_memory
from pipeline.util.process import Arguments, Child, ChildDied, ChildKilled, ChildTimedOut, Interpreter, Result
from pipeline.util.settings import number_setting

ONNXRUNTIME = "onnxruntime"

_children = {ONNXRUNTIME: Child(preload=["onnxruntime", "pipeline.runtimes.ort"], quiet=True)}
_turn = threading.Lock()


def child(runtime: str, *, quiet: bool = True, interpreter: Interpreter | None = None) -> Child:
    """The keywords count the first time that a runtime is named."""
    return _children.setdefault(runtime, Child(quiet=quiet, interpreter=interpreter))


def warm_up() -> None:
    """Start onnxruntime's child now, so that its imports overlap other work."""
    child(ONNXRUNTIME).start()


def restart() -> None:
    """End every runtime's child. The next call starts a new one, whose memory has no past."""
    for each in _children.values():
        each.close()


def time_limit() -> float:
    """The seconds that a runtime or a converter gets for one call."""
    return number_setting("ZOOMAKE_TIMEOUT", 600, lowest=0.001, highest=10**9)


def call(function: Callable[[*Arguments], Result], *arguments: *Arguments, runtime: str = ONNXRUNTIME) -> Result:
    """Run a function of this package in the child of `runtime`. Raises `ChildDied` on a crash or a timeout."""
    was_running = child(runtime).is_running
    try:
        return call_once(runtime, function, *arguments)
    except ChildDied as ending:
        if not was_running or isinstance(ending, ChildTimedOut):
            raise
    return call_once(runtime, function, *arguments)  # in a new child: an earlier model may have done the damage


def call_once(runtime: str, function: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
    try:
        with _turn:
            return child(runtime).call(function, *arguments, timeout=time_limit())
    except ChildKilled as ending:
        raise out_of_memory(f"the runtime {ending}, which is how the system frees memory") from None
