"""Storage behind a URL, through fsspec. The libraries' messages quote addresses, so each is cleaned of secrets."""

import contextlib
import datetime
import posixpath
import re
import time
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from pipeline.errors import BuildError, install_hint
from pipeline.store.digest import hash_file
from pipeline.store.hashes import stamp
from pipeline.store.storage import Altered, StorageError, Stored, shown, temporary_name
from pipeline.util.settings import number_setting
from pipeline.util.threads import in_background

_S3 = ("s3", "s3a")
_WEB = ("http", "https")
# These have no folders, and show an object only once it is whole.
_OBJECT_STORES = (*_S3, "gs", "gcs", "az", "abfs", "abfss")
_S3_WITH_KEYS = re.compile(r"(s3a?://)([^/:@]+):(.*)@(.*)", re.DOTALL)
_TIMEOUT, _DEFAULT_SECONDS = "ZOOMAKE_STORAGE_TIMEOUT", 10


class Remote:
    def __init__(self, url: str) -> None:
        """Asks the server one question, so that one that is down or silent is known at once."""
        self._url = url
        self._protocol = url.partition("://")[0].rpartition(":")[2]
        self._query = ""
        connect, seconds = self._connector(), _patience()

        def first_contact() -> None:
            self._files, self._root = connect()
            with contextlib.suppress(FileNotFoundError):
                self._files.info(self._path("index.json"))

        answer = in_background(first_contact)
        if not wait([answer], seconds).done:
            raise self._error(f"no answer for {seconds:g} s", f"check the address, or allow more time with {_TIMEOUT}")
        with self._asking():
            answer.result()

    def size(self, name: str) -> int | None:
        with self._asking(missing_ok=True):
            found = self._files.info(self._path(name))
            return int(found["size"] or 0) if found["type"] == "file" else None
        return None

    def listing(self, folder: str) -> dict[str, Stored]:
        with self._asking(missing_ok=True):
            top = self._path(folder)
            found = self._files.find(top, detail=True).items()
            return {folder + path.removeprefix(top): Stored(info["size"], _modified(info)) for path, info in found}
        return {}

    def read(self, name: str, most: int) -> bytes | None:
        # A build reads a record for each job, so S3 is not asked for the size first. Its ranges may overshoot.
        if (size := most if self._protocol in _S3 else self.size(name)) is None:
            return None
        with self._asking(missing_ok=True):
            try:
                return bytes(self._files.cat_file(self._path(name), end=min(size, most))) if size else b""
            except OSError as error:
                if isinstance(error, FileNotFoundError) or self.size(name) != 0:  # an empty file has no range
                    raise
                return b""
        return None

    def download(self, name: str, destination: Path) -> str | None:
        with self._asking(missing_ok=True):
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
            raise Altered
        self._put(name, lambda path: self._files.put_file(str(source), path))
        if stamp(str(source)) != before:
            self.delete(name)
            raise Altered

    def delete(self, name: str) -> None:
        self._refuse_web()
        with self._asking(missing_ok=True):
            self._files.rm_file(self._path(name))

    def _connector(self) -> Callable[[], tuple[Any, str]]:
        """The imports are done here, so that their time is not held against the server."""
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
        with self._asking():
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
    def _asking(self, *, missing_ok: bool = False) -> Iterator[None]:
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


def _patience() -> float:
    try:
        return number_setting(_TIMEOUT, _DEFAULT_SECONDS)
    except BuildError as error:  # no fault of the storage stops a build
        raise StorageError(error.what, fix=error.fix) from None


def _modified(info: dict[str, Any]) -> float:
    """Each protocol has its own word for it. A file of unknown age counts as new."""
    for word in ("LastModified", "last_modified", "mtime", "created"):
        if isinstance(value := info.get(word), datetime.datetime):
            return value.timestamp()
        if isinstance(value, int | float):
            return value
    return time.time()
