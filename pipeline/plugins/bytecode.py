"""Bytecode that Python would trust although its source has changed."""

import contextlib
import glob
import importlib.util
import marshal
import os
import struct
from collections.abc import Iterable
from pathlib import Path

from pipeline.plugins.import_paths import is_installed

_HEADER = struct.Struct("<4sIII")  # magic number, flags, and then the source's time and size
_UNCHECKED_HASH = 1


def drop_stale_bytecode(files: Iterable[str]) -> None:
    """Remove what Python cached for the user's modules among `files`, where it would run in place of their source.

    Python goes by the source's size and second, which an edit can keep. Giving a command an empty cache instead would
    have it compile every library anew.
    """
    for source in (Path(file) for file in files if file.endswith(".py") and not is_installed(file)):
        folder = Path(importlib.util.cache_from_source(os.path.abspath(source))).parent
        for cached in folder.glob(f"{glob.escape(source.stem)}.*.pyc"):
            with contextlib.suppress(FileNotFoundError):
                data = cached.read_bytes()
                if _is_trusted(data, source) and not _is_compiled_from(data, source):
                    cached.unlink()


def _is_trusted(data: bytes, source: Path) -> bool:
    if len(data) < _HEADER.size:
        return False
    _, flags, second, size = _HEADER.unpack_from(data)
    status = source.stat()
    return bool(flags == _UNCHECKED_HASH or (second, size) == (int(status.st_mtime) % 2**32, status.st_size % 2**32))


def _is_compiled_from(data: bytes, source: Path) -> bool:
    """False too where that cannot be told, as for another version of Python."""
    if not data.startswith(importlib.util.MAGIC_NUMBER):
        return False
    try:
        code = compile(source.read_bytes(), source, "exec", dont_inherit=True)
        return bool(marshal.loads(data[_HEADER.size :]) == code)
    except (SyntaxError, ValueError, EOFError, TypeError):
        return False
