"""Which files of a folder are its samples. None is opened for that, so the main process can ask."""

import os
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from pipeline.errors import BuildError
from pipeline.manifest.data_kinds import DataSet
from pipeline.store.files import files_reachable

T = TypeVar("T")

# HEIC and M4A are here although they cannot be read: a phone's files must not be passed over as stray ones.
SUFFIXES = {
    "images": (
        *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff"),
        *(".webp", ".avif", ".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".heic", ".heif"),
    ),
    "audio": (".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".aif", ".aiff", ".m4a", ".aac", ".wma"),
}
TRANSCRIPT_SUFFIXES = (".txt", ".csv", ".tsv", ".jsonl")
_USUAL = {"images": "JPEG, PNG or similar files", "audio": "WAV, FLAC, MP3 or Ogg files"}
_THUMBNAIL_FOLDERS = ("__MACOSX", "@eaDir")


@dataclass(frozen=True, slots=True)
class SampleFile:
    path: str
    name: str
    """Its path inside the folder, spelt the same on every system."""

    @property
    def stem(self) -> str:
        return self.name.rpartition(".")[0]


def files_in(folder: str, suffixes: tuple[str, ...]) -> list[SampleFile]:
    """At any depth, sorted by name. Hidden files and folders are left out."""
    found, start = [], len(os.path.join(folder, ""))
    for path, seen_before in files_reachable(folder):
        parts = unicodedata.normalize("NFC", path[start:]).split(os.sep)
        if path.lower().endswith(suffixes) and not (any(map(_is_hidden, parts)) or seen_before):
            found.append((parts, path))
    return [SampleFile(path, "/".join(parts)) for parts, path in sorted(found)]


def sample_files(data: DataSet) -> list[SampleFile]:
    """All the images or clips."""
    where = f"{data.where}.{data.kind}"
    if not os.path.isdir(data.path):
        raise BuildError(
            f"{data.path} is {'no folder' if os.path.exists(data.path) else 'missing'}",
            where=where,
            fix=f"name a folder of {data.kind}, relative to the manifest",
        )
    if found := files_in(data.path, SUFFIXES[data.kind]):
        return found
    raise BuildError(
        f"{Path(data.path).as_posix()} holds no {data.kind}", where=where, fix=f"put {_USUAL[data.kind]} there"
    )


def files_read(data: DataSet) -> list[SampleFile]:
    """The samples, and whatever may hold their transcripts."""
    return sample_files(data) + (files_in(data.path, TRANSCRIPT_SUFFIXES) if data.kind == "audio" else [])


def class_folders(data: DataSet) -> list[str]:
    """The names of the topmost sub-folders, empty ones too."""
    with os.scandir(data.path) as entries:
        return sorted(unicodedata.normalize("NFC", e.name) for e in entries if e.is_dir() and not _is_hidden(e.name))


def evenly_spread(count: int, limit: int | None) -> list[int]:
    """At most `limit` of the positions below `count`."""
    chosen = min(limit or count, count)
    return [index * count // chosen for index in range(chosen)]


def limited(items: Sequence[T], limit: int | None) -> list[T]:
    return [items[index] for index in evenly_spread(len(items), limit)]


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in _THUMBNAIL_FOLDERS
