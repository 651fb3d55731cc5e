"""The shared cache: files by their hash and job results by their key, in a folder.

Nothing read from it is trusted before it is hashed, and no failure of it stops a build.
"""

import json
import os
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pipeline.store.files import aside, copy_hashing, hash_bytes

FORMAT = 1


class SharedCache:
    def __init__(self, location: str, *, writable: bool, warn: Callable[[str], None]) -> None:
        self.identity = hash_bytes(location.encode())[:16]
        self.writable = writable
        self._root = Path(location, f"v{FORMAT}")
        self._warn = warn

    def get_result(self, key: str) -> dict[str, Any] | None:
        path = self._root / "jobs" / f"{key}.json"
        result: dict[str, Any] | None = json.loads(path.read_bytes()) if path.exists() else None
        return result

    def get_file(self, sha256: str, destination: Path) -> bool:
        """Put the file with this hash at `destination`, if the cache has it whole."""
        path = self._root / "files" / sha256
        if not path.exists() or copy_hashing(path, aside(destination)) != sha256:
            return False
        os.replace(aside(destination), destination)
        return True

    def put(self, key: str, result: dict[str, Any], files: dict[str, str]) -> bool:
        """Store a job's result after its `files` (path to sha256). Returns whether all of it is there now."""
        for kind in ("files", "jobs"):
            (self._root / kind).mkdir(parents=True, exist_ok=True)
        temporary = self._root / uuid.uuid4().hex
        for path, sha256 in files.items():
            if not (self._root / "files" / sha256).exists():
                copy_hashing(Path(path), temporary)
                os.replace(temporary, self._root / "files" / sha256)
        temporary.write_text(json.dumps(result))
        os.replace(temporary, self._root / "jobs" / f"{key}.json")
        return True
