"""What a worker needs in order to build one model with no disk in common, and how it is packed and unpacked."""

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.engine.freshness import Freshness
from pipeline.engine.jobs.base import AnyJob
from pipeline.errors import BuildError
from pipeline.manifest.formats import possible_paths
from pipeline.manifest.model import Manifest
from pipeline.store.cache import SharedCache
from pipeline.store.digest import hash_file


@dataclass(frozen=True, slots=True)
class Bundle:
    manifest: Manifest
    """With the one model."""
    jobs: list[str]
    forced: list[str]
    files: dict[str, str]
    """The user's files, by the paths that the manifest gives, with their hashes. A folder has none."""
    programs: list[str]
    """Those of the files that may be executed."""


def pack(freshness: Freshness, jobs: Sequence[AnyJob]) -> Bundle:
    """`jobs` are those of one model."""
    zoo = freshness.zoo
    read = [*map(zoo.code.of_file, zoo.manifest.plugins), *(job.declared_inputs(zoo) for job in jobs)]
    files = {path: zoo.hashes.of(path) for inputs in read for path in inputs.stamps}
    models = tuple(each for each in zoo.manifest.models if each.name == jobs[0].model.name)
    return Bundle(
        manifest=dataclasses.replace(zoo.manifest, models=models, text=""),
        jobs=[job.name for job in jobs],
        forced=[job.name for job in jobs if freshness.is_forced(job)],
        files=files,
        programs=[path for path, sha256 in files.items() if sha256 and os.access(path, os.X_OK)],
    )


def unpack(bundle: Bundle, home: Path, cache: SharedCache) -> tuple[Path, Manifest]:
    """Lay the files out below `home`. Returns the folder to work in, and the manifest for it."""
    relative = [path for path in bundle.files if not os.path.isabs(path)]
    root = home.joinpath("zoo", *["below"] * max((Path(path).parts.count("..") for path in relative), default=0))
    root.mkdir(parents=True)
    places = {path: root / path for path in relative}
    absolute = {path: sha256 for path, sha256 in bundle.files.items() if os.path.isabs(path)}
    # An interpreter works only where it is installed, so a program that the worker has too is left there.
    moved = {
        path: home.joinpath("absolute", *Path(path).parts[1:])
        for path, sha256 in absolute.items()
        if not (path in bundle.programs and _is_installed_program(path, sha256))
    }
    for path, place in (places | moved).items():
        place.parent.mkdir(parents=True, exist_ok=True)
        if not bundle.files[path]:
            place.mkdir(exist_ok=True)
        elif not cache.get_file(bundle.files[path], place):
            raise BuildError(
                f"the worker did not find {path} in the shared cache",
                fix="let the workers reach the same cache; where it has another path for them, set their ZOOMAKE_CACHE",
            )
        elif path in bundle.programs:
            place.chmod(0o755)

    def relocate(text: str) -> str:
        path = next((path for path in possible_paths(text) if path in moved), None)
        return f"{text.removesuffix(path)}{moved[path]}" if path else text

    return root, _map_texts(bundle.manifest, relocate)


def _is_installed_program(path: str, sha256: str) -> bool:
    return os.path.basename(os.path.dirname(path)) in ("bin", "Scripts") and (
        os.path.isfile(path) and hash_file(path) == sha256
    )


def _map_texts(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, list | tuple):
        return type(value)(_map_texts(item, change) for item in value)
    if isinstance(value, Mapping):
        return {key: _map_texts(item, change) for key, item in value.items()}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: _map_texts(getattr(value, field.name), change) for field in dataclasses.fields(value)}
        return dataclasses.replace(value, **fields)
    return value
