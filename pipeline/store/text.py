"""Text files, however an editor saved them."""

import re
from pathlib import Path

from pipeline.errors import BuildError

_MARK = "\ufeff"
# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_MARKED_ENCODINGS = ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be", "utf-8")
_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")


def read_text(path: Path, name: str, max_bytes: int) -> str:
    """The file's text with plain line ends. `name` is what errors call the file."""
    with open(path, "rb") as file:
        data = file.read(max_bytes + 1) if path.stat().st_size > max_bytes else file.read()
    if len(data) > max_bytes:
        raise BuildError(f"{name} is larger than the limit of {max_bytes >> 20} MiB", fix="make it smaller")
    try:
        text = data.decode(_encoding_of(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise BuildError(
            f"{name} is neither UTF-8 nor UTF-16: byte 0x{data[error.start]:02x} cannot be read",
            where=f"{name}, line {line}",
            fix="save the file as UTF-8",
        ) from None
    return text.lstrip(_MARK).replace("\r\n", "\n").replace("\r", "\n")


def saved_like(data: bytes, old: str, new: str) -> bytes:
    """`new` as the file `data`, whose plain text is `old`, was saved. Lines around the change keep their own ends."""
    encoding = _encoding_of(data)
    text = data.decode(encoding)
    body = text.lstrip(_MARK)
    saved, before, after = (_LINE.findall(each) for each in (body, old, new))
    head = _shared(before, after)
    tail = _shared(before[head:][::-1], after[head:][::-1])
    line_end = found[0] if (found := re.search(r"\r\n?|\n", body)) else "\n"
    changed = [line.replace("\n", line_end) for line in after[head : len(after) - tail]]
    return "".join([text.removesuffix(body), *saved[:head], *changed, *saved[len(saved) - tail :]]).encode(encoding)


def _encoding_of(data: bytes) -> str:
    """Each of these keeps a byte-order mark in the text."""
    marked = next((encoding for encoding in _MARKED_ENCODINGS if data.startswith(_MARK.encode(encoding))), None)
    if marked or b"\0" not in data[:2]:
        return marked or "utf-8"
    return "utf-16-be" if data[0] == 0 else "utf-16-le"


def _shared(first: list[str], second: list[str]) -> int:
    """How many lines the two begin with alike."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (one, other) in pairs if one != other), min(len(first), len(second)))
