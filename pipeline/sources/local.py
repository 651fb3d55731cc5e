"""The `path` source: a model file on this machine."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.sources.base import Destination, KeyBuilder, Obtained, Source
from pipeline.store.digest import blob_name, copy_hashing, keep_as_blob
from pipeline.store.files import copy_file, temp_path_for
from pipeline.store.hashes import stamp
from pipeline.util.paths import portable


@dataclass(frozen=True, slots=True)
class PathSource(Source):
    path: str

    def add_to_key(self, key: KeyBuilder) -> None:
        key.add_model(self.path)

    def obtain(self, destination: Destination) -> Obtained:
        from pipeline.onnx_io.external import data_file  # it imports onnx, which only a worker may

        path = Path(self.path)
        return Obtained(
            _store(path, destination), self.path, lambda name: _store(data_file(path, name, self.path), destination)
        )

    def provenance(self, model_sha256: str) -> dict[str, Any]:
        return {"path": portable(self.path), "sha256": model_sha256}

    def local_model(self) -> str:
        return self.path

    def named_files(self) -> list[str]:
        return [self.path]


def copy_as_blob(file: Path, folder: Path) -> Path:
    incoming = temp_path_for(folder / "incoming")
    return keep_as_blob(incoming, copy_hashing(file, incoming))


def _store(file: Path, destination: Destination) -> Path:
    """The file as a blob. A hash that is known already is not worked out again."""
    name, incoming = os.path.normpath(file), temp_path_for(destination.folder / "incoming")
    if name in destination.present:
        return destination.folder / blob_name(destination.present[name])
    if name in destination.hashed:
        before, sha256 = destination.hashed[name]
        try:
            copy_file(file, incoming)
            if stamp(name) == before:
                return keep_as_blob(incoming, sha256)
        finally:
            incoming.unlink(missing_ok=True)
    return copy_as_blob(file, destination.folder)
