"""Moving a finished artifact into its folder in one step, around whatever the user keeps there.

The new folder first gets a hard link to each of the user's files, so that those are never missing. Then the two folders
are swapped. Last, what other programs did to the old folder in the meantime is brought over, entry by entry.
"""

import contextlib
import errno
import filecmp
import os
import shutil
import stat
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from pipeline.artifact.description import ARTIFACT_FILE, written_files
from pipeline.store.digest import hash_bytes, hash_if_file
from pipeline.store.files import backup_path, copy_owner, install_files, swap_folders, sync_file

_LONGEST_NAME = 50
_REPLACED = "replaced"
"""The file, beside a stage, that holds the inode number of the folder that the stage is swapped with."""


def install_artifact(
    stage: Path, destination: Path, written: Mapping[str, bool], *, whole: bool, aside: Path | None = None
) -> list[str]:
    """Put the files of `stage` in the folder `destination`, and return warnings about those that were in the way.

    `written` is as `written_files` gives it. Unless `whole`, the stage has only documents, and the rest stays.
    The work is done beside the folder, or in the folder `aside` if a rename gets there. It must outlast a killed run.
    """
    folder = Path(os.path.realpath(destination))  # the user's link to another disk stays a link
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(errno.ENOTDIR, "a file is in the place of the artifact's folder", str(destination))
    folder.parent.mkdir(parents=True, exist_ok=True)
    near = aside / hash_bytes(os.fsencode(destination)) if aside and _same_mount(aside, folder.parent) else folder
    if whole and near != folder and not folder.exists() and not _stages_beside(near):  # there is nothing to keep
        _sync(stage)
        if _take_free_place(stage, folder):
            return []
    with stage_beside(folder, near) as nearby:
        shutil.move(stage, nearby)
        if not whole:
            install_files({file: folder / file.name for file in nearby.iterdir()})
            return []
        _sync(nearby)
        return [f"{destination.as_posix()}/{line}" for line in _swap_in(nearby, folder, written)]


@contextlib.contextmanager
def stage_beside(folder: Path, near: Path) -> Iterator[Path]:
    """A free path beside `near`, to swap with `folder`. What killed runs left is cleared; a live run holds its lock."""
    near.parent.mkdir(parents=True, exist_ok=True)
    for left in _stages_beside(near):
        with contextlib.suppress(OSError):  # a lock's Timeout is one too
            with FileLock(left / "lock", blocking=False):
                _rescue(left, folder)
            shutil.rmtree(left)
    home = near.with_name(f"{_prefix(near)}{os.urandom(16).hex()}.part")
    home.mkdir()
    try:
        with FileLock(home / "lock"):
            yield home / "new"
    finally:
        _rescue(home, folder)
        shutil.rmtree(home, ignore_errors=True)


def _prefix(near: Path) -> str:
    short = near.name if len(near.name) <= _LONGEST_NAME else hash_bytes(os.fsencode(near.name))
    return f".{short}.pull."


def _stages_beside(near: Path) -> list[Path]:
    prefix = _prefix(near)
    return [each for each in near.parent.iterdir() if each.name.startswith(prefix) and each.suffix == ".part"]


def _sync(folder: Path) -> None:
    for file in folder.rglob("*"):
        sync_file(file)


def _take_free_place(new: Path, folder: Path) -> bool:
    """Rename `new` to `folder` unless that exists. Returns whether it did."""
    if folder.exists():
        return False
    try:
        new.rename(folder)
    except OSError:  # another program may make the folder just now
        return False
    return True


def _swap_in(new: Path, folder: Path, written: Mapping[str, bool]) -> list[str]:
    if _take_free_place(new, folder):
        return []
    _inherit_owners(folder, new, folder)
    carrier = _Carrier(folder, new, written)
    warnings = list(carrier.carry(""))
    new.with_name(_REPLACED).write_text(str(folder.stat().st_ino))
    old = swap_folders(new, folder)
    for parent, _, _ in os.walk(old):  # the user's read-only folders must be emptied too
        with contextlib.suppress(OSError):
            os.chmod(parent, os.stat(parent).st_mode | stat.S_IRWXU)
    # artifact.json goes last: after a kill it tells which of the remaining files are zoomake's.
    for seen in sorted(carrier.seen, key=lambda seen: seen.name == ARTIFACT_FILE):
        seen.settle(old, folder)
    return [*warnings, *_move_in(old, folder)]


_Stamp = tuple[int, int, int]


def _stamp(path: Path) -> _Stamp | None:
    """Changes when a file is written or replaced, and not when it gets another hard link."""
    try:
        status = path.lstat()
    except (FileNotFoundError, NotADirectoryError):
        return None
    return status.st_ino, status.st_mtime_ns, status.st_size


@dataclass(frozen=True, slots=True)
class _Seen:
    """An entry of the old folder as it was before the swap, and its link or copy in the new folder, if it has one."""

    name: str
    stamp: _Stamp | None
    kept_as: str = ""
    kept_stamp: _Stamp | None = None

    def settle(self, old: Path, new: Path) -> None:
        """Take the entry out of the old folder, unless it holds something that the new one lacks."""
        entry, kept = old / self.name, new / self.kept_as
        if _is_folder(entry):
            with contextlib.suppress(OSError):
                entry.rmdir()
        elif self.kept_as and _same_file(entry, kept):
            entry.unlink()
        elif self.kept_stamp and _stamp(kept) == self.kept_stamp:
            if os.path.lexists(entry):  # the original of a copy, or a later version
                entry.replace(kept)
            else:  # it was deleted or renamed meanwhile
                kept.unlink()
        elif _stamp(entry) == self.stamp:
            entry.unlink(missing_ok=True)


