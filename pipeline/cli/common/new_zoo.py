"""The files that make a folder a zoo."""

import os
from collections.abc import Mapping
from pathlib import Path

from pipeline.util.paths import MANIFEST_FILE

DODO, IMPORT = "dodo.py", "from pipeline.tasks import *"
_IGNORED = b"/build/\n/dist/\n.doit.db*\n__pycache__/\n"


def zoo_files(manifest: bytes) -> dict[str, bytes]:
    return {MANIFEST_FILE: manifest, DODO: f"{IMPORT}\n".encode(), ".gitignore": _IGNORED}


def create_missing(files: Mapping[str, bytes]) -> list[str]:
    """Returns the names of those that were not there."""
    created = [name for name in files if not os.path.lexists(name)]
    for name in created:
        _create(Path(name), files[name])
    return created


def _create(path: Path, content: bytes) -> None:
    path.parent.mkdir(exist_ok=True)
    with open(path, "xb") as file:
        try:
            file.write(content)
            file.flush()
        except OSError:
            path.unlink()  # the next run would keep the stump
            raise
