"""Running a user's program that writes a model: an exporter, or a script that serves as a step."""

import os
import re
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from pipeline.errors import BuildError
from pipeline.util.process import describe_exit

_LINES_SHOWN = 15
_TAIL_BYTES = 8192


def run_command(arguments: Sequence[str], scratch: Path, given: Path | None = None) -> Path:
    """Run the program with no shell, and return the file that it wrote. `given` is what `{input}` stands for."""
    output = scratch / "output" / "model.onnx"
    output.parent.mkdir(parents=True)
    files = {"{output}": output} | ({"{input}": given} if given else {})
    filled = [
        re.sub("|".join(map(re.escape, files)), lambda found: str(files[found.group()].absolute()), argument)
        for argument in arguments
    ]
    program = os.path.basename(arguments[0])
    with open(scratch / "log", "w+b") as log:
        try:
            status = subprocess.call(filled, stdout=log, stderr=subprocess.STDOUT, env=_environment())
        except OSError as error:
            raise BuildError(
                f'the command "{arguments[0]}" cannot be started: {error.strerror}',
                fix='give the program and each argument as its own entry, such as ["python", "script.py", "{output}"]',
            ) from None
        log.seek(max(0, os.fstat(log.fileno()).st_size - _TAIL_BYTES))
        said = [f"| {line}" for line in log.read().decode(errors="replace").splitlines()[-_LINES_SHOWN:]]
    if status:
        raise BuildError(f'the command "{program}" {describe_exit(status)}', details=said, fix="correct the command")
    if not output.is_file():
        raise BuildError(
            f'the command "{program}" wrote no model', details=said, fix="have it write to the path given as {output}"
        )
    return output


def _environment() -> dict[str, str]:
    """With `python` meaning the zoo's own, and no bytecode left behind that could outlive an edit."""
    path = os.environ.get("PATH", os.defpath)
    if sys.prefix != sys.base_prefix:
        path = os.path.dirname(sys.executable) + os.pathsep + path
    return {**os.environ, "PATH": path, "PYTHONDONTWRITEBYTECODE": "1"}
