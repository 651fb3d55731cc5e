"""The shared cache: files by their hash, and the records of jobs by their key.

Nothing read from it is used before it is hashed, and no failure of it stops a build: one that outlasts the storage's
retries is a warning, after which the cache is left alone for the rest of the run.
"""

import contextlib
import json
import os
import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from pipeline.store.digest import hash_bytes
from pipeline.store.files import temp_path_for
from pipeline.store.storage import (
    AccessDenied,
    SourceChanged,
    Storage,
    StorageError,
    is_web,
    local_folder,
    open_storage,
    shown,
)
from pipeline.util.settings import is_on, setting

FORMAT = 1
ROOT = f"v{FORMAT}"
MAX_RECORD_BYTES = 64 << 20
NO_CACHE = "off"


@dataclass(frozen=True, slots=True)
class Record:
    """A job's result, as the cache stores it under the job's key."""

    key: str
    result: dict[str, Any]
    files: list[str]
    """The hashes of the files that `zoomake gc` keeps for as long as it keeps the record."""

    def encode(self) -> bytes:
        body = {"format": FORMAT, "key": self.key, "files": self.files, "result": self.result}
        return json.dumps(body | {"checksum": hash_bytes(json.dumps(body).encode())}).encode()

    @classmethod
    def decode(cls, key: str, data: bytes) -> "Record | None":
        """None unless these are exactly the bytes of a record for `key`."""
        with contextlib.suppress(ValueError, KeyError, TypeError, RecursionError):
            body = json.loads(data)
            record = cls(key, dict(body["result"]), list(map(str, body["files"])))
            if record.encode() == data:
                return record
        return None


def file_entry(sha256: str) -> str:
    return f"{ROOT}/files/{sha256[:2]}/{sha256}"


def record_entry(key: str) -> str:
    return f"{ROOT}/jobs/{key[:2]}/{key}.json"


