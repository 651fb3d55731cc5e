"""One step on one file. The output takes its name only once it is whole and has passed the check."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.checks.equivalence import check_equivalence
from pipeline.errors import BuildError
from pipeline.manifest.model import Verify
from pipeline.onnx_io.external import external_locations
from pipeline.onnx_io.reader import TEXT_SUFFIX, read_skeleton
from pipeline.onnx_io.writer import write_model
from pipeline.store.files import install_files
from pipeline.workbench.bench import open_bench
from pipeline.workbench.lookup import Found


@dataclass(frozen=True)
class Applied:
    step: str
    output: Path
    files: dict[str, str]
    """The sha256 of each file that was written, by its name."""
    changed: list[str]
    declined: list[str]
    warnings: list[str]
    equivalence: dict[str, Any]
    """As in checks.json."""

    @property
    def verdict(self) -> str:
        return str(self.equivalence["verdict"])


def apply_step(
    found: Found,
    source: Path,
    output: Path,
    given: Mapping[str, Any],
    verify: Verify | None,
    external_data: bool | None,
) -> Applied:
    parameters = found.parameters(given)
    destination = _destination(output)
    with open_bench(next(folder for folder in destination.parents if folder.is_dir())) as bench:
        before = bench.load_file(source)
        after = bench.edit(before, found.runnable, parameters)
        staged = bench.folder / "result" / destination.name
        staged.parent.mkdir()
        files = write_model(read_skeleton(after.path), bench.folder, staged, external_data)
        _spare_the_input(source, destination, files)
        equivalence = {"verdict": "skipped"}
        if verify:
            chain = bench.chain(before, after, found.name, found.changes(parameters), verify)
            equivalence = check_equivalence(chain, staged).record
        _install(staged, destination, files)
    warnings = [*before.result["warnings"], *after.result["warnings"]]
    return Applied(found.name, output, files, after.result["changed"], after.result["declined"], warnings, equivalence)


def _destination(output: Path) -> Path:
    """The file to replace, which is the one that a link points to."""
    if os.path.exists(output) and not os.path.isfile(output):
        kind = "a folder" if output.is_dir() else "no regular file"
        raise BuildError(f"the output {output} is {kind}", fix="name the file to write, such as model.onnx")
    if output.suffix.lower() == TEXT_SUFFIX:
        raise BuildError(f"the output {output} would hold a binary model, not text", fix='give it the suffix ".onnx"')
    return Path(os.path.realpath(output))


def _spare_the_input(source: Path, destination: Path, files: Mapping[str, str]) -> None:
    if source.resolve() == destination:
        return
    needed = {(source.parent / name).resolve() for name in (source.name, *external_locations(source))}
    for name in files:
        if destination.with_name(name) in needed:
            raise BuildError(f"writing {name} would destroy a part of {source}", fix="give the output another name")


def _install(staged: Path, destination: Path, files: Mapping[str, str]) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    names = sorted(files, key=lambda name: name == destination.name)  # weights come before the model that needs them
    install_files({staged.with_name(name): destination.with_name(name) for name in names})
