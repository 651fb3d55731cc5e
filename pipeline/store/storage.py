"""A place that holds files by name: a folder, or a URL through fsspec. The shared cache and releases live in one.

A URL may hold credentials and the libraries' messages quote it, so every error is cleaned of secrets.
"""

import contextlib
import datetime
import os
import posixpath
import re
import time
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol
from urllib.parse import unquote

from pipeline.errors import BuildError, install_hint
from pipeline.store.digest import copy_hashing, hash_file
from pipeline.store.files import sync_file
from pipeline.store.hashes import stamp
from pipeline.util.settings import is_on, number_setting
from pipeline.util.threads import in_background

_URL = re.compile(r"([A-Za-z][\w+.-]+(?:::[\w+.-]+)*://)(.*)", re.DOTALL)
_FILE_URL = re.compile(r"file://(localhost(?=/))?(/(?=[A-Za-z]:))?", re.IGNORECASE)
TEMPORARY_NAME = re.compile(r"\.[0-9a-f]{32}\.part")


class StorageError(BuildError):
    """The storage cannot be reached, or refuses a request. The message holds no secret."""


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

    def download(self, name: str, destination: Path) -> str | None:
        """Copy a file, and return the sha256 of what arrived. None if there is no such file."""

    def write(self, name: str, data: bytes) -> None: ...

    def upload(self, source: Path, name: str, sha256: str) -> None:
        """Raises `SourceChanged`, and stores nothing, unless the file has this hash."""

    def delete(self, name: str) -> None: ...


def open_storage(location: str, *, durable: bool = False) -> Storage:
    """With `durable`, what is written to a folder is on its disk before it takes its name."""
    if folder := local_folder(location):
        return FolderStorage(folder, durable)
    refuse_if_offline(location)
    return RemoteStorage(location)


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


_S3 = ("s3", "s3a")
_WEB = ("http", "https")
# These have no folders, and show an object only once it is whole.
_OBJECT_STORES = (*_S3, "gs", "gcs", "az", "abfs", "abfss")
_S3_WITH_KEYS = re.compile(r"(s3a?://)([^/:@]+):(.*)@(.*)", re.DOTALL)
_TIMEOUT, _DEFAULT_SECONDS = "ZOOMAKE_STORAGE_TIMEOUT", 10


