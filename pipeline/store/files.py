"""Reading, copying, replacing and removing files, so that nobody ever sees half of one."""

import contextlib
import itertools
import json
import os
import shutil
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from pipeline.util import progress

CHUNK_BYTES = 4 << 20
_SKIPPED_FOLDERS = {"__pycache__", ".git"}


def read_chunks(
    path: Path, offset: int = 0, length: int | None = None, chunk_bytes: int = CHUNK_BYTES
) -> Iterator[bytes]:
    """The bytes of a file, or of a range in it, a few megabytes at a time."""
    with open(path, "rb") as file:
        left = os.fstat(file.fileno()).st_size - offset if length is None else length
        file.seek(offset)
        while left > 0:
            chunk = file.read(min(left, chunk_bytes))
            if not chunk:
                raise truncated_error(path)
            left -= len(chunk)
            yield chunk


def first_bytes(path: Path, count: int) -> bytes:
    with open(path, "rb") as file:
        return file.read(count)


def subfolders(parent: str) -> list[str]:
    """The sorted paths of a folder's subfolders. A missing folder has none."""
    try:
        with os.scandir(parent) as entries:
            return sorted(f"{parent}/{entry.name}" for entry in entries if entry.is_dir())
    except (FileNotFoundError, NotADirectoryError):
        return []


def temp_path_for(path: Path) -> Path:
    """Where `path` is written before it is renamed. The name is fixed, so a killed run's leftover is reused."""
    return path.with_name(f".{path.name}.part")


def backup_path(path: Path, *also_free_in: Path) -> Path:
    """The first of NAME.bak, NAME.bak2 and so on that is not taken."""
    names = (f"{path.name}.bak{number if number > 1 else ''}" for number in itertools.count(1))
    folders = (path.parent, *also_free_in)
    return path.with_name(next(name for name in names if not any(os.path.lexists(each / name) for each in folders)))


def truncated_error(path: object) -> OSError:
    return OSError(0, "the file ends too early", str(path))


def copy_file(source: Path, destination: Path) -> None:
    size = source.stat().st_size
    if not progress.is_shown(size):
        shutil.copyfile(source, destination)  # it copies inside the kernel, and tells of no progress
        return
    with open(destination, "wb") as file, progress.bar(source.name[:40], size) as advance:
        for chunk in read_chunks(source):
            advance(file.write(chunk))


def break_hard_link(path: Path, temporary: Path) -> None:
    """Give a file bytes of its own, if it shares them with another name, as after `cp -al`."""
    if path.is_file() and path.stat().st_nlink > 1:
        try:
            copy_file(path, temporary)
            os.replace(temporary, path)
        finally:
            temporary.unlink(missing_ok=True)


def sync_file(path: Path) -> None:
    """Wait until a regular file's bytes are on the disk."""
    if path.is_file() and not path.is_symlink():
        descriptor = os.open(path, os.O_RDWR if sys.platform == "win32" else os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def copy_owner(source: Path, destination: Path) -> None:
    """Give a file or folder the user and the group of another, as far as this process may."""
    if sys.platform != "win32":
        wanted = source.lstat()
        for user, group in ((-1, wanted.st_gid), (wanted.st_uid, -1)):  # only root may change the user
            with contextlib.suppress(OSError):
                os.chown(destination, user, group, follow_symlinks=False)


def install_files(moves: Mapping[Path, Path]) -> None:
    """Sync files to disk, then rename them in order. Each takes the owner and mode of the file that it replaces."""
    for new, destination in moves.items():
        sync_file(new)
        if destination.is_file():
            copy_owner(destination, new)
            shutil.copymode(destination, new)
    for new, destination in moves.items():
        os.replace(new, destination)


def json_bytes(document: object) -> bytes:
    """A JSON file's content, the same on every system."""
    return (json.dumps(document, indent=2, ensure_ascii=False, allow_nan=False) + "\n").encode("utf-8", "replace")


def read_json(path: Path) -> dict[str, Any]:
    """The table in a JSON file, or an empty one if the file is missing or damaged."""
    try:
        document = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return document if isinstance(document, dict) else {}


def remove(path: Path) -> None:
    """Delete a file or a whole folder, if it is there."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def swap_folders(new: Path, destination: Path) -> Path:
    """Put the folder `new` in the place of `destination`, and return where the old one is now.

    No reader ever finds a mixture of the two.
    """
    if _exchange(new, destination):
        return new
    old = destination.rename(new.with_name(new.name + ".old"))
    new.rename(destination)
    return old


def _exchange(first: Path, second: Path) -> bool:
    """Swap two paths in one step, on the systems that can."""
    if sys.platform != "linux":
        return False
    import ctypes

    current_folder, exchange = -100, 2  # AT_FDCWD, RENAME_EXCHANGE
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    return bool(rename and rename(current_folder, bytes(first), current_folder, bytes(second), exchange) == 0)


def files_below(path: str) -> Iterator[str]:
    """The file, or every file in the folder, in a fixed order. Links to folders are passed over."""
    if not os.path.isdir(path):
        yield path
    for folder, subfolders, names in os.walk(path):
        subfolders[:] = sorted(set(subfolders) - _SKIPPED_FOLDERS)
        yield from (os.path.join(folder, name) for name in sorted(names))


def files_reachable(top: str) -> Iterator[tuple[str, str]]:
    """Every file in the folder, behind links too, in a fixed order, each paired with an empty string.

    No folder is entered twice. Met again, it is paired with its first place, relative to `top`. A link to the current
    folder or above it, where a build writes, counts as a loop back to `top`.
    """
    current, seen = Path.cwd(), {os.path.realpath(top): "."}
    for folder, subfolders, names in os.walk(top, followlinks=True):
        yield from ((os.path.join(folder, name), "") for name in sorted(names))
        found, subfolders[:] = sorted(set(subfolders) - _SKIPPED_FOLDERS), []
        for name in found:
            path = os.path.join(folder, name)
            real = os.path.realpath(path)
            if real in seen or (os.path.islink(path) and current.is_relative_to(real)):
                yield path, seen.get(real, ".")
            else:
                seen[real] = Path(path).relative_to(top).as_posix()
                subfolders.append(name)


def plain_name(name: str) -> str:
    """An archive member's or a data file's name, from any system, with forward slashes and no "." parts."""
    return str(PurePosixPath(name.replace("\\", "/")))


def leaves_folder(name: str) -> bool:
    """Whether such a name fails to stay inside its folder: it is empty, absolute, or climbs with ".." parts."""
    path = PureWindowsPath(name)
    return not path.parts or bool(path.anchor) or ".." in path.parts or "\0" in name
