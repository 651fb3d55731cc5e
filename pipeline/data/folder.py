"""Which files of a folder are its images, and which labels they have. No image is opened for that."""

import os
import unicodedata
from dataclasses import dataclass
from pathlib import Path

from pipeline.errors import BuildError
from pipeline.manifest.image_folder import ImageFolder
from pipeline.store.files import files_reachable

# HEIC is here although Pillow cannot read it: a phone's photos must not be passed over as stray files.
_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff"),
    *(".webp", ".avif", ".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".heic", ".heif"),
)
_THUMBNAIL_FOLDERS = ("__MACOSX", "@eaDir")


@dataclass(frozen=True, slots=True)
class ImageFile:
    path: str
    name: str
    """Its path inside the folder, spelt the same on every system."""


def image_files(data: ImageFolder) -> list[ImageFile]:
    """All the images, sorted by name. Hidden files and folders are left out."""
    where = f"models.toml, data.{data.name}.images"
    if not os.path.isdir(data.images):
        raise BuildError(
            f"{data.images} is {'no folder' if os.path.exists(data.images) else 'missing'}",
            where=where,
            fix="name a folder of images, relative to the manifest",
        )
    found, start = [], len(os.path.join(data.images, ""))
    for path, seen_before in files_reachable(data.images):
        parts = unicodedata.normalize("NFC", path[start:]).split(os.sep)
        hidden = any(part.startswith(".") or part in _THUMBNAIL_FOLDERS for part in parts)
        if path.lower().endswith(_SUFFIXES) and not (hidden or seen_before):
            found.append((parts, path))
    if not found:
        raise BuildError(
            f"{Path(data.images).as_posix()} holds no images", where=where, fix="put JPEG, PNG or similar files there"
        )
    return [ImageFile(path, "/".join(parts)) for parts, path in sorted(found)]


def labels_of(files: list[ImageFile]) -> list[int] | None:
    """Each image's class, by the topmost sub-folder that it lies in. None unless every image lies in one."""
    if not all("/" in file.name for file in files):
        return None
    folders = [file.name.partition("/")[0] for file in files]
    classes = sorted(set(folders))
    numbered = all(name.isdecimal() and len(name) < 19 for name in classes)  # a label is an int64
    label = {name: int(name) if numbered else position for position, name in enumerate(classes)}
    return [label[folder] for folder in folders]


def evenly_spread(count: int, limit: int | None) -> list[int]:
    """At most `limit` of the positions below `count`."""
    chosen = min(limit or count, count)
    return [index * count // chosen for index in range(chosen)]
