"""Trimming a shared cache to an age or a size."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from pipeline.errors import BuildError
from pipeline.store.cache import MAX_RECORD_BYTES, ROOT, Record, file_entry, record_entry
from pipeline.store.digest import SHA256
from pipeline.store.storage import TEMPORARY_NAME, Storage, local_folder, open_storage
from pipeline.util.units import DAY

_REQUESTS_AT_ONCE = 8


@dataclass(frozen=True, slots=True)
class Trimmed:
    removed: dict[str, int]
    """The size of each removed entry, by its name."""
    bytes_left: int


def trim(location: str, max_age: float | None, max_size: float | None, *, dry_run: bool) -> Trimmed:
    """Trim a shared cache, least recently used first, and a record before its files. Foreign files are ignored.

    This is safe while builds run: one that misses an entry makes it again.
    """
    if (folder := local_folder(location)) and not folder.is_dir():
        raise BuildError(f"there is no cache at {folder}", fix="check the path")
    storage, now = open_storage(location), time.time()
    stored = storage.listing(ROOT)
    hashes = {name: found.group() for name in stored if (found := SHA256.search(name))}
    records = {name: key for name, key in hashes.items() if name == record_entry(key)}
    used = {name: stored[name].modified for name, key in hashes.items() if name in (file_entry(key), record_entry(key))}
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        for name, files in zip(records, pool.map(lambda key: _files_of(storage, key), records.values()), strict=True):
            for file in filter(used.__contains__, files):
                used[file] = max(used[file], used[name])
    removed = {
        name: entry.size
        for name, entry in stored.items()
        if TEMPORARY_NAME.fullmatch(name.rpartition("/")[2]) and now - entry.modified > DAY  # its writer is long dead
    }
    left = sum(stored[name].size for name in used)
    for name in sorted(used, key=lambda name: (used[name], name not in records, name)):
        if (max_age is not None and now - used[name] > max_age) or (max_size is not None and left > max_size):
            removed[name] = stored[name].size
            left -= stored[name].size
    for name in () if dry_run else removed:
        storage.delete(name)
    return Trimmed(removed, left)


def _files_of(storage: Storage, key: str) -> list[str]:
    record = Record.decode(key, storage.read(record_entry(key), MAX_RECORD_BYTES) or b"")
    return list(map(file_entry, record.files)) if record else []
