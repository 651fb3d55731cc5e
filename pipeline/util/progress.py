"""Progress bars for long work. They show only on a terminal."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

Item = TypeVar("Item")

_SMALLEST_BYTES = 128 << 20  # smaller work ends before a bar could be read, and tqdm is slow to import


def is_shown(total: int | None, *, however_small: bool = False) -> bool:
    """Whether work on so many bytes gets a bar."""
    return (however_small or (total or 0) >= _SMALLEST_BYTES) and sys.stderr.isatty()


@contextlib.contextmanager
def bar(
    label: str, total: int | None, done: int = 0, *, however_small: bool = False
) -> Iterator[Callable[[int], object]]:
    """Gives a function to call with each count of bytes done."""
    if not is_shown(total, however_small=however_small):
        yield lambda count: None
        return
    from tqdm import tqdm

    with tqdm(desc=label, total=total, initial=done, unit="B", unit_scale=True, leave=False) as shown:
        yield shown.update


@contextlib.contextmanager
def counter(label: str, total: int, unit: str) -> Iterator[Callable[[int], object]]:
    """Gives a function to call with each count of items done. The bar appears once the work has taken a second."""
    if not sys.stderr.isatty():
        yield lambda count: None
        return
    from tqdm import tqdm

    with tqdm(desc=label, total=total, unit=f" {unit}", leave=False, delay=1) as shown:
        yield shown.update


def tracked(items: Sequence[Item], label: str, size: Callable[[Item], int]) -> Iterator[Item]:
    """Yield the items, and advance a bar by the size of each."""
    sizes = list(map(size, items))
    with bar(label, sum(sizes)) as advance:
        for item, count in zip(items, sizes, strict=True):
            yield item
            advance(count)
