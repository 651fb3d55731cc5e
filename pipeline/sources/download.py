"""Downloading one file into a folder of blobs, from the first of its addresses that delivers it."""

import errno
import gzip
import hashlib
import re
import shutil
import sys
import time
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import requests
import urllib3

from pipeline.errors import BuildError, from_os_error
from pipeline.sources.address import beside, file_name, public_url
from pipeline.sources.variables import fill_address
from pipeline.store import transport
from pipeline.store.digest import hash_bytes, keep_as_blob
from pipeline.store.file_types import describe_placeholder
from pipeline.store.files import CHUNK_BYTES, read_chunks, temp_path_for
from pipeline.store.limits import RetryPolicy, download_limit, unpack_limit
from pipeline.store.transport import Failure, TooSlow, TransientFailure
from pipeline.util import progress
from pipeline.util.settings import is_on
from pipeline.util.units import size_text

_LONGEST_PAUSE = 30
_LONGEST_RATE_LIMIT = 600  # the Hugging Face Hub counts requests in windows of five minutes
_HUB_LOG_IN = "set HF_TOKEN or run `hf auth login`"
_LOG_IN = f"check the address and its credentials; for Hugging Face, use an `hf` source and {_HUB_LOG_IN}"
_FIXES = {401: _LOG_IN, 403: _LOG_IN, 404: "check the address, or the repository, revision and file"}
_HUB_ERRORS = {
    "GatedRepo": (
        "the repository is gated",
        f"ask for access on its page, name it in an `hf` source, and {_HUB_LOG_IN}",
    ),
    "RepoNotFound": (
        "the repository does not exist, or is private",
        f"check its name; if it is private, {_HUB_LOG_IN}",
    ),
    "RevisionNotFound": ("the repository has no such revision", "name one of its branches, tags or commits"),
    "EntryNotFound": ("the repository has no such file", 'check the path under "Files and versions" on its page'),
}
"""By the header X-Error-Code."""
_RATE_LIMIT = re.compile(r";\s*r\s*=\s*0\s*;\s*t\s*=\s*([0-9]{1,9})\b")
"""In the header RateLimit, a quota that is used up, and the seconds until it is renewed."""

OnHeaders = Callable[[Mapping[str, str]], None]


class RateLimited(TransientFailure):
    """The server said when it will answer again, so that trying sooner is in vain."""


class WrongFile(Failure):
    """An address delivered all of something else."""


@dataclass
class Address:
    """A place to download from, and what earlier tries have shown of it."""

    written: str
    """The model's address, with any `{env:NAME}` still in it."""
    data_file: str
    token: str
    refusals: Mapping[int, str]
    on_headers: OnHeaders | None
    token_refused: bool = False
    failed_tries: int = 0
    furthest: int = 0
    started_over: bool = False
    failure: Failure | None = None
    version: str = ""
    """The ETag or date of the file that it last began to send."""
    last_sha256: str = ""
    """Of its last body that had no stated end."""

    @property
    def url(self) -> str:
        """For messages and file names, so it holds no variable's value."""
        return self._of_file(self.written)

    def filled(self) -> str:
        try:
            return self._of_file(fill_address(self.written))
        except BuildError as unset:  # a mirror may need no such variable
            raise Failure(unset.what, unset.fix) from None

    def _of_file(self, url: str) -> str:
        return beside(url, self.data_file) if self.data_file else url


@dataclass(frozen=True)
class _Body:
    resumed: bool
    encoding: str = ""
    surely_whole: bool = True


class PartialFile:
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

    def __enter__(self) -> "PartialFile":
        return self

    def __exit__(self, *failure: object) -> None:
        self._file.close()
        if not self.size:
            self.discard()


def download(
    urls: Sequence[str],
    folder: Path,
    sha256: str = "",
    *,
    data_file: str = "",
    token: str = "",
    offline: str = "",
    refusals: Mapping[int, str] | None = None,
    on_headers: OnHeaders | None = None,
) -> str:
    """Fetch the file that each of `urls` names, or `data_file` beside it, as a blob in `folder`. Returns its hash.

    With no `sha256`, any whole file but a pointer or a page will do.
    `token` is sent as a bearer token to the origin of the first address, and nowhere else. `on_headers` is called
    with those of each answer that leads to the file. `offline` names a variable that forbids the download.
    """
    addresses = [
        Address(url, data_file, "" if index else token, refusals or {}, on_headers) for index, url in enumerate(urls)
    ]
    name, shown = file_name(addresses[0].url), public_url(addresses[0].url)
    if offline := "ZOOMAKE_OFFLINE" if is_on("ZOOMAKE_OFFLINE") else offline:
        raise BuildError(
            f"{name} is not downloaded yet, and {offline} forbids the network",
            details=[shown],
            fix=f"run `doit fetch` once without {offline}",
        )
    policy = RetryPolicy.from_environment()
    path = temp_path_for(folder / (sha256 or hash_bytes(shown.encode())))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with PartialFile(path, resume=bool(sha256)) as partial:
            blob = _complete(partial, addresses, sha256, policy)
    except OSError as error:
        if path.is_file():
            path.unlink()  # on a full disk, the build needs the room to record how it ended
        raise from_os_error(error) from None
    if blob:
        return blob.stem
    if not sha256:
        path.unlink(missing_ok=True)
    raise _undelivered(name, addresses, sha256)


