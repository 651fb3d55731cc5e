"""Reading one file from a web server, over several requests if the connection breaks."""

import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from typing import BinaryIO

import requests

from pipeline.store import transport
from pipeline.store.files import CHUNK_BYTES
from pipeline.store.limits import RetryPolicy
from pipeline.store.transport import Failure, TooSlow, TransientFailure
from pipeline.util import progress

_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS


class Transfer:
    """Copies the first `most` bytes at `url` into `file`. Each run goes on where the last one stopped, if it can."""

    def __init__(self, url: str, file: BinaryIO, most: int, policy: RetryPolicy, label: str) -> None:
        self._url, self._file, self._most, self._policy, self._label = url, file, most, policy, label
        self._version = ""
        self.status = 0
        """Of the last answer, or 0 if there was none."""
        self.check_size: Callable[[int], None] = lambda size: None
        """Is told the size that the server announces, and then each size that the file reaches. It may raise."""

    def run(self) -> None:
        """Raises a `Failure`. A broken connection is made again once, and for as long as that gets further."""
        furthest = -1
        while True:
            try:
                return self._request()
            except TransientFailure as failure:
                waiting_helps = isinstance(failure, TooSlow) or self.status in transport.TRANSIENT_STATUSES
                if waiting_helps or self._file.tell() <= furthest:
                    raise
                furthest = self._file.tell()

    def _request(self) -> None:
        self.status, offset = 0, self._file.tell() if self._version else 0
        headers = {"Accept-Encoding": "identity", "User-Agent": "zoomake"}
        if offset:
            headers |= {"Range": f"bytes={offset}-", "If-Range": self._version}
        with transport.get(self._url, headers, "", self._policy) as response:
            self.status = response.status_code
            if offset and self.status in (206, 416) and not transport.continues(response, offset, self._version):
                self._version = ""
                raise TransientFailure("it cannot go on where the download broke off")
            if self.status != 200 and not (offset and self.status == 206):
                raise transport.refusal(response)
            if self.status == 200:
                self._file.seek(0)
                self._file.truncate()
            self._store(response)

    def _store(self, response: requests.Response) -> None:
        encoded, left = transport.content_encoding(response), response.raw.length_remaining
        self._version = "" if encoded else transport.version(response)
        done = self._file.tell()
        self.check_size(done if encoded else done + (left or 0))
        with (
            closing(transport.read_body(response, self._policy)) as chunks,
            progress.bar(self._label, left and done + left, done) as advance,
        ):
            for chunk in _decoded(chunks) if encoded else chunks:
                self.check_size(self._file.tell() + len(chunk))
                advance(self._file.write(chunk[: self._most - self._file.tell()]))
                if self._file.tell() >= self._most:
                    return
        if not encoded and left and self._file.tell() < done + left:
            raise TransientFailure("the download was cut short")


def _decoded(chunks: Iterable[bytes]) -> Iterator[bytes]:
    decoder = zlib.decompressobj(_GZIP_OR_ZLIB)
    try:
        for chunk in chunks:
            yield decoder.decompress(chunk, CHUNK_BYTES)
            while decoder.unconsumed_tail:
                yield decoder.decompress(decoder.unconsumed_tail, CHUNK_BYTES)
        yield decoder.flush()
    except zlib.error:
        raise Failure("its content encoding is damaged, or is not gzip") from None
    if not decoder.eof:
        raise TransientFailure("the download was cut short")
