"""Finding results again, in `build/` or in the shared cache, instead of running their jobs."""

import contextlib
import os
import threading
from pathlib import Path

from pipeline.engine.addresses import CheckedAddresses
from pipeline.engine.freshness import Freshness
from pipeline.engine.jobs.base import AnyJob, Result
from pipeline.store.cache import SharedCache
from pipeline.store.digest import blob_name, copy_hashing
from pipeline.store.files import temp_path_for
from pipeline.store.json_spec import validate


class Restorer:
    def __init__(self, freshness: Freshness, cache: SharedCache | None) -> None:
        self._freshness = freshness
        self._hashes = freshness.zoo.hashes
        self._cache = cache
        self.addresses = CheckedAddresses(freshness.zoo, cache, self.bring)
        self._locks: dict[str, threading.Lock] = {}

    def restore(self, job: AnyJob, key: str) -> Result | None:
        """The known result for `key`, with its files back in place. An artifact's are for the caller to write."""
        local = self._freshness.recorded(key)
        if local and self.bring_all(job, local):
            return local
        shared = self.shared_result(job, key)
        return shared if shared and shared != local and self.bring_all(job, shared) else None

    def bring(self, path: str, sha256: str) -> bool:
        """Make the file at `path` have this hash, if those bytes are to be had."""
        with self._locks.setdefault(path, threading.Lock()):  # two targets may want the same weights at once
            if self._hashes.of(path) == sha256:
                return True
            destination = Path(path)
            destination.parent.mkdir(parents=True, exist_ok=True)
            if self._copy_local(sha256, destination) or (self._cache and self._cache.get_file(sha256, destination)):
                self._hashes.note(path, sha256)
                return True
            return False

    def retire(self, path: str, sha256: str) -> None:
        """Keep a step file that is about to be replaced as a blob, so that a revert finds it."""
        if sha256 and self._hashes.of(path) == sha256:
            blob = f"{os.path.dirname(path)}/{blob_name(sha256)}"
            if self._hashes.of(blob) != sha256:
                os.replace(path, blob)
                self._hashes.note(blob, sha256)
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)
        self._hashes.forget(path)

    def share(self, job: AnyJob) -> None:
        """Put a finished job's result in the shared cache, unless it was put there before and is there still."""
        cache, last = self._cache, self._freshness.last(job.name)
        if not cache or not cache.writable or "again" in last or job.belongs_to_machine:
            return
        result, pinned = self._freshness.results[job.name], job.downloads()
        # An archive is no part of the result, but it spares the origin when the result's key has changed.
        files = {path: pin for path, pin in pinned.items() if self._hashes.of(path) == pin} | job.stored_files(result)
        if last.get("shared") != cache.identity or cache.has_lost(last["key"], files.values()):
            self.addresses.share(job, result)
            if cache.put(last["key"], dict(result), files, pinned.values()):
                self._freshness.mark(job, shared=cache.identity)

    def shared_result(self, job: AnyJob, key: str) -> Result | None:
        if not self._cache or job.belongs_to_machine or (result := self._cache.get_result(key)) is None:
            return None
        try:
            validate(result, job.result_type)
        except ValueError as flaw:
            self._cache.reject_result(key, f"its field {flaw}")
            return None
        return result

    def bring_all(self, job: AnyJob, result: Result) -> bool:
        return all(self.bring(path, sha256) for path, sha256 in job.stored_files(result).items())

    def _copy_local(self, sha256: str, destination: Path) -> bool:
        retired = str(destination.with_name(blob_name(sha256)))  # a killed run may not have recorded it
        source = retired if self._hashes.of(retired) == sha256 else self._hashes.find(sha256)
        with contextlib.suppress(FileNotFoundError):  # another job may retire it meanwhile
            if source and copy_hashing(Path(source), temp_path_for(destination)) == sha256:
                os.replace(temp_path_for(destination), destination)
                return True
        temp_path_for(destination).unlink(missing_ok=True)
        return False