class _Carrier:
    """Gives the folder `new` all in `old` that zoomake did not write. `old` stays as it is, so a kill loses nothing."""

    def __init__(self, old: Path, new: Path, written: Mapping[str, bool]) -> None:
        self._old, self._new, self._written = old, new, written
        self.seen: list[_Seen] = []

    def carry(self, name: str, kept_as: str = "") -> Iterator[str]:
        """Fill the new folder `kept_as` from the old folder `name`. Yields a line for each clash of names."""
        folder, place = self._old / name, self._new / kept_as
        if name and os.path.ismount(folder):
            raise OSError(errno.EBUSY, "a mount point lies in the artifact's folder", str(folder))
        for entry in sorted(folder.iterdir()):
            with contextlib.suppress(FileNotFoundError):  # another program has just removed it
                yield from self._carry_entry(entry, place / entry.name)
        copy_owner(folder, place)
        shutil.copystat(folder, place)
        os.utime(place)

    def _carry_entry(self, entry: Path, place: Path) -> Iterator[str]:
        name, stamp = entry.relative_to(self._old).as_posix(), _stamp(entry)
        if self._written.get(name) and not _is_folder(entry):
            self.seen.append(_Seen(name, stamp))
        elif _is_folder(entry) and place.is_dir():
            yield from self.carry(name, place.relative_to(self._new).as_posix())
        elif not os.path.lexists(place):
            self._keep(entry, place)
        elif _same_content(entry, place):
            self.seen.append(_Seen(name, stamp))
        elif name in self._written and entry.is_file():
            self.seen.append(_Seen(name, stamp))
            yield f"{name} was changed after the last build, and is written anew"
        else:
            backup = backup_path(place, entry.parent)
            self._keep(entry, backup)
            if os.path.lexists(backup):
                yield _kept_warning(name, backup)

    def _keep(self, entry: Path, place: Path) -> None:
        name, kept_as = entry.relative_to(self._old).as_posix(), place.relative_to(self._new).as_posix()
        stamp = _stamp(entry)
        if _is_folder(entry):
            place.mkdir()
            list(self.carry(name, kept_as))  # nothing clashes in an empty folder
            if not any(place.iterdir()) and any(each.startswith(f"{name}/") for each in self._written):
                place.rmdir()
            self.seen.append(_Seen(name, stamp))
            return
        try:
            os.link(entry, place, follow_symlinks=False)
        except (OSError, NotImplementedError):
            with contextlib.suppress(OSError):  # what cannot be copied either is moved after the swap
                shutil.copy2(entry, place, follow_symlinks=False)
        if kept_stamp := _stamp(place):
            self.seen.append(_Seen(name, stamp, kept_as, kept_stamp))


def _inherit_owners(old: Path, new: Path, parent: Path) -> None:
    """Each new entry gets the owner of the one that it replaces, or else of the nearest old folder above it."""
    former = old if os.path.lexists(old) else parent
    copy_owner(former, new)
    for entry in new.iterdir() if _is_folder(new) else ():
        _inherit_owners(old / entry.name, entry, former)


def _move_in(old: Path, new: Path, prefix: str = "") -> Iterator[str]:
    """Empty `old` into `new`, replacing nothing there. It ends with `rmdir`, which fails rather than lose a file."""
    while True:
        for entry in sorted(old.iterdir()):
            name, place = prefix + entry.name, new / entry.name
            with contextlib.suppress(FileNotFoundError):
                if _is_folder(entry) and _is_folder(place):
                    yield from _move_in(entry, place, f"{name}/")
                elif _same_file(entry, place) or _same_content(entry, place):
                    entry.unlink()
                elif os.path.lexists(place):
                    backup = entry.rename(backup_path(place))
                    yield _kept_warning(name, backup)
                else:
                    new.mkdir(parents=True, exist_ok=True)
                    entry.rename(place)
        try:
            return old.rmdir()
        except OSError as error:
            if error.errno != errno.ENOTEMPTY:
                raise


def _rescue(home: Path, folder: Path) -> None:
    """If a run stopped in mid-swap, its `home` holds the old folder, with what was written there at the last moment."""
    old, replaced = home / "new.old", home / _REPLACED
    if (home / "new").exists() and replaced.exists() and replaced.read_text() == str((home / "new").stat().st_ino):
        old = home / "new"
    if not old.exists():
        return
    if not folder.exists():
        old.rename(folder)
        return
    ours = written_files(str(old), {}, hash_if_file) if (folder / ARTIFACT_FILE).exists() else {}
    for name in reversed(ours):
        if ours[name]:
            (old / name).unlink(missing_ok=True)
    list(_move_in(old, folder))


def _kept_warning(name: str, backup: Path) -> str:
    return f"{name} was not written by zoomake, and is kept as {backup.name}"


def _same_mount(first: Path, second: Path) -> bool:
    """Two bind mounts have one device number. Linux refuses a rename between them before it looks for the file."""
    absent = os.urandom(16).hex()
    try:
        os.rename(first / absent, second / absent)
    except OSError as error:
        return error.errno == errno.ENOENT and first.stat().st_dev == second.stat().st_dev
    return True


def _same_file(first: Path, second: Path) -> bool:
    return os.path.lexists(first) and os.path.lexists(second) and os.path.samestat(first.lstat(), second.lstat())


def _same_content(first: Path, second: Path) -> bool:
    return first.is_file() and second.is_file() and filecmp.cmp(first, second, shallow=False)


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()
