"""Recognising what servers send in a file's place."""

from pathlib import Path

from pipeline.store.sniff import describe_impostor

_STAND_INS = ("empty", "LFS", "HTML")


def stand_in(path: Path) -> tuple[str, str] | None:
    """What the file is and what to do, if it is empty, a pointer or a page. An archive, say, is a fair download."""
    found = describe_impostor(path)
    return found if found and any(word in found[0] for word in _STAND_INS) else None
