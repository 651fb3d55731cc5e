"""What a local side file or side folder ships. One listing serves both the emit job's key and its copying."""

import os
import re
import stat
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from pipeline.errors import BuildError, no_file
from pipeline.manifest.names import require_listable
from pipeline.util.paths import BUILD, DIST, INDEX_FILES, LAST_RUN, STATE

MAX_ENTRIES = 100_000
_LITTER = re.compile(
    r"\.DS_Store|\._.*|__MACOSX|Icon\r|[Tt]humbs\.db|[Dd]esktop\.ini|@eaDir|__pycache__|\.git"
    r"|.*[:\uf03a]Zone\.Identifier"  # WSL spells the colon in either way
)
"""What operating systems and tools leave in folders unasked."""


@dataclass(slots=True)
class Listing:
    """Names are relative to the side folder, and begin with a slash. A single file has the empty name."""

    files: dict[str, str] = field(default_factory=dict)
    """The path of each file that ships, by its name."""
    left_out: dict[str, str] = field(default_factory=dict)
    """The path of each entry that does not ship and that the user may miss, with the reason."""
    folders: list[str] = field(default_factory=list)
    links: dict[str, Path] = field(default_factory=dict)
    """Where the side path itself leads, and each link below it."""

    def require_outside(self, artifact: str) -> None:
        """Refuse what lies in the artifact's own folder: once shipped it would count as zoomake's, and be deleted."""
        folder = os.path.join(os.path.realpath(artifact), "")
        for path, real in self.links.items():
            inside = os.path.join(real, "")
            if inside.startswith(folder) or folder.startswith(inside):
                overlap = "lies in" if inside.startswith(folder) else "holds"
                raise BuildError(
                    f"{path} {overlap} {artifact}, the folder that it is to be shipped in",
                    fix=f"keep side files outside {DIST}/, and give that path under `files`",
                )


def is_left_out(name: str) -> bool:
    """Whether a file with this path inside a folder is hidden or litter."""
    return any(entry.startswith(".") or _LITTER.fullmatch(entry) for entry in name.split("/"))


def list_side_files(path: str, models: Collection[str]) -> Listing:
    """Links are followed, and hidden entries are left out. `models` are the names of the zoo's models."""
    listing, zoo = Listing(), Path.cwd().resolve()
    pending: list[tuple[str, str, tuple[Path, ...]]] = [(path, "", ())]
    count = 0
    while pending:
        path, name, above = pending.pop()
        mode = _mode_of(path)
        if above and not os.path.islink(path):
            real = above[-1] / os.path.basename(path)
        else:
            real = Path(os.path.realpath(path))
            if above and any(folder.is_relative_to(real) for folder in (*above, zoo)):
                listing.left_out[path] = "it leads back to a folder that holds it"
                continue
            _refuse_build_output(path, real, models)
            listing.links[path] = real
        if stat.S_ISREG(mode):
            listing.files[name] = path
            continue
        listing.folders.append(path)
        entries = sorted(entry for entry in os.listdir(path) if not _LITTER.fullmatch(entry))
        count += len(entries)
        if count > MAX_ENTRIES:
            what = f"{listing.folders[0]} has more than the limit of {MAX_ENTRIES:,} entries"
            raise BuildError(what, fix="name a smaller folder, or ship an archive of it")
        if not entries:
            listing.left_out[path] = "it is empty"
        for entry in entries:
            inner = f"{path.rstrip('/')}/{entry}"
            if entry.startswith("."):
                listing.left_out[inner] = "it is hidden, and has no entry of its own in `files`"
            else:
                require_listable(entry, inner)
                pending.append((inner, f"{name}/{entry}", (*above, real)))
    return listing


def _mode_of(path: str) -> int:
    """The mode of a file or a folder, behind any link. Anything else is refused."""
    if os.path.islink(path) and not os.path.exists(path):
        raise BuildError(f"{path} is a link that leads nowhere", fix="put back what it leads to, or remove the link")
    try:
        mode = os.stat(path).st_mode
    except (FileNotFoundError, NotADirectoryError):
        raise no_file(path, "put the file there, or correct the path, which is relative to the manifest") from None
    if not stat.S_ISREG(mode) and not stat.S_ISDIR(mode):
        raise BuildError(f"{path} is a pipe, a socket or a device, and no file", fix="move it away, or name a file")
    return mode


def _refuse_build_output(path: str, real: Path, models: Collection[str]) -> None:
    """Refuse what builds write in no known order, so that the artifact never depends on what was built before."""
    build, dist = Path(os.path.realpath(BUILD)), Path(os.path.realpath(DIST))
    state = build / os.path.basename(STATE)
    reports = [build / os.path.basename(LAST_RUN), *(dist / os.path.basename(file) for file in INDEX_FILES)]
    holds_output = any(folder.is_relative_to(real) for folder in (build, dist, Path.cwd()))
    is_work_folder = _first_below(build, real) in models and real.is_dir()
    if holds_output or is_work_folder or real in reports or real.is_relative_to(state):
        raise BuildError(
            f"{path} cannot be shipped, since it is or holds what every build writes",
            fix=f"name a file or a folder of your own, outside {BUILD}/ and {DIST}/",
        )
    model = _first_below(dist, real)
    if model in models and _first_below(Path(os.path.abspath(DIST)), Path(os.path.abspath(path))) != model:
        raise BuildError(
            f'{path} leads through a link to an artifact of "{model}", which may not be built yet',
            fix=f'list it under `files` as "{DIST}/{real.relative_to(dist).as_posix()}", which is then built first',
        )


def _first_below(folder: Path, path: Path) -> str:
    """The entry of `folder` that is or holds `path`, if any."""
    return path.relative_to(folder).parts[0] if path != folder and path.is_relative_to(folder) else ""