def _complete(partial: PartialFile, addresses: list[Address], sha256: str, policy: RetryPolicy) -> Path | None:
    """Go through the addresses in order, and again after a pause through those whose failure may pass."""
    if partial.sha256 == sha256:
        return partial.keep()
    pause = policy.backoff
    while True:
        for address in addresses:
            if not sha256 and len(addresses) > 1:
                partial.restart()
            if blob := _while_advancing(address, partial, sha256, policy):
                return blob
        asked = [(address, address.failure) for address in addresses if isinstance(address.failure, TransientFailure)]
        waits = [(address, failure) for address, failure in asked if address.failed_tries <= policy.retries]
        if not waits:
            return None
        longest = _LONGEST_RATE_LIMIT if any(isinstance(each, RateLimited) for _, each in waits) else _LONGEST_PAUSE
        seconds = min(max(pause, *(failure.wait for _, failure in waits)), longest)
        if seconds > _LONGEST_PAUSE:
            print(f"{file_name(addresses[0].url)}: waiting {seconds:g} s for the server's rate limit", file=sys.stderr)
        time.sleep(seconds)
        pause = min(2 * pause, _LONGEST_PAUSE)
        addresses = [address for address, _ in waits]


def _while_advancing(address: Address, partial: PartialFile, sha256: str, policy: RetryPolicy) -> Path | None:
    """Try an address, and again at once for as long as each try gets further at a fair speed."""
    while True:
        address.furthest = max(address.furthest, partial.size)
        started = time.monotonic()
        try:
            return _attempt(address, partial, sha256, policy)
        except Failure as failure:
            address.failure = failure
        except BuildError as past_limit:  # another address may hold the right file
            address.failure = Failure("; ".join([past_limit.what, *past_limit.details]), past_limit.fix)
            partial.restart()
        if not isinstance(address.failure, TransientFailure):
            return None
        if partial.size - address.furthest <= policy.min_speed * max(time.monotonic() - started, 1):
            address.failed_tries += 2 if isinstance(address.failure, TooSlow) else 1  # waiting in vain costs the most
            return None


def _undelivered(name: str, addresses: list[Address], sha256: str) -> BuildError:
    failures = [(public_url(address.url), address.failure) for address in addresses if address.failure]
    details = [f"{url}: {failure.reason}" for url, failure in failures]
    wrong = [failure for _, failure in failures if isinstance(failure, WrongFile)]
    fixes = [failure.fix for failure in (*wrong, *(failure for _, failure in failures)) if failure.fix]
    return BuildError(
        f"the download of {name} is not the expected file" if wrong else f"could not download {name}",
        details=[*details, f"expected sha256 {sha256}"] if wrong and sha256 else details,
        fix=fixes[0] if fixes else "check the address and the network, or add `mirrors`; the next run resumes",
    )


def _attempt(address: Address, partial: PartialFile, expected: str, policy: RetryPolicy) -> Path:
    """Complete `partial` from `address` and return the blob, or raise a Failure."""
    if not expected and not address.version:
        partial.restart()  # nothing could show that two parts belong together
    body = _receive(address, partial, expected, policy)
    if body.resumed and expected not in ("", partial.sha256) and not address.started_over:
        partial.restart()  # the older part may be the one at fault
        address.started_over, address.furthest = True, 0
        body = _receive(address, partial, expected, policy)
    if partial.sha256 == expected:
        return partial.keep()
    name = file_name(address.url)
    # Some servers call a stored .tar.gz an encoded .tar.
    if body.encoding and (expected or not name.endswith((".gz", ".tgz"))):
        return _decode(partial, body.encoding, name, expected)
    if not body.surely_whole and partial.sha256 != address.last_sha256 and not describe_placeholder(partial.path):
        address.last_sha256 = partial.sha256
        raise TransientFailure(
            f"it stated no length, so its {partial.size} bytes (sha256 {partial.sha256}) may be cut short"
        )
    try:
        _judge(partial, expected)
    except WrongFile:
        partial.restart()
        raise
    return partial.keep()


