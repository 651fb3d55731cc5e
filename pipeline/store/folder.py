"""Storage in a folder, which many machines may share."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from pipeline.store.digest import copy_hashing
from pipeline.store.files import sync_file
from pipeline.store.storage import Altered, StorageError, Stored, temporary_name


class Folder:
    def __init__(self, root: Path, durable: bool) -> None:
        self._root = root
        self._durable = durable

    def size(self, name: str) -> int | None:
        with self._at(name) as path, contextlib.suppress(FileNotFoundError):
            if path.is_file():
                return path.stat().st_size
        return None

    def listing(self, folder: str) -> dict[str, Stored]:
        found = {}
        with self._at(folder) as top:
            for path in (Path(parent, name) for parent, _, names in os.walk(top) for name in names):
                with contextlib.suppress(FileNotFoundError):  # another writer has just renamed it
                    status = path.lstat()
                    found[path.relative_to(self._root).as_posix()] = Stored(status.st_size, status.st_mtime)
        return found

    def read(self, name: str, most: int) -> bytes | None:
        if (size := self.size(name)) is not None:
            with self._at(name) as path, contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
                return file.read(most) if size > most else file.read()
        return None

    def download(self, name: str, destination: Path) -> str | None:
        with self._at(name) as path, contextlib.suppress(FileNotFoundError):
            if path.is_file():
                return copy_hashing(path, destination)
        return None

    def write(self, name: str, data: bytes) -> None:
        with self._replacing(name) as temporary:
            temporary.write_bytes(data)

    def upload(self, source: Path, name: str, sha256: str) -> None:
        with self._replacing(name) as temporary:
            with contextlib.suppress(FileNotFoundError):
                if copy_hashing(source, temporary) == sha256:
                    return
            raise Altered

    def delete(self, name: str) -> None:
        with self._at(name) as path:
            path.unlink(missing_ok=True)

    @contextlib.contextmanager
    def _replacing(self, name: str) -> Iterator[Path]:
        with self._at(name) as path:
            path.parent.mkdir(parents=True, exist_ok=True)
            temporary = path.with_name(temporary_name())
            try:
                yield temporary
                if self._durable:
                    sync_file(temporary)
                os.replace(temporary, path)
            finally:
                temporary.unlink(missing_ok=True)

    @contextlib.contextmanager
    def _at(self, name: str) -> Iterator[Path]:
        try:
            yield self._root / name
        except OSError as error:
            raise StorageError(
                f"{error.strerror or error}: {error.filename or name}",
                where=str(self._root),
                fix="check the folder's path, its permissions and its free space",
            ) from None
