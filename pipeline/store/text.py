"""Reading text files however an editor saved them."""

import codecs
from pathlib import Path

from pipeline.errors import BuildError

# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)


def encoding_of(data: bytes) -> str:
    marked = next((encoding for mark, encoding in _MARKS if data.startswith(mark)), None)
    if marked or b"\0" not in data[:2]:
        return marked or "utf-8"
    return "utf-16-be" if data[0] == 0 else "utf-16-le"


def read_text(path: Path, name: str, max_bytes: int) -> str:
    """The file's text with plain line ends. `name` is what errors call the file."""
    with open(path, "rb") as file:
        data = file.read(max_bytes + 1) if path.stat().st_size > max_bytes else file.read()
    if len(data) > max_bytes:
        raise BuildError(f"{name} is larger than the limit of {max_bytes >> 20} MiB", fix="make it smaller")
    try:
        text = data.decode(encoding_of(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise BuildError(
            f"{name} is neither UTF-8 nor UTF-16: byte 0x{data[error.start]:02x} cannot be read",
            where=f"{name}, line {line}",
            fix="save the file as UTF-8",
        ) from None
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
