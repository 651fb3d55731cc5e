"""One try at one address: asking for what is missing, and judging what came."""

import errno
import gzip
import re
import shutil
import zlib
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from http.client import responses
from pathlib import Path

import requests
import urllib3

from pipeline.sources import transport
from pipeline.sources.address import file_name
from pipeline.sources.limits import Patience, download_limit, unpack_limit
from pipeline.sources.partial import Partial
from pipeline.sources.transport import Failure, Passing
from pipeline.store.file_types import describe_placeholder
from pipeline.store.files import CHUNK_BYTES
from pipeline.util import progress
from pipeline.util.units import size_text

_PASSING_STATUSES = {408, 425, 429, *range(500, 600)} - {501, 505}
_ENCODINGS = {"x-gzip", *urllib3.HTTPResponse.CONTENT_DECODERS}
_LOG_IN = "check the address and its credentials; a private or gated Hugging Face repository needs HF_TOKEN"
_FIXES = {401: _LOG_IN, 403: _LOG_IN, 404: "check the address, or the repository, revision and file"}


class WrongFile(Failure):
    """An address delivered all of something else."""


@dataclass
class Address:
    """A place to download from, and what earlier tries have shown of it."""

    url: str
    token: str
    strikes: int = 0
    furthest: int = 0
    started_over: bool = False
    failure: Failure | None = None
    version: str = ""
    """The ETag or date of the file that it last began to send."""
    last_sha256: str = ""
    """Of its last body that had no stated end."""


@dataclass(frozen=True)
class _Body:
    resumed: bool
    encoding: str = ""
    surely_whole: bool = True


def attempt(address: Address, partial: Partial, expected: str, patience: Patience) -> Path:
    """Complete `partial` from `address` and return the blob, or raise a Failure."""
    if not expected and not address.version:
        partial.restart()  # nothing could show that two parts belong together
    body = _receive(address, partial, expected, patience)
    if body.resumed and expected not in ("", partial.sha256) and not address.started_over:
        partial.restart()  # the older part may be the one at fault
        address.started_over, address.furthest = True, 0
        body = _receive(address, partial, expected, patience)
    if partial.sha256 == expected:
        return partial.keep()
    name = file_name(address.url)
    # Some servers call a stored .tar.gz an encoded .tar.
    if body.encoding and (expected or not name.endswith((".gz", ".tgz"))):
        return _decode(partial, body.encoding, name, expected)
    if not body.surely_whole and partial.sha256 != address.last_sha256 and not describe_placeholder(partial.path):
        address.last_sha256 = partial.sha256
        raise Passing(f"it stated no length, so its {partial.size} bytes (sha256 {partial.sha256}) may be cut short")
    try:
        _judge(partial, expected)
    except WrongFile:
        partial.restart()
        raise
    return partial.keep()


def _judge(file: Partial, expected: str) -> None:
    if file.sha256 == expected:
        return
    facts = f"{file.size} bytes with sha256 {file.sha256}"
    if found := describe_placeholder(file.path):
        raise WrongFile(f"{found[0]}, not the file itself ({facts})", found[1])
    if expected:
        fix = f'find out why the file differs; its sha256 is "{file.sha256}", which `zoomake pin MODEL` would accept'
        raise WrongFile(f"wrong hash: it sent {facts}", fix)


def _receive(address: Address, partial: Partial, expected: str, patience: Patience) -> _Body:
    offset = partial.size
    headers = {"Accept-Encoding": "identity", "User-Agent": "zoomake"}
    if offset:
        headers["Range"] = f"bytes={offset}-"
        if not expected:
            headers["If-Range"] = address.version
    with transport.get(address.url, headers, address.token, patience) as response:
        status = response.status_code
        if offset and status == 416 and response.headers.get("Content-Range") == f"bytes */{offset}":
            return _Body(resumed=True)
        if status == 200 or (status == 206 and _continues(response, offset, "" if expected else address.version)):
            if status == 200:
                partial.restart()
            resumed = partial.size > 0
            address.version = _version(response)
            size = _stated_size(response)
            _store(response, partial, size, file_name(address.url), patience)
            return _Body(resumed, _encoding(response), size is not None or response.raw.chunked)
        if not offset or status not in (206, 400, 416, 501):
            raise _refusal(response)
    partial.restart()  # this server cannot go on from there
    return _receive(address, partial, expected, patience)


