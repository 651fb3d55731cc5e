"""Text files, however an editor saved them."""

import codecs
import json
import re
from pathlib import Path

from pipeline.errors import BuildError

_MARK = "\ufeff"
_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")


def read_text(path: Path, name: str, max_bytes: int) -> str:
    """The file's text with plain line ends. `name` is what errors call the file."""
    with open(path, "rb") as file:
        data = file.read(max_bytes + 1) if path.stat().st_size > max_bytes else file.read()
    if len(data) > max_bytes:
        raise BuildError(f"{name} is larger than the limit of {max_bytes >> 20} MiB", fix="make it smaller")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise BuildError(
            f"{name} is neither UTF-8 nor UTF-16: byte 0x{error.object[error.start]:02x} cannot be read",
            where=f"{name}, line {line}",
            fix="save the file as UTF-8",
        ) from None
    return text.lstrip(_MARK).replace("\r\n", "\n").replace("\r", "\n")


def encode_like(data: bytes, old: str, new: str) -> bytes:
    """Encode the text `new` with the encoding, byte-order mark and line ends of the file content `data`.

    `old` is what `read_text` gave for `data`. The lines before and after the change keep their own line ends.
    """
    encoding: str = json.detect_encoding(data)
    if data.startswith((codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)):
        encoding += "-be"  # plain "utf-16" reads either byte order, but writes only this machine's
    text = data.decode(encoding)
    body = text.lstrip(_MARK)
    saved, before, after = (_LINE.findall(each) for each in (body, old, new))
    head = _common_prefix_length(before, after)
    tail = _common_prefix_length(before[head:][::-1], after[head:][::-1])
    first_end = re.search(r"\r\n?|\n", body)
    line_end = first_end[0] if first_end else "\n"
    changed = [line.replace("\n", line_end) for line in after[head : len(after) - tail]]
    return "".join([text.removesuffix(body), *saved[:head], *changed, *saved[len(saved) - tail :]]).encode(encoding)


def _common_prefix_length(first: list[str], second: list[str]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (one, other) in pairs if one != other), min(len(first), len(second)))
