"""Finding programs and npm packages, and their versions."""

import importlib.metadata
import json
import os
import re
import shutil
import subprocess
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

PROGRAM, NPM = "program:", "npm:"
"""In front of a library's name, they say that it is no Python distribution of this environment."""

_LINKED_MANAGERS = {"mise": "mise", "volta-shim": "volta"}
"""By the file that a version manager's shims link to, the manager's own program beside it."""
_SHIM_COMMAND = re.compile(r'^\s*exec (?:"([^"]+)"|(\S+)) exec ', re.MULTILINE)  # as pyenv, nodenv and asdf write it
_SHIM_VARIABLE = re.compile(r'^export (\w+)="([^"$]*)"$', re.MULTILINE)
_LONGEST_SCRIPT = 4096
_SECONDS_TO_ANSWER = 30


def find_program(name: str) -> Path | None:
    """The program that the command `name` starts in the current folder, behind any link or version manager's shim."""
    if not (found := shutil.which(name)):
        return None
    command = Path(found).absolute()
    program = _behind_shim(command) or command
    # One file may serve many commands, and tell them apart by the name of the link.
    return program.resolve() if program.resolve().name == program.name else program


def _behind_shim(command: Path) -> Path | None:
    file = command.resolve()
    if manager := _LINKED_MANAGERS.get(file.stem):
        return _path_printed_by([str(file.with_stem(manager)), "which", command.name])
    script = _script(file)
    if line := _SHIM_COMMAND.search(script):
        return _path_printed_by([line[1] or line[2], "which", command.name], dict(_SHIM_VARIABLE.findall(script)))
    return None


def _script(file: Path) -> str:
    """The start of the file if it is a script, and else nothing."""
    try:
        with file.open("rb") as stream:
            start = stream.read(_LONGEST_SCRIPT)
    except OSError:
        return ""
    return os.fsdecode(start) if start.startswith(b"#!") else ""


def _path_printed_by(command: Sequence[str], variables: Mapping[str, str] = {}) -> Path | None:
    environment = {**os.environ, **variables}
    try:
        done = subprocess.run(
            command, env=environment, input=b"", capture_output=True, check=True, timeout=_SECONDS_TO_ANSWER
        )
    except (OSError, subprocess.SubprocessError):
        return None  # the shim is then started as it is, and says what is wrong
    path = os.fsdecode(done.stdout).strip()
    return Path(path).absolute() if os.path.isfile(path) else None


def distribution_of(name: str, program: Path) -> importlib.metadata.Distribution | None:
    """The Python distribution `name` in the environment that the program belongs to, which need not be ours."""
    home = program.resolve().parent.parent
    folders = [home, home / "Lib/site-packages", *sorted(home.glob("lib/python3*/*-packages"))]
    return next(iter(importlib.metadata.distributions(name=name, path=list(map(str, folders)))), None)


def program_version(name: str, hash_of: Callable[[str], str]) -> str:
    """That of its distribution, or else the hash of its file. Empty if it is not on PATH."""
    if (program := find_program(name)) is None:
        return ""
    if name == "node" and (program.is_symlink() or _script(program)):  # it can see behind any wrapper, such as snap
        program = _path_printed_by([str(program), "-p", "process.execPath"]) or program
    distribution = distribution_of(name, program)
    return distribution.version if distribution else f"sha256:{hash_of(str(program.resolve()))[:16]}"


def find_npm_package(name: str, prefixes: Sequence[Path] = ()) -> Path | None:
    """Where Node would find it for a script in the current folder. `prefixes` are searched before NODE_PATH."""
    here = Path.cwd()
    folders = [folder / "node_modules" for folder in (here, *here.parents, *prefixes)]
    folders += [here / entry for entry in os.environ.get("NODE_PATH", "").split(os.pathsep) if entry]
    return next((folder / name for folder in folders if os.path.isfile(folder / name / "package.json")), None)


def npm_version(package: Path) -> str:
    """Empty if the package is damaged."""
    try:
        return str(json.loads((package / "package.json").read_bytes())["version"])
    except (OSError, ValueError, TypeError, KeyError):
        return ""
