"""A few tables in one append-only file, so that a run that is killed loses nothing that it had finished.

Each line is a checksum and a JSON list of `[table, key, value]`; a null value deletes. A torn or altered line is
skipped, which only makes some work be done again.
"""

import json
import threading
import zlib
from collections import defaultdict
from pathlib import Path
from typing import Any

from pipeline.errors import BuildError
from pipeline.store.digest import write_atomically

FORMAT = 1
_ENCODE = json.JSONEncoder(separators=(",", ":")).encode
_ENTRIES_A_LINE = 500


class Journal:
    def __init__(self, path: Path, *, writable: bool) -> None:
        """A journal that is not `writable` keeps its changes in memory."""
        self.tables: dict[str, dict[str, Any]] = defaultdict(dict)
        self._path = path
        self._writable = writable
        self._unwritten: list[list[Any]] = []
        self._entries_on_disk = 0
        self._lock = threading.Lock()
        self._load()

    def put(self, table: str, key: str, value: object) -> None:
        with self._lock:
            if self.tables[table].get(key) != value:
                self._apply([[table, key, value]])
                self._unwritten.append([table, key, value])

    def flush(self) -> None:
        with self._lock:
            if not self._unwritten or not self._writable:
                return
            with open(self._path, "ab") as file:
                file.write(_line(self._unwritten))
            self._entries_on_disk += len(self._unwritten)
            self._unwritten = []

    def close(self) -> None:
        """Write what is left, and drop the overwritten entries once they are many."""
        self.flush()
        with self._lock:
            if self._writable and self._entries_on_disk > 1.5 * sum(map(len, self.tables.values())) + 100:
                entries = [[table, *row] for table, rows in self.tables.items() for row in rows.items()]
                starts = range(0, len(entries), _ENTRIES_A_LINE)
                write_atomically(self._path, b"".join(_line(entries[at : at + _ENTRIES_A_LINE]) for at in starts))
            self._writable = False

    def _load(self) -> None:
        try:
            lines = self._path.read_bytes().split(b"\n")
        except FileNotFoundError:
            lines = []
        views = (memoryview(line) for line in lines if len(line) > 11)
        intact = [view[10:-1] for view in views if view[:9] == b"%08x " % zlib.crc32(view[9:])]  # without the brackets
        entries = json.loads(b"[%s]" % b",".join(intact))
        self._entries_on_disk = len(entries)
        self._apply(entries)
        found = self.tables["journal"].get("format", FORMAT)
        if found != FORMAT:
            raise BuildError(
                f"{self._path} has format {found}, which a later zoomake wrote",
                fix="upgrade zoomake, or delete the folder build",
            )
        self.put("journal", "format", FORMAT)

    def _apply(self, entries: list[list[Any]]) -> None:
        for table, key, value in entries:
            if value is None:
                self.tables[table].pop(key, None)
            else:
                self.tables[table][key] = value


def _line(entries: list[list[Any]]) -> bytes:
    """One line of the file. It begins with its line break, so that it never continues a half-written line."""
    data = _ENCODE(entries).encode()
    return b"\n%08x %s" % (zlib.crc32(data), data)
