"""Running another program. As a child of the runtime process it ends with that, at the time limit too."""

import os
import re
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import IO

from pipeline.errors import BuildError

_TAIL_BYTES = 8000
_LINES_SHOWN = 6
_LONGEST_LINE = 400
_COLOURS = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_OUR_PYTHON = ("PYTHONPATH", "PYTHONHOME", "PYTHONPROFILEIMPORTTIME")


def run(program: Path, arguments: Sequence[str], folder: Path, telling: str = "") -> tuple[int, list[str]]:
    """Run it in `folder`. Returns its exit status, and the lines that match `telling` or else its last words."""
    with tempfile.TemporaryFile(dir=folder) as log:
        process = start(program, arguments, folder, log)
        process.communicate()
        log.seek(0)
        found = dict.fromkeys(line for line in log if telling and re.search(telling.encode(), line))
        said = last_words(b"".join(list(found)[:_LINES_SHOWN]), folder)
        if process.returncode or not said:
            said += [line for line in end_of_log(log, folder) if line not in said]
        return process.returncode, said


def start(program: Path, arguments: Sequence[str], folder: Path, output: IO[bytes] | int) -> subprocess.Popen[bytes]:
    """Start it in `folder`, reading from a pipe. All that it prints goes to `output`."""
    environment = inherited_variables() | {
        "PATH": os.pathsep.join([str(program.parent), *os.get_exec_path()]),  # for the programs installed with it
        "TMPDIR": str(folder),
    }
    command = [str(program), *arguments]
    try:
        return subprocess.Popen(
            command, cwd=folder, env=environment, stdin=subprocess.PIPE, stdout=output, stderr=subprocess.STDOUT
        )
    except OSError as error:
        raise BuildError(f"{program} cannot be started: {error.strerror}", fix="install it again") from None


def inherited_variables() -> dict[str, str]:
    """Ours, without those that would lead another Python to our libraries."""
    return {name: value for name, value in os.environ.items() if name not in _OUR_PYTHON} | {"PYTHONHASHSEED": "0"}


def end_of_log(log: IO[bytes], folder: Path) -> list[str]:
    log.seek(max(0, os.fstat(log.fileno()).st_size - _TAIL_BYTES))
    return last_words(log.read(), folder)


def last_words(printed: bytes, folder: Path) -> list[str]:
    """The end of what a program printed, without its folder, its progress bars and the frames of its tracebacks."""
    text = _COLOURS.sub("", printed.decode(errors="replace")).replace(f"{folder}{os.sep}", "")
    lines = [line.rstrip() for line in text.splitlines() if line.strip()]
    telling = [line for line in lines if "%|" not in line and not line.startswith(("  ", "Traceback"))]
    return [f"| {line[:_LONGEST_LINE]}" for line in telling[-_LINES_SHOWN:]]
