"""Hashing files, and writing them so that nobody ever sees half of one."""

import contextlib
import hashlib
import io
import json
import mmap
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from types import TracebackType
from typing import Any

from pipeline import progress

BLOB_SUFFIX = ".blob"
CHUNK_BYTES = 4 << 20
_THREADED_HASH_BYTES = 256 << 10


def blob_name(sha256: str) -> str:
    """The name of a file that is stored by its content."""
    return sha256 + BLOB_SUFFIX


def hash_bytes(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def hash_file(path: str | Path) -> str:
    digest = hashlib.sha256()
    with open(path, "rb", buffering=0) as file:
        buffer = memoryview(bytearray(min(os.fstat(file.fileno()).st_size + 1, 1 << 20)))
        while count := file.readinto(buffer):
            digest.update(buffer[:count])
    return digest.hexdigest()


def read_chunks(path: Path, offset: int = 0, length: int | None = None) -> Iterator[bytes]:
    """The bytes of a file, or of a range in it, a few megabytes at a time."""
    with open(path, "rb") as file:
        left = os.fstat(file.fileno()).st_size - offset if length is None else length
        file.seek(offset)
        while left > 0:
            chunk = file.read(min(left, CHUNK_BYTES))
            if not chunk:
                raise _cut_short(path)
            left -= len(chunk)
            yield chunk


def aside(path: Path) -> Path:
    """Where `path` is written before it takes its name. The name is fixed, so what a killed run left is reused."""
    return path.with_name(f".{path.name}.part")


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
        """Copy from where `source` stands. `advance` is told each count of bytes."""
        while length > 0:
            if self._stays_small(length):
                count = len(data := source.read(length))
                self.write(data)
            else:
                count = source.readinto(self._room(length))
                self._took(count)
            if not count:
                raise _cut_short(source.name)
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


def _cut_short(path: object) -> OSError:
    return OSError(0, "the file ends too early", str(path))


def write_atomically(path: Path, data: bytes) -> str:
    """Replace `path` with `data` in one step, and return the sha256."""
    with HashingWriter(aside(path)) as writer:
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


def copy_plainly(source: Path, destination: Path) -> None:
    """Copy inside the kernel where it can. Some file systems then share the bytes."""
    size = source.stat().st_size
    if sys.platform == "linux" and size >= CHUNK_BYTES:
        with (
            open(source, "rb") as reader,
            open(destination, "wb") as writer,
            progress.bar(source.name[:40], size) as done,
        ):
            with contextlib.suppress(OSError):  # a fault that is not the kernel's refusal comes again below
                while count := os.copy_file_range(reader.fileno(), writer.fileno(), 16 * CHUNK_BYTES):
                    done(count)
            if os.fstat(writer.fileno()).st_size == size:
                return
    shutil.copyfile(source, destination)


def sync_file(path: Path) -> None:
    """Wait until a regular file's bytes are on the disk."""
    if path.is_file() and not path.is_symlink():
        descriptor = os.open(path, os.O_RDWR if sys.platform == "win32" else os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def json_bytes(document: object) -> bytes:
    """A JSON file's content, the same on every system."""
    return (json.dumps(document, indent=2, ensure_ascii=False, allow_nan=False) + "\n").encode("utf-8", "replace")


def read_json(path: Path) -> dict[str, Any]:
    """The table in a JSON file, or an empty one if the file is missing or damaged."""
    try:
        document = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return document if isinstance(document, dict) else {}


def remove(path: Path) -> None:
    """Delete a file or a whole folder, if it is there."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def replace_folder(new: Path, destination: Path) -> None:
    """Put the folder `new` in the place of `destination`. No reader ever finds a mixture of the two."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    if not os.path.lexists(destination):
        os.rename(new, destination)
    elif _exchange(new, destination):
        remove(new)
    else:
        old = new.with_name(new.name + ".old")
        remove(old)
        os.rename(destination, old)
        os.rename(new, destination)
        remove(old)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two paths in one step, on the systems that can."""
    if sys.platform != "linux":
        return False
    import ctypes

    current_folder, exchange = -100, 2  # AT_FDCWD, RENAME_EXCHANGE
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    return bool(rename and rename(current_folder, bytes(first), current_folder, bytes(second), exchange) == 0)
