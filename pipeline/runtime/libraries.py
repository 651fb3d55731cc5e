"""What the optional runtimes have in common: they may be missing, and their messages are full of source paths."""

import importlib
import os
import re
from pathlib import Path

from pipeline.runtime.refusal import Refused

_LONGEST_MESSAGE = 800
_SOURCE_FILE = r"[^\s\[(]*\.(?:cpp|hpp|cc|h)"
_NOISE = re.compile(
    rf"\[{_SOURCE_FILE}::\w+::\d+\]|\s*In \w+ at {_SOURCE_FILE}:\d+|(?:Exception from |at )?{_SOURCE_FILE}:\d+:?"
    r"|OpenCV\([\w.-]+\)|error: \(-?\d+:[^)]*\)|in function '[^']*'|^> "
    r"|Error Code 1: Cuda Runtime \([^)]*\)|Check 'false' failed|FrontEnd API failed with \w+:|\[ONNX Frontend\].*",
    re.MULTILINE,
)


def import_problem(module: str) -> str:
    """Why `module` cannot be used, reading on from its name, or nothing if it can."""
    try:
        importlib.import_module(module)
    except ModuleNotFoundError:
        return "is not installed"
    except (ImportError, OSError, AttributeError) as error:
        return f"cannot be imported ({re.sub(r'/[^ :]*/', '', ' '.join(str(error).split()))[:200]})"
    return ""


def refusal(what: str, message: object, path: Path, *, loaded: bool = False, lacks_operator: bool = False) -> Refused:
    """A runtime's complaint about the model at `path`, without that folder or the places in the runtime's code."""
    words = " ".join(_NOISE.sub("", str(message).replace(f"{path.parent}{os.sep}", "")).split())
    if len(words) > _LONGEST_MESSAGE:
        words = f"{words[: _LONGEST_MESSAGE // 2]} ... {words[-_LONGEST_MESSAGE // 2 :]}"
    error = Refused(what, details=[words])
    error.loaded, error.lacks_operator = loaded, lacks_operator
    return error
