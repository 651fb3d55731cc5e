"""Finding programs and npm packages, and their versions, without starting them."""

import importlib.metadata
import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path

PROGRAM, NPM = "program:", "npm:"
"""In front of a library's name, they say that it is no Python distribution of this environment."""


def find_program(name: str) -> Path | None:
    found = shutil.which(name)
    return Path(found).resolve() if found else None


def distribution_of(name: str, program: Path) -> importlib.metadata.Distribution | None:
    """The Python distribution `name` in the environment that the program belongs to, which need not be ours."""
    home = program.parent.parent
    folders = [home, home / "Lib/site-packages", *sorted(home.glob("lib/python3*/*-packages"))]
    return next(iter(importlib.metadata.distributions(name=name, path=list(map(str, folders)))), None)


def program_version(name: str, hash_of: Callable[[str], str]) -> str:
    """That of its distribution, or else the hash of its file. Empty if it is not on PATH."""
    if (program := find_program(name)) is None:
        return ""
    distribution = distribution_of(name, program)
    return distribution.version if distribution else f"sha256:{hash_of(str(program))[:16]}"


def find_npm_package(name: str) -> Path | None:
    """Where Node would find it for a script in the current folder."""
    here = Path.cwd()
    folders = [folder / "node_modules" for folder in (here, *here.parents)]
    folders += [here / entry for entry in os.environ.get("NODE_PATH", "").split(os.pathsep) if entry]
    return next((folder / name for folder in folders if os.path.isfile(folder / name / "package.json")), None)


def npm_version(name: str) -> str:
    """Empty if the package is missing or damaged."""
    if (package := find_npm_package(name)) is None:
        return ""
    try:
        return str(json.loads((package / "package.json").read_bytes())["version"])
    except (OSError, ValueError, TypeError, KeyError):
        return ""
