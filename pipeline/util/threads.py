"""Calling something that may hang, so that the caller can stop waiting and the program can still end."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

Result = TypeVar("Result")


def in_background(function: Callable[[], Result], thread_name: str | None = None) -> Future[Result]:
    """Call `function` in a daemon thread. An executor's threads would keep the program from exiting."""
    answer: Future[Result] = Future()

    def call() -> None:
        try:
            answer.set_result(function())
        except Exception as error:
            answer.set_exception(error)

    threading.Thread(target=call, name=thread_name, daemon=True).start()
    return answer
