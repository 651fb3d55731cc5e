"""The `command` source, and running any program of the user's that writes a model, such as a script used as a step."""

import os
import re
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.errors import BuildError
from pipeline.onnx_io.limits import refuse_oversized
from pipeline.sources.base import Destination, KeyBuilder, Obtained, Source, member_name
from pipeline.sources.local import copy_as_blob
from pipeline.sources.redaction import Redactor, public_arguments
from pipeline.sources.variables import REFERENCE, value_of
from pipeline.store.digest import hash_file, keep_as_blob
from pipeline.store.files import files_below
from pipeline.store.modes import is_executable
from pipeline.util.process import describe_exit

OUTPUT_DIR = "{output_dir}"
_LINES_SHOWN = 15
_CHARACTERS_SHOWN = 8192
_BYTES_READ = 1 << 16  # far more than is shown, so that a secret which the cut splits is not among it
_EXPORTED = "the command's output"


@dataclass(frozen=True, slots=True)
class CommandSource(Source):
    command: tuple[str, ...]
    deps: tuple[str, ...] = ()

    def add_to_key(self, key: KeyBuilder) -> None:
        key.add_command(self.command, self.deps)

    def obtain(self, destination: Destination) -> Obtained:
        from pipeline.onnx_io.external import data_file  # it imports onnx, which only a worker may

        exported, folder = run_command(self.command, destination.scratch), destination.folder
        return Obtained(
            _move(exported, folder), _EXPORTED, lambda name: _move(data_file(exported, name, _EXPORTED), folder)
        )

    def obtain_file(self, destination: Destination) -> Path:
        written = run_command(self.command, destination.scratch)
        if is_executable(written):
            destination.executable.add("")
        return _move(written, destination.folder)

    def obtain_members(self, destination: Destination) -> dict[str, Path]:
        written = run_command(self.command, destination.scratch).parent
        files = [file for file in map(Path, files_below(str(written))) if file.is_file()]
        files.sort(key=lambda file: not file.is_symlink())  # a link is copied before the file behind it moves away
        members = {member_name(file.relative_to(written).as_posix()): file for file in files}
        destination.executable.update(name for name, file in members.items() if is_executable(file))
        return {name: _move(file, destination.folder) for name, file in members.items()}

    def shown(self) -> str:
        return _EXPORTED

    def provenance(self, model_sha256: str) -> dict[str, Any]:
        return {"command": public_arguments(self.command), "sha256": model_sha256}

    def arguments(self) -> Sequence[str]:
        return self.command

    def named_files(self) -> list[str]:
        return [*self.command, *self.deps]


def run_command(arguments: Sequence[str], scratch: Path, given: Path | None = None) -> Path:
    """Run the program with no shell, and return the file that `{output}` stands for. `given` is `{input}`."""
    output = scratch / "output" / "model.onnx"
    output.parent.mkdir(parents=True)
    files = {"{output}": output, OUTPUT_DIR: output.parent} | ({"{input}": given} if given else {})
    placeholder = re.compile("|".join([REFERENCE.pattern, *map(re.escape, files)]))

    def fill(found: re.Match[str]) -> str:
        return value_of(found[1]) if found[1] else str(files[found[0]].absolute())

    filled = [placeholder.sub(fill, argument) for argument in arguments]
    program, environment = os.path.basename(arguments[0]), _environment(scratch)
    with open(scratch / "log", "w+b") as log:
        try:
            status = subprocess.call(filled, stdout=log, stderr=subprocess.STDOUT, env=environment)
        except OSError as error:
            raise BuildError(
                f'the command "{arguments[0]}" cannot be started: {error.strerror}',
                fix='give the program and each argument as its own entry, such as ["python", "script.py", "{output}"]',
            ) from None
        log.seek(max(0, os.fstat(log.fileno()).st_size - _BYTES_READ))
        tail = Redactor([arguments]).without_secrets(log.read().decode(errors="replace"))
    said = [f"| {line}" for line in tail[-_CHARACTERS_SHOWN:].splitlines()[-_LINES_SHOWN:]]
    if status:
        raise BuildError(f'the command "{program}" {describe_exit(status)}', details=said, fix="correct the command")
    wanted = OUTPUT_DIR if writes_folder(arguments) else "{output}"
    if not (any(output.parent.iterdir()) if wanted == OUTPUT_DIR else output.is_file()):
        raise BuildError(
            f'the command "{program}" wrote no model', details=said, fix=f"have it write to the path given as {wanted}"
        )
    refuse_oversized(output, _EXPORTED)
    return output


def writes_folder(arguments: Sequence[str]) -> bool:
    return any(OUTPUT_DIR in argument for argument in arguments)


def _move(file: Path, folder: Path) -> Path:
    if file.is_symlink() or file.stat().st_nlink > 1:  # onnx refuses weights behind either kind of link
        return copy_as_blob(file, folder)
    return keep_as_blob(file, hash_file(file), folder)


def _environment(scratch: Path) -> dict[str, str]:
    """With `python` meaning the zoo's own, and no bytecode left behind that could outlive an edit."""
    folder = Path(sys.executable).parent
    if sys.prefix == sys.base_prefix and sys.platform != "win32":
        # Outside a virtual environment that folder may lack `python`, and has programs that must not come first.
        folder = scratch.absolute() / "bin"
        folder.mkdir()
        for name in ("python", "python3"):
            (folder / name).symlink_to(sys.executable)
    path = f"{folder}{os.pathsep}{os.environ.get('PATH', os.defpath)}"
    return {**os.environ, "PATH": path, "PYTHONDONTWRITEBYTECODE": "1"}
