"""Standard output and error whose reader may leave early, as `head` does."""

import contextlib
import os
import sys
from collections.abc import Callable
from typing import Any, TextIO


def outlive_readers() -> None:
    """From now on, drop what is printed to a closed pipe, so that the work goes on and the exit status is its own.

    The streams are changed in place, since doit holds on to them from its import.
    """
    for stream in (sys.stdout, sys.stderr):
        for method in ("write", "flush"):
            with contextlib.suppress(AttributeError, TypeError):  # a stream that is absent, or cannot be changed
                if method not in vars(stream):
                    setattr(stream, method, _forgiving(stream, getattr(stream, method)))


def _forgiving(stream: TextIO, method: Callable[..., Any]) -> Callable[..., Any]:
    def call(*arguments: str) -> Any:
        try:
            return method(*arguments)
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
            return method(*arguments)

    return call
