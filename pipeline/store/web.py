"""Reading one file from a web server, over several requests if the connection breaks."""

import errno
import gzip
import hashlib
import math
import re
import shutil
import tempfile
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, TypeVar

import requests
import urllib3

from pipeline.store import transport
from pipeline.store.digest import keep_as_blob
from pipeline.store.files import CHUNK_BYTES, read_chunks
from pipeline.store.limits import RetryPolicy, unpack_limit
from pipeline.store.transport import TransientFailure
from pipeline.util import progress
from pipeline.util.units import size_text

T = TypeVar("T")

_RANGE_REFUSALS = (206, 400, 416, 501)


class PartialFile:
    """A file that is still arriving, with its size and hash so far. If it stays empty it is removed."""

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

    def _count(self, chunk: bytes) -> None:
        self._digest.update(chunk)
        self.size += len(chunk)

    def __enter__(self) -> "PartialFile":
        return self

    def __exit__(self, *failure: object) -> None:
        self._file.close()
        if not self.size:
            self.path.unlink(missing_ok=True)


@dataclass(frozen=True)
class Body:
    """How a file arrived."""

    resumed: bool
    encoding: str = ""
    surely_whole: bool = True


@dataclass
class Transfer:
    """Fills `file` from one address. Each request goes on where the last one stopped, if it can."""

    name: str
    file: PartialFile
    policy: RetryPolicy
    check_size: Callable[[int], None]
    """Raises if the file may not be that large."""
    enough: float = math.inf
    """The number of bytes after which the rest is not wanted."""
    pinned: bool = False
    """Whether the caller knows the hash, so that parts of unknown origin may be joined and judged by it."""
    always_bar: bool = False
    """Whether even a small file gets a progress bar."""
    response: requests.Response = field(default_factory=requests.Response)
    """The answer to the last request. Its status is None if there was none."""
    furthest: int = 0
    _version: str = ""

    def while_advancing(self, attempt: Callable[[], T]) -> T:
        """Call `attempt`, and again at once for as long as each try gets further at a fair speed."""
        while True:
            self.furthest, started = max(self.furthest, self.file.size), time.monotonic()
            try:
                return attempt()
            except TransientFailure:
                if self.file.size - self.furthest <= self.policy.min_speed * max(time.monotonic() - started, 1):
                    raise

    def receive(self, url: str, token: str = "") -> Body:
        """Store the rest of the file as it is sent, which may be encoded. Raises a `Failure`."""
        if not self.pinned and not self._version:
            self.file.restart()  # nothing could show that two parts belong together
        offset, begun = self.file.size, "" if self.pinned else self._version
        headers = {"Accept-Encoding": "identity", "User-Agent": "zoomake"}
        if offset:
            headers |= {"Range": f"bytes={offset}-"} | ({"If-Range": begun} if begun else {})
        self.response = requests.Response()
        with transport.get(url, headers, token, self.policy) as self.response:
            status = self.response.status_code
            if offset and status == 416 and self.response.headers.get("Content-Range") == f"bytes */{offset}":
                return Body(resumed=True)
            if status == 200:
                self.file.restart()
            if status == 200 or (status == 206 and transport.continues(self.response, offset, begun)):
                return self._store()
            if not offset or status not in _RANGE_REFUSALS:
                raise transport.refusal(self.response)
        self.file.restart()
        return self.receive(url, token)

    def decode(self, encoding: str) -> None:
        """Replace the encoded bytes that were received with the file itself."""
        limit = unpack_limit(self.file.size)
        with tempfile.TemporaryFile(dir=self.file.path.parent) as encoded:
            encoded.writelines(read_chunks(self.file.path))
            encoded.seek(0)
            self.file.restart()
            try:
                for chunk in _decoded(encoded, encoding):
                    self.check_size(self.file.size + len(chunk))
                    limit.check(self.name, self.file.size + len(chunk))
                    self.file.append(chunk)
                    if self.file.size >= self.enough:
                        break
            except Exception:
                self.file.restart()
                raise

    def _store(self) -> Body:
        file, response = self.file, self.response
        size, encoding = _stated_size(response), transport.content_encoding(response)
        body = Body(file.size > 0, encoding, size is not None or response.raw.chunked)
        self._version = transport.version(response)
        if size is not None:
            self.check_size(_least_decoded(size, encoding))
            if min(size, self.enough) - file.size > shutil.disk_usage(file.path.parent).free:
                raise OSError(errno.ENOSPC, f"{self.name} takes {size_text(size)}", str(file.path.parent))
        bar = progress.bar(self.name, size, file.size, however_small=self.always_bar)
        try:
            with bar as advance, closing(transport.read_body(response, self.policy)) as chunks:
                for chunk in chunks:
                    least = _least_decoded(file.size + len(chunk), encoding)
                    self.check_size(least)
                    file.append(chunk)
                    advance(len(chunk))
                    if least >= self.enough:
                        return body
            if size is not None and file.size < size:
                raise TransientFailure("the download was cut short")
        except Exception:
            if encoding:
                file.restart()  # the server need not compress the same way twice
            raise
        return body


def _least_decoded(size: int, encoding: str) -> int:
    """Compression adds a header, and a little to bytes that it cannot shrink."""
    return size - size // 100 - 1024 if encoding else size


def _decoded(encoded: IO[bytes], encoding: str) -> Iterator[bytes]:
    try:
        if "gzip" in encoding:  # urllib3 would not notice a missing end
            with gzip.open(encoded) as plain:
                yield from iter(lambda: plain.read1(CHUNK_BYTES), b"")
        else:
            body = urllib3.HTTPResponse(encoded, {"Content-Encoding": encoding}, preload_content=False)
            yield from body.stream(CHUNK_BYTES, decode_content=True)
    except (EOFError, zlib.error, gzip.BadGzipFile, urllib3.exceptions.DecodeError):
        raise TransientFailure(f"its {encoding} encoding is damaged or cut short") from None


def _stated_size(response: requests.Response) -> int | None:
    """The size of the whole file as it is sent, if the server tells."""
    if response.status_code == 206:
        total = re.search(r"/([0-9]{1,30})$", response.headers["Content-Range"])
        return int(total[1]) if total else None
    length: int | None = response.raw.length_remaining
    return length
