"""Editing protobuf's repeated fields in place."""

from collections.abc import Callable, Iterable, MutableSequence
from typing import TypeVar

Item = TypeVar("Item")


def keep_only(items: MutableSequence[Item], wanted: Callable[[Item], bool]) -> None:
    """Filter a repeated field in place, in linear time and without copying the items that stay."""
    verdicts = [wanted(item) for item in items]
    if all(verdicts):
        return
    held = list(items)  # an item keeps its identity only while something refers to it
    unwanted = {id(item) for item, verdict in zip(held, verdicts, strict=True) if not verdict}
    items.sort(key=lambda item: id(item) in unwanted)  # type: ignore[attr-defined]
    del items[sum(verdicts) :]


def replace_all(items: MutableSequence[Item], new: Iterable[Item]) -> None:
    """Replace a repeated field's items. `new` may contain items that are in the field now."""
    count = len(items)
    items.extend(new)
    del items[:count]