class RemoteStorage:
    """Storage behind a URL."""

    def __init__(self, url: str) -> None:
        """Makes one request, so that a server that is down or silent is reported at once."""
        self._url = url
        self._protocol = url.partition("://")[0].rpartition(":")[2]
        self._query = ""
        connect, seconds = self._connector(), _timeout_seconds()

        def first_contact() -> None:
            self._files, self._root = connect()
            with contextlib.suppress(FileNotFoundError):
                self._files.info(self._path("index.json"))

        answer = in_background(first_contact)
        if not wait([answer], seconds).done:
            raise self._error(f"no answer for {seconds:g} s", f"check the address, or allow more time with {_TIMEOUT}")
        with self._translating_errors():
            answer.result()

    def size(self, name: str) -> int | None:
        with self._translating_errors(missing_ok=True):
            found = self._files.info(self._path(name))
            return int(found["size"] or 0) if found["type"] == "file" else None
        return None

    def listing(self, folder: str) -> dict[str, FileInfo]:
        with self._translating_errors(missing_ok=True):
            top = self._path(folder)
            found = self._files.find(top, detail=True).items()
            return {folder + path.removeprefix(top): FileInfo(info["size"], _modified(info)) for path, info in found}
        return {}

    def read(self, name: str, max_bytes: int) -> bytes | None:
        # A build reads a record for each job, so S3 is not asked for the size first. Its ranges may overshoot.
        if (size := max_bytes if self._protocol in _S3 else self.size(name)) is None:
            return None
        with self._translating_errors(missing_ok=True):
            try:
                return bytes(self._files.cat_file(self._path(name), end=min(size, max_bytes))) if size else b""
            except OSError as error:
                if isinstance(error, FileNotFoundError) or self.size(name) != 0:  # an empty file has no range
                    raise
                return b""
        return None

    def download(self, name: str, destination: Path) -> str | None:
        with self._translating_errors(missing_ok=True):
            self._files.get_file(self._path(name), str(destination))
            return hash_file(destination)
        return None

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
        self._refuse_web()
        with self._translating_errors(missing_ok=True):
            self._files.rm_file(self._path(name))

    def _connector(self) -> Callable[[], tuple[Any, str]]:
        """A function that connects. The imports happen here, so that they do not count against the time limit."""
        try:
            import fsspec

            fsspec.get_filesystem_class(self._protocol)
        except ImportError as error:
            ours = self._protocol in (*_S3, *_WEB) or error.name == "fsspec"
            fix = install_hint("s3") if ours else str(error)
            raise self._error(f"the library for {self._protocol}:// is not installed", fix) from None
        except ValueError:
            raise self._error(f'unknown protocol "{self._protocol}"', "name a folder, or s3://bucket/prefix") from None
        url, options = self._url, dict[str, Any](use_listings_cache=False, skip_instance_cache=True)
        if self._protocol in _WEB:
            url, mark, query = url.partition("?")
            self._query = mark + query
        elif self._protocol in _S3:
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

    def _put(self, name: str, send: Callable[[str], object]) -> None:
        self._refuse_web()
        path = self._path(name)
        with self._translating_errors():
            if self._protocol in _OBJECT_STORES:
                send(path)
                return
            self._files.makedirs(posixpath.dirname(path), exist_ok=True)
            temporary = self._path(temporary_name())  # not beside it: `mv` takes brackets in a folder for a pattern
            send(temporary)
            self._files.mv(temporary, path)

    def _refuse_web(self) -> None:
        if self._protocol in _WEB:
            raise self._error("a web address can only be read", "name a folder, or s3://bucket/prefix")

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}{self._query}"

    @contextlib.contextmanager
    def _translating_errors(self, *, missing_ok: bool = False) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # each protocol's library has exceptions of its own
            cause = error
            if isinstance(error, FileNotFoundError):
                # Over HTTP, fsspec calls every failure a missing file.
                cause = (self._protocol in _WEB and _web_failure(error)) or error
                if missing_ok and cause is error:
                    return
            what = self._without_secrets(str(cause)) or type(cause).__name__
            raise self._error(what, "check the address, the network and the credentials") from None

    def _without_secrets(self, text: str) -> str:
        text = re.sub(r"\w+://[^\s\"']+", lambda url: shown(url.group()), text.replace(self._url, shown(self._url)))
        public = set(re.findall(r"[^:/@?&=#]+", shown(self._url)))
        for secret in sorted(set(re.findall(r"[^:/@?&=#]{3,}", self._url)) - public, key=len, reverse=True):
            text = text.replace(secret, "***").replace(unquote(secret), "***")
        return " ".join(text.split())

    def _error(self, what: str, fix: str) -> StorageError:
        return StorageError(what, where=shown(self._url), fix=fix)


def _web_failure(error: FileNotFoundError) -> Exception | None:
    cause = error.__cause__
    missing = isinstance(cause, FileNotFoundError) or getattr(cause, "status", None) == 404
    return cause if isinstance(cause, Exception) and not missing else None


def _timeout_seconds() -> float:
    try:
        return number_setting(_TIMEOUT, _DEFAULT_SECONDS)
    except BuildError as error:  # as a StorageError it is only a warning in a build
        raise StorageError(error.what, fix=error.fix) from None


def _modified(info: dict[str, Any]) -> float:
    """A file's modification time, for which each protocol has its own key. A file of unknown age counts as new."""
    for word in ("LastModified", "last_modified", "mtime", "created"):
        if isinstance(value := info.get(word), datetime.datetime):
            return value.timestamp()
        if isinstance(value, int | float):
            return value
    return time.time()
