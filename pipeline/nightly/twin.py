"""A second zoo in an empty folder: the same sources, the same downloads, and nothing that was built."""

import contextlib
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Collection, Iterable
from pathlib import Path

from pipeline.engine.plan import downloads
from pipeline.manifest.model import Manifest, Model, PathSource
from pipeline.nightly.mentions import mentioned_paths
from pipeline.store.cache import NO_CACHE, SharedCache, cache_location
from pipeline.store.digest import copy_hashing
from pipeline.util.paths import BUILD, DIST, LAST_RUN, STATE

_DODO = "zoomake_reproduce.py"
_LARGEST_COPY = 1 << 20


def make_twin(manifest: Manifest, home: Path) -> Path:
    """Mirror the zoo in `home`, with as many folders above it as its paths climb. Returns the new zoo's folder."""
    root = Path.cwd()
    height = min(max((path.split("/").count("..") for path in mentioned_paths()), default=0), len(root.parents))
    # Weights may lie behind a link only if their model does.
    linked = {os.path.abspath(model.source.path) for model in manifest.models if isinstance(model.source, PathSource)}
    twin = home
    for level in range(height, 0, -1):
        below = root.parts[-level]
        _mirror(root.parents[level - 1], twin, {below}, linked)
        twin /= below
    records = [name for name in os.listdir() if name.startswith(".doit.db")]
    _mirror(root, twin, {BUILD, DIST, "__pycache__", _DODO, *records}, linked)
    # The user's own tasks may have left sources in build/.
    ours = {Path(STATE).name, Path(LAST_RUN).name, *(model.name for model in manifest.models)}
    _mirror(root / BUILD, twin / BUILD, ours, linked)
    return twin


def lend_downloads(manifest: Manifest, models: Iterable[Model], twin: Path, warn: Callable[[str], None]) -> None:
    """From `build/`, or else from the shared cache. The build downloads the rest."""
    location = cache_location(manifest.cache)
    cache = SharedCache(location, writable=False, warn=warn) if location else None
    for path, sha256 in {path: pin for model in models for path, pin in downloads(model).items()}.items():
        (twin / path).parent.mkdir(parents=True, exist_ok=True)
        # A copy, since onnx refuses weights behind a link.
        if not (os.path.isfile(path) and copy_hashing(Path(path), twin / path) == sha256) and cache:
            cache.get_file(sha256, twin / path)


def build_twin(twin: Path, tasks: list[str]) -> None:
    """Run doit there, with its progress on stderr. The zoo's dodo.py is imported for its settings, not its tasks."""
    lines = ["import dodo"] if (twin / "dodo.py").is_file() else []
    lines += ["from pipeline.tasks import *", f"DOIT_CONFIG['default_tasks'] = {tasks!a}"]
    # Set last, since dodo.py may set them too.
    lines += ["import os", f"os.environ['ZOOMAKE_CACHE'] = {NO_CACHE!a}", "os.environ.pop('ZOOMAKE_CLUSTER', None)"]
    (twin / _DODO).write_text("\n".join(lines) + "\n", encoding="ascii")
    command = [sys.executable, "-m", "doit", "--file", _DODO, "--dir", ".", "--continue"]
    subprocess.run(command, cwd=twin, stdout=sys.stderr, check=False)


def _mirror(folder: Path, twin: Path, without: Collection[str], linked: Collection[str]) -> None:
    """Small files are copied. Folders, large files and those in `linked` are linked, where the system allows."""
    twin.mkdir(parents=True, exist_ok=True)
    for name in set(os.listdir(folder) if folder.is_dir() else ()).difference(without):
        source = folder / name
        with contextlib.suppress(PermissionError):  # the first build cannot have read it either
            if source.is_file() and source.stat().st_size <= _LARGEST_COPY and str(source) not in linked:
                shutil.copy(source, twin / name)
            elif source.exists():
                _link(source, twin / name)


def _link(source: Path, link: Path) -> None:
    try:
        link.symlink_to(source, source.is_dir())
    except OSError:  # Windows asks for a privilege
        (shutil.copytree if source.is_dir() else shutil.copy)(source, link)
