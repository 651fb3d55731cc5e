"""A place that holds files by name: a folder, or a URL. The cache and the releases both live in one."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol
from urllib.parse import unquote

from pipeline.errors import BuildError
from pipeline.util.settings import is_on

_URL = re.compile(r"([A-Za-z][\w+.-]+(?:::[\w+.-]+)*://)(.*)", re.DOTALL)
_FILE_URL = re.compile(r"file://(localhost(?=/))?(/(?=[A-Za-z]:))?", re.IGNORECASE)
TEMPORARY_NAME = re.compile(r"\.[0-9a-f]{32}\.part")


class StorageError(BuildError):
    """The place cannot be reached, or refuses. The message holds no secret."""


class Altered(Exception):
    """A file that was to be uploaded is gone, or does not have its hash."""


@dataclass(frozen=True, slots=True)
class Stored:
    size: int
    modified: float


class Storage(Protocol):
    """Names are relative, with forward slashes. A reader never finds half a file. Any call may raise `StorageError`."""

    def size(self, name: str) -> int | None:
        """None if there is no such file."""

    def listing(self, folder: str) -> dict[str, Stored]:
        """Every file below a folder, by its whole name."""

    def read(self, name: str, most: int) -> bytes | None:
        """The first `most` bytes, or None if there is no such file."""

    def download(self, name: str, destination: Path) -> str | None:
        """Copy a file, and return the sha256 of what arrived. None if there is no such file."""

    def write(self, name: str, data: bytes) -> None: ...

    def upload(self, source: Path, name: str, sha256: str) -> None:
        """Raises `Altered`, and stores nothing, unless the file has this hash."""

    def delete(self, name: str) -> None: ...


def open_storage(location: str, *, durable: bool = False) -> Storage:
    """With `durable`, what is written to a folder is on its disk before it takes its name."""
    if folder := local_folder(location):
        from pipeline.store.folder import Folder

        return Folder(folder, durable)
    refuse_if_offline(location)
    from pipeline.store.remote import Remote

    return Remote(location)


def local_folder(location: str) -> Path | None:
    """The absolute path that a location names, or None for a remote one."""
    if prefix := _FILE_URL.match(location):
        location = unquote(location[prefix.end() :])
    elif _URL.match(location):
        return None
    return Path(os.path.abspath(os.path.expanduser(location)))


def refuse_if_offline(url: str) -> None:
    if is_on("ZOOMAKE_OFFLINE"):
        raise StorageError("ZOOMAKE_OFFLINE forbids the network", where=shown(url), fix="unset it, or name a folder")


def shown(location: str) -> str:
    """A location as a message may show it: without credentials or a query, however malformed they are.

    Unlike a web address, it has no "@" in its path, and its secret may hold a "/".
    """
    if not (url := _URL.match(location)):
        return location
    before, _, after = url[2].rpartition("@")
    # After a "?", an "@" may end a password or lie inside a token, so neither side can be shown.
    return url[1] + ("***" if re.search("[?#]", before) else re.split("[?#]", after)[0])


def temporary_name() -> str:
    """A name that no other writer has, on any machine."""
    return f".{os.urandom(16).hex()}.part"
