"""Running another program. As a child of the runtime process it ends with that, at the time limit too."""

import os
import re
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from pipeline.errors import BuildError

_TAIL_BYTES = 8000
_COLOURS = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_OUR_PYTHON = ("PYTHONPATH", "PYTHONHOME", "PYTHONPROFILEIMPORTTIME")


def run(program: Path, arguments: Sequence[str], folder: Path) -> tuple[int, list[str]]:
    """Run it in `folder`. Returns its exit status and its last lines, without that folder's name."""
    environment = {name: value for name, value in os.environ.items() if name not in _OUR_PYTHON} | {
        "PATH": os.pathsep.join([str(program.parent), *os.get_exec_path()]),  # for the programs installed with it
        "PYTHONHASHSEED": "0",
        "TMPDIR": str(folder),
    }
    with tempfile.TemporaryFile(dir=folder) as log:
        try:
            status = subprocess.call([program, *arguments], cwd=folder, env=environment, stdout=log, stderr=log)
        except OSError as error:
            raise BuildError(f"{program} cannot be started: {error.strerror}", fix="install it again") from None
        log.seek(max(0, os.fstat(log.fileno()).st_size - _TAIL_BYTES))
        text = _COLOURS.sub("", log.read().decode(errors="replace")).replace(f"{folder}{os.sep}", "")
    return status, [line.rstrip() for line in text.splitlines() if line.strip()]
