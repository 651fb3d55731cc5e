"""The hashes of files, worked out again only when a file's size, times or inode changed."""

import contextlib
import errno
import itertools
import os
import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator

from pipeline.store.digest import hash_file
from pipeline.store.journal import Journal

_TABLE = "files"
# A second write within the same tick of the file system's clock would leave the times as they are.
_FINE_TICK_NS, _COARSE_TICK_NS = 20_000_000, 2_000_000_000


def stamp(path: str) -> str:
    """A file's times, size and inode as text, which changes whenever the file does. Empty if it is missing."""
    try:
        status = os.stat(path)
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
            return ""
        raise
    return f"{status.st_ctime_ns} {status.st_mtime_ns} {status.st_size} {status.st_ino}"


class FileHashes:
    """Files' hashes, cached in the journal under each file's stamp."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._known: dict[str, list[str]] = journal.tables[_TABLE]
        self._paths_by_hash: dict[str, list[str]] | None = None
        self._locks: dict[str, threading.Lock] = {}

    def of(self, path: str) -> str:
        """The file's sha256, or an empty string if it is missing."""
        return self.stamped(path)[1]

    def stamped(self, path: str) -> tuple[str, str]:
        """The file's stamp, and then its sha256."""
        before = stamp(path)
        known = self._known.get(path)
        if known and known[0] == before:
            return before, known[1]
        if not before or not os.path.isfile(path):
            return before, ""
        with self._locks.setdefault(path, threading.Lock()):
            return before, self.cached(path, before) or self._hash(path, before)

    def cached(self, path: str, current: str) -> str:
        """The cached hash of the file, if it was taken when the file had the stamp `current`. Otherwise empty."""
        known, sha256 = self._known.get(path, ("", ""))
        return sha256 if known == current else ""

    @contextlib.contextmanager
    def prefetching(self, paths: Iterable[str]) -> Iterator[None]:
        """Hash these files in a background thread for as long as the block runs."""
        over = threading.Event()

        def work() -> None:
            for path in itertools.takewhile(lambda _: not over.is_set(), paths):
                with contextlib.suppress(OSError, ValueError):  # whoever needs the file reports that
                    self.stamped(path)

        threading.Thread(target=work, daemon=True).start()
        try:
            yield
        finally:
            over.set()

    def note(self, path: str, sha256: str) -> None:
        """Record the hash of a file that this build has just written, without reading the file again."""
        self._remember(path, stamp(path), sha256)

    def forget(self, path: str) -> None:
        self._journal.put(_TABLE, path, None)

    def known_paths(self) -> list[str]:
        return list(self._known)

    def find(self, sha256: str) -> str:
        """The path of any known file that has this hash now, or an empty string."""
        if self._paths_by_hash is None:
            paths_by_hash = defaultdict(list)
            for path, (_, known) in list(self._known.items()):
                paths_by_hash[known].append(path)
            self._paths_by_hash = paths_by_hash
        return next((path for path in self._paths_by_hash.get(sha256, ()) if self.of(path) == sha256), "")

    def _hash(self, path: str, before: str) -> str:
        changed_at = int(before.partition(" ")[0])
        settled = time.time_ns() - changed_at > (_FINE_TICK_NS if changed_at % 10**9 else _COARSE_TICK_NS)
        sha256 = hash_file(path)
        if settled and stamp(path) == before:
            self._remember(path, before, sha256)
        return sha256

    def _remember(self, path: str, current: str, sha256: str) -> None:
        self._journal.put(_TABLE, path, [current, sha256])
        if self._paths_by_hash is not None:
            self._paths_by_hash[sha256].append(path)
