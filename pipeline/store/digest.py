"""SHA-256 of bytes, of files and of files while they are written; and blobs, the files named by their hash."""

import contextlib
import hashlib
import io
import mmap
import os
import re
import sys
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from types import TracebackType

from pipeline.store.files import CHUNK_BYTES, temp_path_for, truncated_error
from pipeline.util import progress

_THREADED_HASH_BYTES = 256 << 10
SHA256 = re.compile("[0-9a-f]{64}")


def hash_bytes(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def hash_file(path: str | Path) -> str:
    with io.FileIO(path) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def hash_if_file(path: str | Path) -> str:
    """Empty unless there is a regular file at `path`."""
    return hash_file(path) if os.path.isfile(path) else ""


class HashingWriter:
    """Writes a new file and hashes it on the way. A failure removes the file.

    Past its first bytes it fills two buffers in turn, and a second thread hashes one while the other is filled.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.size = 0
        self._file = open(path, "wb")  # noqa: SIM115 (closed by finish or discard)
        self._digest = hashlib.sha256()
        self._thread: ThreadPoolExecutor | None = None
        self._hashing: Future[None] | None = None
        self._buffers: list[memoryview] = []
        self._filled = 0

    def write(self, data: bytes | memoryview) -> None:
        if self._stays_small(len(data)):
            self._digest.update(data)
            self.size += self._file.write(data)
            return
        rest = memoryview(data)
        while rest:
            room = self._room(len(rest))
            room[:], rest = rest[: len(room)], rest[len(room) :]
            self._took(len(room))

    def copy(self, source: io.FileIO, length: int, advance: Callable[[int], object]) -> None:
        """Copy `length` bytes from the position of `source`. `advance` is called with each count of bytes copied."""
        while length > 0:
            if self._stays_small(length):
                data = source.read(length)
                count = len(data)
                self.write(data)
            else:
                count = source.readinto(self._room(length))
                self._took(count)
            if not count:
                raise truncated_error(source.name)
            advance(count)
            length -= count

    def flush(self) -> None:
        self._drain()
        self._file.flush()

    def finish(self) -> str:
        """Close the file and return its sha256."""
        self._drain()
        self._file.close()
        self._stop_thread()
        return self._digest.hexdigest()

    def discard(self) -> None:
        with contextlib.suppress(OSError):
            self._file.close()
        self._stop_thread()
        self.path.unlink(missing_ok=True)

    def _stays_small(self, more: int) -> bool:
        return not self._buffers and self.size + more < _THREADED_HASH_BYTES

    def _room(self, wanted: int) -> memoryview:
        self._buffers = self._buffers or [memoryview(mmap.mmap(-1, CHUNK_BYTES)) for _ in range(2)]
        return self._buffers[0][self._filled : self._filled + wanted]

    def _took(self, count: int) -> None:
        self._filled += count
        self.size += count
        if self._filled == CHUNK_BYTES:
            self._drain()

    def _drain(self) -> None:
        if not self._filled:
            return
        chunk, self._filled = self._buffers[0][: self._filled], 0
        self._thread = self._thread or ThreadPoolExecutor(1)
        earlier, self._hashing = self._hashing, self._thread.submit(self._digest.update, chunk)
        self._file.write(chunk)
        if sys.platform == "linux":  # this starts the disk's work, so that a later sync has little left to wait for
            with contextlib.suppress(OSError):
                os.posix_fadvise(self._file.fileno(), self.size - len(chunk), len(chunk), os.POSIX_FADV_DONTNEED)
        if earlier:
            earlier.result()
        self._buffers.reverse()

    def _stop_thread(self) -> None:
        if self._thread:
            self._thread.shutdown()

    def __enter__(self) -> "HashingWriter":
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        if error:
            self.discard()


def write_atomically(path: Path, data: bytes) -> str:
    """Replace `path` with `data` in one step, and return the sha256."""
    with HashingWriter(temp_path_for(path)) as writer:
        writer.write(data)
        sha256 = writer.finish()
        os.replace(writer.path, path)
    return sha256


def copy_hashing(source: Path, destination: Path) -> str:
    """Copy a file, and return the sha256 of the bytes that were copied."""
    with io.FileIO(source) as file, HashingWriter(destination) as writer:
        size = os.fstat(file.fileno()).st_size
        with progress.bar(source.name[:40], size) as advance:
            writer.copy(file, size, advance)
        return writer.finish()


BLOB_SUFFIX = ".blob"
BLOB_NAME = re.compile(SHA256.pattern + re.escape(BLOB_SUFFIX))


def blob_name(sha256: str) -> str:
    """The name of a file that is stored by its content."""
    return sha256 + BLOB_SUFFIX


def keep_as_blob(path: Path, sha256: str, folder: Path | None = None) -> Path:
    """Rename a file to its blob name, in `folder` or else in its own folder."""
    return path.replace((folder or path.parent) / blob_name(sha256))
