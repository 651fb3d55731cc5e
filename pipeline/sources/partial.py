"""A file on its way to becoming a blob: hashed as it grows, and able to go on where a killed run stopped."""

import hashlib
from pathlib import Path

from pipeline.store.digest import keep_as_blob
from pipeline.store.files import read_chunks


class Partial:
    def __init__(self, path: Path, *, resume: bool = False) -> None:
        self.path = path
        self.size = 0
        self._digest = hashlib.sha256()
        if resume and path.is_file():
            for chunk in read_chunks(path):
                self._count(chunk)
        # Unbuffered, so that a kill loses nothing that has arrived.
        self._file = open(path, "ab" if self.size else "wb", buffering=0)  # noqa: SIM115 (closed on leaving `with`)

    @property
    def sha256(self) -> str:
        return self._digest.hexdigest()

    def append(self, chunk: bytes) -> None:
        rest = memoryview(chunk)
        try:
            while rest:
                rest = rest[self._file.write(rest) :]
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(self.path)) from None
        self._count(chunk)

    def restart(self) -> None:
        self._file.seek(0)
        self._file.truncate()
        self.size = 0
        self._digest = hashlib.sha256()

    def keep(self) -> Path:
        """Give the file its name as a blob."""
        self._file.close()
        return keep_as_blob(self.path, self.sha256)

    def discard(self) -> None:
        self._file.close()
        self.path.unlink(missing_ok=True)

    def _count(self, chunk: bytes) -> None:
        self._digest.update(chunk)
        self.size += len(chunk)

    def __enter__(self) -> "Partial":
        return self

    def __exit__(self, *failure: object) -> None:
        self._file.close()
        if not self.size:
            self.discard()
