"""Commands, scripts and string literals in which the user's names stay text."""

import json
import shlex
from collections.abc import Sequence
from pathlib import Path

from pipeline.errors import BuildError
from pipeline.store.digest import write_atomically


def literal(text: str) -> str:
    """A string literal of Python and of JavaScript."""
    return json.dumps(text, ensure_ascii=False)


def command_text(arguments: Sequence[str]) -> str:
    """A command in which every argument stays text."""
    if any("\0" in argument for argument in arguments):
        raise BuildError(f"no argument of {arguments[0]} can hold a NUL character", fix="remove it from the name")
    return shlex.join(arguments)


def write_script(path: Path, arguments: Sequence[str]) -> dict[str, str]:
    """Write a script that runs the command in its own folder. Returns its name and sha256."""
    lines = [
        "#!/bin/sh",
        f"# Runs {arguments[0]} in this folder. Any arguments are passed on to it.",
        'CDPATH= cd -- "$(dirname -- "$0")" || exit',
        f'exec {command_text(arguments)} "$@"',
    ]
    return {path.name: write_atomically(path, "".join(f"{line}\n" for line in lines).encode())}