def _store(response: requests.Response, partial: Partial, size: int | None, name: str, patience: Patience) -> None:
    limit = download_limit()
    if size is not None:
        limit.check(name, size)
        if size - partial.size > shutil.disk_usage(partial.path.parent).free:
            raise OSError(errno.ENOSPC, f"{name} takes {size_text(size)}", str(partial.path.parent))
    bar = progress.bar(name, size, partial.size, smallest=0)
    try:
        with bar as advance, closing(transport.read_body(response, patience)) as chunks:
            for chunk in chunks:
                limit.check(name, partial.size + len(chunk))
                partial.append(chunk)
                advance(len(chunk))
        if size is not None and partial.size < size:
            raise Passing("the download was cut short")
    except Failure:
        if _encoding(response):
            partial.restart()  # the server need not compress the same way twice
        raise


def _decode(partial: Partial, encoding: str, name: str, expected: str) -> Path:
    limits = download_limit(), unpack_limit(partial.size)
    with Partial(partial.path.with_suffix(".decoded.part")) as decoded:
        try:
            for chunk in _decoded_chunks(partial.path, encoding):
                for limit in limits:
                    limit.check(name, decoded.size + len(chunk))
                decoded.append(chunk)
            _judge(decoded, expected)
            return decoded.keep()
        finally:
            decoded.discard()
            partial.restart()


def _decoded_chunks(path: Path, encoding: str) -> Iterator[bytes]:
    try:
        with open(path, "rb") as file:
            if "gzip" in encoding:  # urllib3 would not notice a missing end
                with gzip.open(file) as plain:
                    yield from iter(lambda: plain.read(CHUNK_BYTES), b"")
            else:
                body = urllib3.HTTPResponse(file, {"Content-Encoding": encoding}, preload_content=False)
                yield from body.stream(CHUNK_BYTES, decode_content=True)
    except (EOFError, zlib.error, gzip.BadGzipFile, urllib3.exceptions.DecodeError):
        raise Passing(f"its {encoding} encoding is damaged or cut short") from None


def _continues(response: requests.Response, offset: int, version: str) -> bool:
    """Whether a partial response carries on from `offset`, in the same file."""
    starts_there = response.headers.get("Content-Range", "").startswith(f"bytes {offset}-")
    return starts_there and not (offset and (_encoding(response) or version not in ("", _version(response))))


def _version(response: requests.Response) -> str:
    tag = response.headers.get("ETag", "")
    return tag if tag.startswith('"') else response.headers.get("Last-Modified", "")


def _encoding(response: requests.Response) -> str:
    encoding = response.headers.get("Content-Encoding", "").strip().lower()
    return encoding if encoding in _ENCODINGS else ""


def _stated_size(response: requests.Response) -> int | None:
    """The size of the whole file as it is sent, if the server tells."""
    if response.status_code == 206:
        total = re.search(r"/([0-9]{1,30})$", response.headers["Content-Range"])
        return int(total[1]) if total else None
    length: int | None = response.raw.length_remaining
    return length


def _refusal(response: requests.Response) -> Failure:
    status = response.status_code
    reason = f"HTTP {status} {responses.get(status, '')}".strip()  # the server's own words could echo a secret
    if status not in _PASSING_STATUSES:
        return Failure(reason, _FIXES.get(status, ""))
    try:
        return Passing(reason, urllib3.Retry().parse_retry_after(response.headers.get("Retry-After", "0")))
    except (urllib3.exceptions.InvalidHeader, ValueError, OverflowError):
        return Passing(reason)
