"""Letting threads work side by side, or one of them alone."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class Turnstile:
    """One that waits to be alone keeps all later threads out, so that it does not wait for ever."""

    def __init__(self) -> None:
        self._entrance = threading.Lock()
        self._left = threading.Condition()
        self._inside = 0

    @contextmanager
    def beside_others(self) -> Iterator[None]:
        with self._entrance, self._left:
            self._inside += 1
        try:
            yield
        finally:
            with self._left:
                self._inside -= 1
                self._left.notify()

    @contextmanager
    def alone(self) -> Iterator[None]:
        with self._entrance:
            with self._left:
                self._left.wait_for(lambda: not self._inside)
            yield