def _judge(file: PartialFile, expected: str) -> None:
    if file.sha256 == expected:
        return
    facts = f"{file.size} bytes with sha256 {file.sha256}"
    if found := describe_placeholder(file.path):
        raise WrongFile(f"{found[0]}, not the file itself ({facts})", found[1])
    if expected:
        fix = f'find out why the file differs; its sha256 is "{file.sha256}", which `zoomake pin MODEL` would accept'
        raise WrongFile(f"wrong hash: it sent {facts}", fix)


def _receive(address: Address, partial: PartialFile, expected: str, policy: RetryPolicy) -> _Body:
    offset = partial.size
    headers = {"Accept-Encoding": "identity", "User-Agent": "zoomake"}
    if offset:
        headers["Range"] = f"bytes={offset}-"
        if not expected:
            headers["If-Range"] = address.version
    with transport.get(address.filled(), headers, address.token, policy) as response:
        status = response.status_code
        if offset and status == 416 and response.headers.get("Content-Range") == f"bytes */{offset}":
            return _Body(resumed=True)
        if status == 200 or (
            status == 206 and transport.continues(response, offset, "" if expected else address.version)
        ):
            if status == 200:
                partial.restart()
            if address.on_headers:
                for each in (*response.history, response):
                    address.on_headers(each.headers)
            resumed = partial.size > 0
            address.version = transport.version(response)
            size = _stated_size(response)
            _store(response, partial, size, file_name(address.url), policy)
            return _Body(resumed, transport.content_encoding(response), size is not None or response.raw.chunked)
        if status == 401 and address.token and "X-Error-Code" not in response.headers:
            address.token, address.token_refused = "", True  # an expired token must not cost a public file
        elif not offset or status not in (206, 400, 416, 501):
            raise _refusal(response, address)
        else:
            partial.restart()  # this server cannot go on from there
    return _receive(address, partial, expected, policy)


def _store(response: requests.Response, partial: PartialFile, size: int | None, name: str, policy: RetryPolicy) -> None:
    limit = download_limit()
    if size is not None:
        limit.check(name, size)
        if size - partial.size > shutil.disk_usage(partial.path.parent).free:
            raise OSError(errno.ENOSPC, f"{name} takes {size_text(size)}", str(partial.path.parent))
    bar = progress.bar(name, size, partial.size, smallest=0)
    try:
        with bar as advance, closing(transport.read_body(response, policy)) as chunks:
            for chunk in chunks:
                limit.check(name, partial.size + len(chunk))
                partial.append(chunk)
                advance(len(chunk))
        if size is not None and partial.size < size:
            raise TransientFailure("the download was cut short")
    except Failure:
        if transport.content_encoding(response):
            partial.restart()  # the server need not compress the same way twice
        raise


def _decode(partial: PartialFile, encoding: str, name: str, expected: str) -> Path:
    limits = download_limit(), unpack_limit(partial.size)
    with PartialFile(partial.path.with_suffix(".decoded.part")) as decoded:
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
        raise TransientFailure(f"its {encoding} encoding is damaged or cut short") from None


def _stated_size(response: requests.Response) -> int | None:
    """The size of the whole file as it is sent, if the server tells."""
    if response.status_code == 206:
        total = re.search(r"/([0-9]{1,30})$", response.headers["Content-Range"])
        return int(total[1]) if total else None
    length: int | None = response.raw.length_remaining
    return length


def _refusal(response: requests.Response, address: Address) -> Failure:
    status, failure = response.status_code, transport.refusal(response)
    if status == 429 and (limit := _RATE_LIMIT.search(response.headers.get("RateLimit", ""))):
        reason, wait = f"{failure.reason}: the rate limit ends in {limit[1]} s", int(limit[1]) + 1  # it is rounded down
        failure = RateLimited(reason, wait) if wait <= _LONGEST_RATE_LIMIT else Failure(reason)
        failure.fix = f"try again then; the Hugging Face Hub allows more if you {_HUB_LOG_IN}"
    elif known := _HUB_ERRORS.get(response.headers.get("X-Error-Code", address.refusals.get(status, ""))):
        failure = Failure(f"{failure.reason}: {known[0]}", known[1])
    else:
        failure.fix = _FIXES.get(status, "")
    if address.token_refused and status == 401:
        failure.reason += " (the token was refused, and may have expired)"
    return failure
