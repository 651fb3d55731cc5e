"""Naming a place in `models.toml`, in the user's words and by its line."""

import bisect
from collections.abc import Sequence
from typing import Any

from pipeline.util.paths import MANIFEST_FILE

Keys = Sequence[str | int]

_NAMED_BY = (("models", "model"), ("templates", "template"), ("targets", "target"), ("parts", "part"))
_LONGEST_STATEMENT = 200


class Place(str):
    """A place in words, which still knows the keys that lead to it."""

    keys: Keys = ()
    use = ""


def place(keys: Keys, use: str = "", line: int = 0) -> Place:
    """Such as: models.toml, model "m", target "t", step 2, names. `use` tells a template's uses apart."""
    words, rest = [MANIFEST_FILE, f"line {line}"] if line else [MANIFEST_FILE], list(keys)
    for container, word in _NAMED_BY:
        if len(rest) > 1 and rest[0] == container:
            words.append(f'{word} "{rest[1]}"')
            rest = rest[2:]
    if len(rest) > 1 and rest[0] == "steps" and isinstance(rest[1], int):
        words.append(f"step {rest[1] + 1}")
        rest = rest[2:]
    if rest:
        words.append(
            "".join(f" (entry {key + 1})" if isinstance(key, int) else f".{key}" for key in rest[:8]).lstrip(". ")
        )
    found = Place(", ".join(words) + (f" (for {use})" if use else ""))
    found.keys, found.use = keys, use
    return found


def line_of(text: str, keys: Keys) -> int:
    """The first line of the statement that gives a valid manifest the value at `keys`, or as much of it as there is.

    The parser keeps no positions, so this searches for the shortest start of the text that holds the value.
    """
    import tomli  # workers import this module, and parse no manifest

    lines = text.split("\n")

    def depth_within(count: int) -> int:
        """In the statements that begin in the first `count` lines."""
        for end in range(count, min(count + _LONGEST_STATEMENT, len(lines)) + 1):
            try:
                return depth_in(tomli.loads("\n".join(lines[:end])), keys)
            except tomli.TOMLDecodeError:
                continue  # the cut fell inside a statement
        return len(keys)

    return bisect.bisect_left(range(len(lines) + 1), depth_within(len(lines)), key=depth_within)


def depth_in(value: Any, keys: Keys) -> int:
    """How many of the keys can be followed from `value`."""
    for depth, key in enumerate(keys):
        if key not in (value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()):
            return depth
        value = value[key]
    return len(keys)
