"""The `path` source: a model file, a folder or an archive on this machine."""

import os
import posixpath
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.onnx_io.limits import refuse_oversized
from pipeline.sources.base import MODEL_SUFFIXES, Destination, KeyBuilder, Obtained, Source
from pipeline.store.digest import blob_name, copy_hashing, keep_as_blob
from pipeline.store.files import copy_file, temp_path_for
from pipeline.store.hashes import stamp
from pipeline.util.paths import portable

_ARCHIVE_SUFFIXES = (".zip", ".tar", ".tgz", ".gz", ".bz2", ".xz")


@dataclass(frozen=True, slots=True)
class PathSource(Source):
    path: str

    def add_to_key(self, key: KeyBuilder) -> None:
        key.add_model(self.path)

    def obtain(self, destination: Destination) -> Obtained:
        from pipeline.onnx_io.external import data_file  # it imports onnx, which only a worker may

        path = Path(self.path)
        refuse_oversized(self.path)
        return Obtained(
            _store(path, destination), self.path, lambda name: _store(data_file(path, name, self.path), destination)
        )

    def obtain_file(self, destination: Destination) -> Path:
        return copy_as_blob(Path(self.path), destination.folder)

    def obtain_members(self, destination: Destination) -> dict[str, Path]:
        from pipeline.sources.archive import Archive  # zipfile and tarfile are slow to import

        return Archive(Path(self.path), self.path, destination.folder).extract_all(destination.executable)

    def add_files_to_key(self, key: KeyBuilder) -> None:
        key.add_file(self.path)

    def shown(self) -> str:
        return self.path

    def local_member(self, member: str) -> str:
        """The members of a model's file are the files beside it."""
        if self.path.lower().endswith(MODEL_SUFFIXES):
            return posixpath.join(posixpath.dirname(self.path), member)
        # The name counts too, since a task may yet make the archive.
        is_archive = os.path.isfile(self.path) or self.path.lower().endswith(_ARCHIVE_SUFFIXES)
        return "" if is_archive else posixpath.join(self.path, member)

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
