"""A runtime's refusal of a model, in a form that the parent process can catch without importing the runtime."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pipeline.errors import BuildError, out_of_memory
from pipeline.util.memory import lacks_memory

USUAL_FIX = "replace or cut off what it cannot take, with a step"

_LONGEST_MESSAGE = 800
_SOURCE_FILE = r"[^\s\[(]*\.(?:cpp|hpp|cc|h)"
_NOISE = re.compile(
    rf"\[{_SOURCE_FILE}::\w+::\d+\]|\s*In \w+ at {_SOURCE_FILE}:\d+|(?:Exception from |at )?{_SOURCE_FILE}:\d+:?"
    r"|OpenCV\([\w.-]+\)|error: \(-?\d+:[^)]*\)|in function '[^']*'|^> "
    r"|Error Code 1: Cuda Runtime \([^)]*\)|Check 'false' failed|FrontEnd API failed with \w+:|\[ONNX Frontend\].*",
    re.MULTILINE,
)


class Refused(BuildError):
    """The model could not be loaded or run. `details` holds the runtime's own words, without any folder."""

    loaded = False
    """Whether it was the run that failed, and not the load."""
    sample = 0
    """Which of the feeds the run failed on."""
    lacks_operator = False
    """Whether the runtime merely has no kernel for an operator, a type or an opset."""
    timed_out = False


class BrokenByCompiler(Refused):
    """A rule is broken that only compiling shows. `allow` accepts it by that rule's name, and not by "load"."""


class WrongResults(BuildError):
    """The runtime ran the model, and its results are not onnxruntime's."""


def refusal(what: str, message: object, path: Path, *, loaded: bool = False, lacks_operator: bool = False) -> Refused:
    """A runtime's complaint about the model at `path`, without that folder or the places in the runtime's code.

    A lack of memory is no verdict on the model, so it is raised instead.
    """
    words = " ".join(_NOISE.sub("", str(message).replace(f"{path.parent}{os.sep}", "")).split())
    if len(words) > _LONGEST_MESSAGE:
        words = f"{words[: _LONGEST_MESSAGE // 2]} ... {words[-_LONGEST_MESSAGE // 2 :]}"
    if lacks_memory(message):
        raise out_of_memory(f"{what}: {words}")
    error = Refused(what, details=[words])
    error.loaded, error.lacks_operator = loaded, lacks_operator
    return error


@contextmanager
def refusing(what: str, path: Path, fix: str = USUAL_FIX) -> Iterator[None]:
    """Raise a tool's failure on the model at `path` as its refusal."""
    try:
        yield
    except (OSError, MemoryError):
        raise
    except Exception as error:  # its errors have no common base
        failure = refusal(what, f"{type(error).__name__}: {error}", path)
        failure.fix = fix
        raise failure from None