class SharedCache:
    """A cache in a folder or behind a URL. It connects on first use, and is thread-safe."""

    def __init__(self, location: str, *, writable: bool, warn: Callable[[str], None]) -> None:
        self._folder = local_folder(location)
        self.location = str(self._folder or location)
        """An absolute path, or the URL with any secret in it."""
        endpoints = [] if self._folder else [os.environ.get(f"AWS_ENDPOINT_URL{end}", "") for end in ("", "_S3")]
        self.identity = hash_bytes(json.dumps([ROOT, shown(self.location), *endpoints]).encode())[:16]
        self.writable = writable and not is_web(location) and not (self._folder is None and is_on("ZOOMAKE_OFFLINE"))
        """Turns false once a write has failed."""
        self._may_create = writable
        self._warn = warn
        self._lock = threading.RLock()
        self._storage: Storage | None = None
        self._readable = True
        self._intact: set[str] = set()
        self._damaged: set[str] = set()
        self._denial: AccessDenied | None = None
        self._let_in = False

    def get_result(self, key: str) -> dict[str, Any] | None:
        entry = record_entry(key)
        data = self._read(lambda storage: storage.read(entry, MAX_RECORD_BYTES))
        if data is None:
            return None
        if record := Record.decode(key, data):
            return record.result
        self._discard(entry, "it does not match its checksum")
        return None

    def reject_result(self, key: str, why: str) -> None:
        """Discard a record that matches its checksum, but that the caller found unusable."""
        self._discard(record_entry(key), why)

    def get_file(self, sha256: str, destination: Path) -> bool:
        """Put the file with this hash at `destination`, if the cache has it whole."""
        entry, incoming = file_entry(sha256), temp_path_for(destination)
        destination.parent.mkdir(parents=True, exist_ok=True)
        try:
            found: str | None = self._read(lambda storage: storage.download(entry, incoming))
            if found == sha256:
                os.replace(incoming, destination)
                self._intact.add(entry)
            elif found:
                self._discard(entry, f"its content has the sha256 {found}")
            return found == sha256
        finally:
            incoming.unlink(missing_ok=True)

    def put(self, key: str, result: dict[str, Any], files: Mapping[str, str], related: Iterable[str] = ()) -> bool:
        """Store a job's result after its `files` (path to sha256). Returns whether all of it is there now.

        The record is written even if it is there already, which is how `zoomake gc` knows that it is in use. The files
        with the hashes `related` then count as used too.
        """
        entry, record = record_entry(key), Record(key, result, sorted({*files.values(), *related}))
        return self.put_files(files) and self._write(lambda storage: storage.write(entry, record.encode()))

    def has_lost(self, key: str, hashes: Iterable[str]) -> bool:
        """Whether a record or one of its files is known to be gone, as after a trim.

        This is asked for every job of a run with nothing to do, so a server is asked once, for a listing.
        """
        entries = [record_entry(key), *map(file_entry, hashes)]
        if self._folder:
            return not all(os.path.exists(f"{self.location}/{entry}") for entry in entries)
        return self._listed is not None and not self._listed.issuperset(entries)

    @cached_property
    def _listed(self) -> set[str] | None:
        with contextlib.suppress(StorageError):  # a key may lack the right to list
            if storage := self._open():
                return set(storage.listing(ROOT))
        return None

    def put_files(self, files: Mapping[str, str]) -> bool:
        """Store files (path to sha256) with no record. Returns whether all of them are there now."""
        return all(self._put_file(Path(path), sha256) for path, sha256 in files.items())

    def warn_if_locked_out(self) -> None:
        """For the end of a run. A denied read counts as a missing entry, so a wrong key would go unnoticed."""
        if self._denial and not self._let_in:
            self._report("denied every read, so it has nothing for this build or may not be read", self._denial)

    def _put_file(self, path: Path, sha256: str) -> bool:
        entry = file_entry(sha256)

        def send(storage: Storage) -> None:
            # Once any entry was found damaged, a matching size no longer proves that another is intact.
            if self._damaged or not path.is_file() or _size(storage, entry) != path.stat().st_size:
                storage.upload(path, entry, sha256)
            self._intact.add(entry)

        return entry in self._intact or self._write(send)

    def _read(self, action: Callable[[Storage], Any]) -> Any:
        if not (storage := self._open()):
            return None
        try:
            found = action(storage)
        except AccessDenied as error:
            self._denial = error
            return None
        except StorageError as error:
            self._give_up(error)
            return None
        self._let_in = True
        return found

    def _write(self, action: Callable[[Storage], None]) -> bool:
        if not self.writable or not (storage := self._open()):
            return False
        try:
            action(storage)
        except (SourceChanged, FileNotFoundError):
            return False
        except StorageError as error:
            with self._lock:
                if self.writable:
                    self.writable = False
                    self._report("cannot be written, so this run adds nothing to it", error)
            return False
        self._let_in = True
        return True

    def _open(self) -> Storage | None:
        with self._lock:
            if self._readable and not self._storage:
                try:
                    if self._folder and not self._may_create and not os.path.isdir(self._folder):
                        raise StorageError("there is no such folder", fix="check the path")
                    self._storage = open_storage(self.location)
                except StorageError as error:
                    self._give_up(error)
            return self._storage if self._readable else None

    def _give_up(self, error: StorageError) -> None:
        with self._lock:
            if self._readable:
                self._readable = self.writable = False
                self._report("is unreachable, so this run goes on without it", error)

    def _report(self, state: str, error: StorageError) -> None:
        self._warn(f"the shared cache {shown(self.location)} {state}: {error.summary}")

    def _discard(self, entry: str, why: str) -> None:
        self._intact.discard(entry)
        if entry not in self._damaged:
            self._damaged.add(entry)
            self._warn(f"the shared cache {shown(self.location)} has a damaged entry, left unused: {entry}: {why}")
        if self.writable and self._storage:
            with contextlib.suppress(StorageError):  # a writer that may not delete overwrites it instead
                self._storage.delete(entry)


def _size(storage: Storage, entry: str) -> int | None:
    try:
        return storage.size(entry)
    except AccessDenied:
        return None


def open_cache(declared: str, warn: Callable[[str], None]) -> SharedCache | None:
    """The cache that the environment names, or else the manifest."""
    location = cache_location(declared)
    return SharedCache(location, writable=not is_on("ZOOMAKE_CACHE_READONLY"), warn=warn) if location else None


def cache_location(declared: str) -> str:
    """ZOOMAKE_CACHE, or else the location that the manifest declares. Empty if there is no cache."""
    location = setting("ZOOMAKE_CACHE") or declared
    return "" if location == NO_CACHE else location
