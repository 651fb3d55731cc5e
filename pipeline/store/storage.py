"""A place that holds files by name: a folder, a web server or a bucket. The shared cache and releases live in one.

A URL may hold credentials and the libraries' messages quote it, so every error is cleaned of secrets.
"""

import contextlib
import datetime
import math
import os
import posixpath
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NoReturn, Protocol, TypeVar
from urllib.parse import quote, unquote

from pipeline.errors import BuildError, from_os_error, install_hint
from pipeline.store.digest import copy_hashing, hash_file
from pipeline.store.files import sync_file
from pipeline.store.hashes import stamp
from pipeline.store.limits import RetryPolicy, download_limit
from pipeline.util.settings import is_on, number_setting
from pipeline.util.threads import in_background

T = TypeVar("T")

_URL = re.compile(r"([A-Za-z][\w+.-]+(?:::[\w+.-]+)*://)(.*)", re.DOTALL)
_FILE_URL = re.compile(r"file://(localhost(?=/))?(/(?=[A-Za-z]:))?", re.IGNORECASE)
TEMPORARY_NAME = re.compile(r"\.[0-9a-f]{32}\.part")


class StorageError(BuildError):
    """The storage cannot be reached, or refuses a request. The message holds no secret."""


class AccessDenied(StorageError):
    """HTTP 403, which is also how S3 tells of a missing file to someone who may not list the bucket."""


class Oversized(Exception):
    """A file that was to be downloaded is larger than its reader expects."""


class SourceChanged(Exception):
    """A file that was to be uploaded is gone, or does not have its hash."""


@dataclass(frozen=True, slots=True)
class FileInfo:
    size: int
    modified: float


class Storage(Protocol):
    """Names are relative, with forward slashes. A reader never finds half a file. Any call may raise `StorageError`."""

    def size(self, name: str) -> int | None:
        """None if there is no such file."""

    def listing(self, folder: str) -> dict[str, FileInfo]:
        """Every file below a folder, by its whole name."""

    def read(self, name: str, max_bytes: int) -> bytes | None:
        """The first `max_bytes` bytes, or None if there is no such file."""

    def download(self, name: str, destination: Path, most: int | None = None) -> str | None:
        """Copy a file, and return the sha256 of what arrived. None if there is no such file.

        Raises `Oversized` as soon as the file is known to have more than `most` bytes.
        """

    def write(self, name: str, data: bytes) -> None: ...

    def upload(self, source: Path, name: str, sha256: str) -> None:
        """Raises `SourceChanged`, and stores nothing, unless the file has this hash."""

    def delete(self, name: str) -> None: ...


def open_storage(location: str, *, durable: bool = False) -> Storage:
    """With `durable`, what is written to a folder is on its disk before it takes its name."""
    if folder := local_folder(location):
        return FolderStorage(folder, durable)
    refuse_if_offline(location)
    return WebStorage(location) if is_web(location) else RemoteStorage(location)


