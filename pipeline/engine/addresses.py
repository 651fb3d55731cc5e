"""Which addresses are known to serve which file.

A download is found again by its sha256 alone, so a new address with an old hash would ship the old bytes. A file at
hand therefore stands in for a download only once that address has delivered it. The journal and the shared cache list
those addresses for each file, as hashes.
"""

import contextlib
import glob
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any

from pipeline.artifact.description import read_artifact
from pipeline.engine.jobs.base import AnyJob, Result
from pipeline.engine.zoo import Zoo
from pipeline.sources.base import Download
from pipeline.store.cache import SharedCache
from pipeline.store.digest import BLOB_SUFFIX, hash_bytes
from pipeline.store.hashes import stamp
from pipeline.store.journal import Journal
from pipeline.store.json_spec import is_valid
from pipeline.util.paths import DIST

_TABLE = "addresses"
_LOCK = threading.RLock()


def record_checked(journal: Journal, downloads: Iterable[Download]) -> None:
    """Remember that each of these addresses delivered its file."""
    for download in downloads:
        _add(journal, download.sha256, [download.address])


class CheckedAddresses:
    def __init__(self, zoo: Zoo, cache: SharedCache | None, bring: Callable[[str, str], bool]) -> None:
        self._zoo = zoo
        self._cache = cache
        self._bring = bring
        self._known: dict[str, list[str]] = zoo.journal.tables[_TABLE]

    def unchecked(self, job: AnyJob) -> list[Download]:
        """The job's downloads whose address is not known to serve their hash."""
        paths = {sha256: path for path, sha256 in job.downloads().items()}
        return [download for download in _downloads(job) if not self._is_checked(download, paths[download.sha256])]

    @contextlib.contextmanager
    def recording(self, job: AnyJob, downloads: list[Download]) -> Iterator[None]:
        """Record those of the downloads that arrive during the block, even if the job then fails."""
        wanted = {download.sha256 for download in downloads}
        before = {path: (pin, stamp(path)) for path, pin in job.downloads().items() if pin in wanted}
        try:
            yield
        finally:
            arrived = {pin for path, (pin, old) in before.items() if stamp(path) not in ("", old)}
            record_checked(self._zoo.journal, [download for download in downloads if download.sha256 in arrived])

    def record(self, job: AnyJob, result: Result) -> None:
        """Record what a finished job proves. Its key holds its addresses, so a restored result proves as much."""
        record_checked(self._zoo.journal, _downloads(job))
        for sha256 in _hashes(job, result):
            _add(self._zoo.journal, sha256, [])

    def share(self, job: AnyJob, result: Result) -> None:
        self._share(_hashes(job, result))

    def share_before_sending(self, job: AnyJob) -> None:
        """Tell the cluster's workers, which have no dist/ to look at, of an address that is new."""
        self._share(download.sha256 for download in self.unchecked(job))

    def _share(self, hashes: Iterable[str]) -> None:
        """Add to the shared cache's lists. Of two writers at once one may lose, which costs a download."""
        for sha256 in hashes:
            if self._cache:
                addresses = sorted({*self._known.get(sha256, ()), *(self._shared(sha256) or ())})
                self._cache.put(_cache_key(sha256), {"addresses": addresses}, {})

    def _is_checked(self, download: Download, path: str) -> bool:
        sha256 = download.sha256
        if download.address in self._known.get(sha256, ()):
            return True
        if (shared := self._shared(sha256)) is not None:
            _add(self._zoo.journal, sha256, shared)
        elif sha256 not in self._known and (inherited := self._inherited(sha256, path)) is not None:
            _add(self._zoo.journal, sha256, inherited)
        return download.address in self._known.get(sha256, ())

    def _shared(self, sha256: str) -> list[str] | None:
        result = self._cache.get_result(_cache_key(sha256)) if self._cache else None
        return result["addresses"] if result and is_valid(result.get("addresses"), list[str]) else None

    def _inherited(self, sha256: str, path: str) -> list[str] | None:
        """The addresses to assume for a file that has no list, as after an upgrade. None if there is no such file.

        The artifacts in dist/ tell where it came from. Without any, it came from where the manifest says.
        """
        declared = [each for job in self._zoo.jobs.values() for each in _downloads(job) if each.sha256 == sha256]
        if origins := [source for source in self._shipped_sources if sha256 in _pins(source)]:
            declared = [each for each in declared if any(each.location.items() <= o.items() for o in origins)]
        elif (found := self._zoo.hashes.find(sha256)) and not found.endswith(BLOB_SUFFIX):
            return []  # a file of the user's own, which no address delivered
        elif not self._bring(path, sha256):
            return None
        return [each.address for each in declared]

    @cached_property
    def _shipped_sources(self) -> list[dict[str, Any]]:
        artifacts = filter(None, map(read_artifact, glob.glob(f"{DIST}/*/*/")))
        return [dict(artifact["source"]) for artifact in artifacts if isinstance(artifact.get("source"), dict)]


def _downloads(job: AnyJob) -> list[Download]:
    return [download for source in job.sources() for download in source.downloads()]


def _hashes(job: AnyJob, result: Result) -> list[str]:
    """The files that get a list. That of a local model is empty, so that it never passes for an older download."""
    return list(job.downloads().values()) or list(filter(None, [result.get("model_sha256")]))


def _pins(source: Mapping[str, Any]) -> list[object]:
    data = source.get("data")
    return [source.get("sha256"), *(data.values() if isinstance(data, dict) else ())]


def _add(journal: Journal, sha256: str, addresses: Iterable[str]) -> None:
    with _LOCK:
        journal.put(_TABLE, sha256, sorted({*journal.tables[_TABLE].get(sha256, ()), *addresses}))


def _cache_key(sha256: str) -> str:
    return hash_bytes(f"addresses 1 {sha256}".encode())
