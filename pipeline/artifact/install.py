"""Moving a finished artifact into `dist/` in one step, around whatever the user keeps in its folder."""

import errno
import filecmp
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

from pipeline.store.files import backup_path, install_files, remove, replace_folder, sync_file, temp_path_for


def install_artifact(stage: Path, destination: Path, written: Mapping[str, bool], *, whole: bool) -> list[str]:
    """Put the files of `stage` in the folder `destination`, and return warnings about those that were in the way.

    `written` is as `written_files` gives it. Unless `whole`, the stage has only documents, and the rest stays.
    """
    folder = Path(os.path.realpath(destination))  # the user's link to another disk stays a link
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(errno.ENOTDIR, "a file is in the place of the artifact's folder", str(destination))
    warnings = []
    if whole and folder.exists():
        warnings = [f"{destination.as_posix()}/{line}" for line in _carry_over(folder, stage, written)]
    try:
        _move(stage, folder, whole)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        nearby = temp_path_for(folder)  # dist/ is on another file system
        remove(nearby)
        try:
            _move(Path(shutil.copytree(stage, nearby, symlinks=True)), folder, whole)
        finally:
            remove(nearby)
    return warnings


def _move(stage: Path, destination: Path, whole: bool) -> None:
    if not whole:
        install_files({file: destination / file.name for file in stage.iterdir()})
        return
    for file in stage.rglob("*"):
        sync_file(file)
    replace_folder(stage, destination)


def _carry_over(old: Path, new: Path, written: Mapping[str, bool], prefix: str = "") -> Iterator[str]:
    """Give the folder `new` all in `old` that zoomake did not write. Yields a line for each clash of names."""
    for entry in sorted(old.iterdir()):
        name, place = prefix + entry.name, new / entry.name
        if written.get(name) and not _is_folder(entry):
            continue
        if _is_folder(entry) and place.is_dir():
            yield from _carry_over(entry, place, written, f"{name}/")
        elif not os.path.lexists(place):
            _keep(entry, place, written, name)
        elif entry.is_file() and place.is_file() and filecmp.cmp(entry, place, shallow=False):
            continue
        elif name in written and entry.is_file():
            yield f"{name} was changed after the last build, and is written anew"
        else:
            backup = backup_path(place, old)
            _keep(entry, backup, {}, name)
            yield f"{name} was not written by zoomake, and is kept as {backup.name}"


def _keep(entry: Path, place: Path, written: Mapping[str, bool], name: str) -> None:
    """The entry itself stays until the folders are swapped, so a kill loses nothing."""
    if not _is_folder(entry):
        try:
            os.link(entry, place, follow_symlinks=False)
        except (OSError, NotImplementedError):
            shutil.copy2(entry, place, follow_symlinks=False)
        return
    place.mkdir()
    list(_carry_over(entry, place, written, f"{name}/"))  # nothing clashes in an empty folder
    if any(place.iterdir()) or not any(entry.iterdir()):
        shutil.copystat(entry, place)
    else:
        place.rmdir()


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()