def is_web(location: str) -> bool:
    return location.lower().startswith(("http://", "https://"))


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

    Everything up to the last "@" counts as credentials, since an S3 secret may hold a "/".
    """
    if not (url := _URL.match(location)):
        return location
    before, _, after = url[2].rpartition("@")
    # After a "?", an "@" may end a password or lie inside a token, so neither side can be shown.
    return url[1] + ("***" if re.search("[?#]", before) else re.split("[?#]", after)[0])


def temporary_name() -> str:
    """A random file name, which no other writer on any machine has."""
    return f".{os.urandom(16).hex()}.part"


class FolderStorage:
    """Storage in a folder, which many machines may share."""

    def __init__(self, root: Path, durable: bool) -> None:
        self._root = root
        self._durable = durable

    def size(self, name: str) -> int | None:
        with self._at(name) as path, contextlib.suppress(FileNotFoundError):
            if path.is_file():
                return path.stat().st_size
        return None

    def listing(self, folder: str) -> dict[str, FileInfo]:
        found = {}
        with self._at(folder) as top:
            for path in (Path(parent, name) for parent, _, names in os.walk(top) for name in names):
                with contextlib.suppress(FileNotFoundError):  # another writer has just renamed it
                    status = path.lstat()
                    found[path.relative_to(self._root).as_posix()] = FileInfo(status.st_size, status.st_mtime)
        return found

    def read(self, name: str, max_bytes: int) -> bytes | None:
        if (size := self.size(name)) is not None:
            with self._at(name) as path, contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
                return file.read(max_bytes) if size > max_bytes else file.read()
        return None

    def download(self, name: str, destination: Path, most: int | None = None) -> str | None:
        with self._at(name) as path, contextlib.suppress(FileNotFoundError):
            if path.is_file():
                if most is not None and path.stat().st_size > most:
                    raise Oversized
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
            raise SourceChanged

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


_TIMEOUT, _DEFAULT_SECONDS = "ZOOMAKE_STORAGE_TIMEOUT", 10
_MORE_TIME = f"check the address, or allow more time with {_TIMEOUT}"
_CHECK = "check the address, the network and the credentials"
_HIDDEN = f"{_CHECK}; S3 also denies a missing file to a key without s3:ListBucket"
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 2
_TIMEOUTS_OF_PATIENCE = 3
_PROBE = "index.json"


class _Interrupted(StorageError):
    """A connection broke or fell silent."""


class _Busy(StorageError):
    """The server asks to be tried again later."""


def _retrying(action: Callable[[], T], timeout: float, *, first_contact: bool = False) -> T:
    """Try until a failure has lasted for a few timeouts. A server that never answered is not waited for."""
    passing = (_Busy,) if first_contact else (_Busy, _Interrupted)
    pause, deadline = _FIRST_PAUSE, math.inf
    while True:
        try:
            return action()
        except passing:
            deadline = min(deadline, time.monotonic() + timeout * (1 if first_contact else _TIMEOUTS_OF_PATIENCE))
            if time.monotonic() + pause > deadline:
                raise
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE)


class WebStorage:
    """Read-only storage behind an HTTP(S) address, whose query goes with every request."""

    def __init__(self, url: str) -> None:
        """Makes one request, so that a server that is down or silent is reported at once."""
        self._url = url
        try:
            self._policy = replace(RetryPolicy.from_environment(), timeout=_timeout_seconds())
            self._limit = download_limit()
        except BuildError as error:
            raise StorageError(error.what, fix=error.fix) from None
        with contextlib.suppress(AccessDenied):
            self.read(_PROBE, 1, first_contact=True)

    def read(self, name: str, max_bytes: int, *, first_contact: bool = False) -> bytes | None:
        with self._as_storage_error(), tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "file")
            found = self._copy(name, path, lambda size: None, max_bytes, first_contact=first_contact)
            return path.read_bytes()[:max_bytes] if found else None

    def download(self, name: str, destination: Path, most: int | None = None) -> str | None:
        def check(size: int) -> None:
            if most is not None and size > most:
                raise Oversized
            self._limit.check(name, size)

        with self._as_storage_error():
            return self._copy(name, destination, check)

    def _refuse(self, *arguments: object, **keywords: object) -> NoReturn:
        fix = "name a folder, or s3://bucket/prefix"
        raise StorageError("a web address can only be read", where=shown(self._url), fix=fix)

    size = listing = write = upload = delete = _refuse

    def _copy(
        self,
        name: str,
        path: Path,
        check_size: Callable[[int], None],
        enough: float = math.inf,
        *,
        first_contact: bool = False,
    ) -> str | None:
        """Returns the sha256 of what arrived, or None if there is no such file."""
        from pipeline.store import transport, web  # importing requests takes longer than a small build

        root, mark, query = self._url.partition("#")[0].partition("?")
        url = f"{root.rstrip('/')}/{quote(name)}{mark}{query}"

        def receive() -> None:
            if encoding := transfer.receive(url).encoding:
                transfer.decode(encoding)

        def attempt(*, may_reconnect: bool = first_contact) -> bool:
            try:
                transfer.while_advancing(receive)
            except transport.Failure as failure:
                status = transfer.response.status_code
                if status in (404, 410):
                    return False
                kind, fix = (AccessDenied, _HIDDEN) if status == 403 else (StorageError, failure.fix or _CHECK)
                if isinstance(failure, transport.TransientFailure):
                    kind, fix = (_Busy if status in transport.TRANSIENT_STATUSES else _Interrupted), _MORE_TIME
                if may_reconnect and kind is _Interrupted and not isinstance(failure, transport.TooSlow):
                    return attempt(may_reconnect=False)  # one dropped connection must not cost a run its cache
                raise kind(failure.reason, where=shown(self._url), fix=fix) from None
            return True

        with web.PartialFile(path) as file:
            transfer = web.Transfer(name[-40:], file, self._policy, check_size, enough)
            found = _retrying(attempt, self._policy.timeout, first_contact=first_contact)
            if not found:
                file.restart()
                return None
        path.touch()  # it may be empty
        return file.sha256

    @contextlib.contextmanager
    def _as_storage_error(self) -> Iterator[None]:
        try:
            yield
        except StorageError:
            raise
        except (OSError, BuildError) as failure:
            error = from_os_error(failure) if isinstance(failure, OSError) else failure
            raise StorageError(error.what, where=shown(self._url), fix=error.fix) from None


_S3 = ("s3", "s3a")
# These have no folders, and show an object only once it is whole.
_OBJECT_STORES = (*_S3, "gs", "gcs", "az", "abfs", "abfss")
_S3_WITH_KEYS = re.compile(r"(s3a?://)([^/:@]+):(.*)@(.*)", re.DOTALL)
# The base classes of a broken connection in Python, botocore and aiohttp. By name, as the last two are optional.
_BROKEN = {
    *("ConnectionError", "TimeoutError"),
    *("HTTPClientError", "IncompleteReadError"),
    *("ClientConnectionError", "ClientPayloadError"),
}


class RemoteStorage:
    """Storage behind any other URL, through fsspec."""

    def __init__(self, url: str) -> None:
        """Makes one request, so that a server that is down or silent is reported at once."""
        self._url = url
        self._protocol = url.partition("://")[0].rpartition(":")[2]
        connect, self._timeout = self._connector(), _timeout_seconds()

        def ask() -> None:
            self._files, self._root = connect()
            self._first_bytes(_PROBE, 1)  # the answer to a HEAD would not say why a key is refused

        def first_contact() -> None:
            answer = in_background(ask)
            if not wait([answer], self._timeout).done:
                raise self._error(f"no answer for {self._timeout:g} s", _MORE_TIME)
            self._once(answer.result, missing_ok=True)

        with contextlib.suppress(AccessDenied):
            _retrying(first_contact, self._timeout, first_contact=True)

    def size(self, name: str) -> int | None:
        found = self._call(lambda: self._files.info(self._path(name)), missing_ok=True)
        return int(found["size"] or 0) if found and found["type"] == "file" else None

    def listing(self, folder: str) -> dict[str, FileInfo]:
        top = self._path(folder)
        found = self._call(lambda: self._files.find(top, detail=True), missing_ok=True) or {}
        return {
            folder + path.removeprefix(top): FileInfo(info["size"], _modified(info)) for path, info in found.items()
        }

    def read(self, name: str, max_bytes: int) -> bytes | None:
        return self._call(lambda: self._first_bytes(name, max_bytes), missing_ok=True)

    def download(self, name: str, destination: Path, most: int | None = None) -> str | None:
        if most is not None and (self.size(name) or 0) > most:
            raise Oversized
        options: dict[str, int] = {}

        def receive() -> str:
            try:
                self._files.get_file(self._path(name), str(destination), **options)
            except Exception:
                destination.unlink(missing_ok=True)  # other parts may still be arriving in it
                if self._protocol in _S3:
                    options["max_concurrency"] = 1  # s3fs resumes only a download that is not split into parts
                raise
            return hash_file(destination)

        return self._call(receive, missing_ok=True)

    def write(self, name: str, data: bytes) -> None:
        self._put(name, lambda path: self._files.pipe_file(path, data))

    def upload(self, source: Path, name: str, sha256: str) -> None:
        before = stamp(str(source))
        try:
            intact = hash_file(source) == sha256
        except OSError:
            intact = False
        if not intact:
            raise SourceChanged
        self._put(name, lambda path: self._files.put_file(str(source), path))
        if stamp(str(source)) != before:
            self.delete(name)
            raise SourceChanged

    def delete(self, name: str) -> None:
        self._call(lambda: self._files.rm_file(self._path(name)), missing_ok=True)

    def _connector(self) -> Callable[[], tuple[Any, str]]:
        """A function that connects. The imports happen here, so that they do not count against the time limit."""
        try:
            import fsspec

            fsspec.get_filesystem_class(self._protocol)
        except ImportError as error:
            ours = self._protocol in _S3 or error.name == "fsspec"
            fix = install_hint("s3") if ours else str(error)
            raise self._error(f"the library for {self._protocol}:// is not installed", fix) from None
        except ValueError:
            raise self._error(f'unknown protocol "{self._protocol}"', "name a folder, or s3://bucket/prefix") from None
        url, options = self._url, dict[str, Any](use_listings_cache=False, skip_instance_cache=True)
        if self._protocol in _S3:
            options |= {"max_concurrency": 4, "config_kwargs": {"retries": {"total_max_attempts": 2}}}
            if keys := _S3_WITH_KEYS.fullmatch(url):
                url = keys[1] + keys[4]
                options |= {"key": unquote(keys[2]), "secret": unquote(keys[3])}

        def connect() -> tuple[Any, str]:
            files, root = fsspec.url_to_fs(url, **options)
            if self._protocol in _S3:
                files.retries = 2  # these multiply botocore's own
            return files, root.rstrip("/")

        return connect

    def _first_bytes(self, name: str, most: int) -> bytes:
        path = self._path(name)
        # A build reads a record for each job, so S3 is not asked for the size first. Its ranges may overshoot.
        size = most if self._protocol in _S3 else self._files.size(path)
        try:
            return bytes(self._files.cat_file(path, end=min(size, most))) if size else b""
        except OSError as error:
            if _s3_answer(error)[0] != 416:  # an empty file has no range
                raise
            return b""

    def _put(self, name: str, send: Callable[[str], object]) -> None:
        path = self._path(name)

        def send_and_rename() -> None:
            self._files.makedirs(posixpath.dirname(path), exist_ok=True)
            temporary = self._path(temporary_name())  # not beside it: `mv` takes brackets in a folder for a pattern
            send(temporary)
            self._files.mv(temporary, path)

        self._call(partial(send, path) if self._protocol in _OBJECT_STORES else send_and_rename)

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}"

    def _call(self, action: Callable[[], T], *, missing_ok: bool = False) -> T | None:
        return _retrying(lambda: self._once(action, missing_ok), self._timeout)

    def _once(self, action: Callable[[], T], missing_ok: bool) -> T | None:
        try:
            return action()
        except Exception as error:  # each protocol's library has exceptions of its own
            if missing_ok and isinstance(error, FileNotFoundError):
                return None
            what, kind = self._without_secrets(str(error)) or type(error).__name__, _kind_of(error)
            raise kind(what, where=shown(self._url), fix=_HIDDEN if kind is AccessDenied else _CHECK) from None

    def _without_secrets(self, text: str) -> str:
        text = re.sub(r"\w+://[^\s\"']+", lambda url: shown(url.group()), text.replace(self._url, shown(self._url)))
        public = set(re.findall(r"[^:/@?&=#]+", shown(self._url)))
        for secret in sorted(set(re.findall(r"[^:/@?&=#]{3,}", self._url)) - public, key=len, reverse=True):
            text = text.replace(secret, "***").replace(unquote(secret), "***")
        return " ".join(text.split())

    def _error(self, what: str, fix: str) -> StorageError:
        return StorageError(what, where=shown(self._url), fix=fix)


def _kind_of(error: Exception) -> type[StorageError]:
    status, code = _s3_answer(error)
    if status == 403 and code in ("AccessDenied", "403"):  # the answer to a HEAD has no code of its own
        return AccessDenied
    if status in (408, 429) or (status >= 500 and status != 501) or code == "RequestTimeout":
        return _Busy
    classes = {base.__name__ for each in (error, error.__cause__) for base in type(each).__mro__}
    return _Interrupted if classes & _BROKEN else StorageError


def _s3_answer(error: Exception) -> tuple[int, str]:
    """The HTTP status and the error code in the botocore error that s3fs translated."""
    response = getattr(error.__cause__ or error, "response", None)
    if not isinstance(response, dict):
        return 0, ""
    return response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0), response.get("Error", {}).get("Code", "")


def _timeout_seconds() -> float:
    try:
        return number_setting(_TIMEOUT, _DEFAULT_SECONDS)
    except BuildError as error:  # as a StorageError it is only a warning in a build
        raise StorageError(error.what, fix=error.fix) from None


def _modified(info: dict[str, Any]) -> float:
    """A file's modification time, for which each protocol has its own key. A file of unknown age counts as new."""
    for word in ("LastModified", "last_modified", "mtime", "created"):
        value = info.get(word)
        if isinstance(value, datetime.datetime):
            return value.timestamp()
        if isinstance(value, int | float):
            return value
    return time.time()
