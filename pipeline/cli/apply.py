"""Run one step on one file, with its check and no manifest.

Parameters are NAME=VALUE. A list is a,b,c and an entry of a table is NAME.KEY=VALUE; TOML values work too.
The output is written only once it has passed the check, and replaces the input only if the check was complete.
"""

import argparse
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.checks.equivalence import check_equivalence
from pipeline.cli.common.options import add_plugin_option, add_verify_option
from pipeline.cli.common.output import report
from pipeline.cli.common.parameters import VERIFY, from_arguments, from_python, verify_settings
from pipeline.cli.common.step_lookup import ResolvedStep, resolve_step
from pipeline.errors import BuildError, from_os_error
from pipeline.manifest.model import Verify
from pipeline.onnx_io.external import external_locations
from pipeline.onnx_io.limits import TEXT_SUFFIX
from pipeline.onnx_io.reader import read_skeleton
from pipeline.onnx_io.writer import write_model
from pipeline.report.terminal import warn
from pipeline.store.files import install_files
from pipeline.work.workspace import temporary_workspace

EXAMPLE = """
zoomake apply remove_uint8_casts -i model.onnx -o fixed.onnx
zoomake apply set_outputs -i model.onnx -o head.onnx outputs=boxes,scores prune=true
zoomake apply rename -i model.onnx -o renamed.onnx names.images=input
"""


_ALLOW_FIX = "give --allow-unverified, or allow_unverified=True in Python"

File = str | os.PathLike[str]


@dataclass(frozen=True)
class Applied:
    """What `pipeline.apply` wrote, and what the step and the check reported."""

    step: str
    output: Path
    files: dict[str, str]
    """The sha256 of each file that was written, by its name."""
    changed: list[str]
    declined: list[str]
    warnings: list[str]
    equivalence: dict[str, Any]
    """The record of the equivalence check, as checks.json holds it."""

    @property
    def verdict(self) -> str:
        return str(self.equivalence["verdict"])


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("step", metavar="STEP", help="see `zoomake steps`")
    parser.add_argument("parameters", nargs="*", metavar="NAME=VALUE", help="the step's parameters")
    parser.add_argument("-i", "--input", required=True, type=Path, metavar="IN", help="an .onnx or .onnxtxt file")
    parser.add_argument("-o", "--output", required=True, type=Path, metavar="OUT", help="the .onnx file to write")
    checking = parser.add_mutually_exclusive_group()
    add_verify_option(checking)
    checking.add_argument("--no-verify", action="store_true", help="do not run the two models to compare them")
    parser.add_argument("--allow-unverified", action="store_true", help="write it though too little was compared")
    parser.add_argument("--external-data", action="store_true", help="keep the weights in OUT.data")
    add_plugin_option(parser)


def run(arguments: argparse.Namespace) -> int:
    resolved = resolve_step(arguments.step, arguments.plugin)
    given = from_arguments(arguments.parameters, resolved.schema)
    verify = None if arguments.no_verify else verify_settings(from_arguments(arguments.verify, VERIFY))
    files, external_data = (arguments.input, arguments.output), arguments.external_data or None
    applied = apply_step(resolved, *files, given, verify, external_data, arguments.allow_unverified)
    reason = applied.equivalence.get("reason")
    lines = [
        *(f"changed   {change}" for change in applied.changed),
        *(f"declined  {decline}" for decline in applied.declined),
        f"wrote {applied.output}; equivalence: {applied.verdict}{f' ({reason})' if reason else ''}",
    ]
    warn(*applied.warnings)
    report(arguments, vars(applied), lines)
    return 0


def apply(
    step: str | Callable[..., Any],
    source: File,
    destination: File,
    parameters: Mapping[str, Any] | None = None,
    *,
    verify: bool | Mapping[str, Any] = True,
    allow_unverified: bool = False,
    external_data: bool | None = None,
    plugins: File | Sequence[File] = (),
    **keywords: Any,
) -> Applied:
    """Run `step` on the model file `source`, check the result, and write it to `destination`.

        pipeline.apply("rename", "in.onnx", "out.onnx", names={"x": "image"})

    `step` is a name or a function with `@step`. Its parameters are keywords, or the dict `parameters`. `verify` and
    `external_data` are as in the manifest, and `plugins` lists the files in which to look for the name. With
    `allow_unverified` the result is written although too little could be compared, but never over `source`.

    Any mistake, and a result that fails the check, raises `BuildError` and leaves `destination` as it was.
    """
    files = _file("source", source), _file("destination", destination)
    plugin_files = [plugins] if isinstance(plugins, str | os.PathLike) else plugins
    try:
        resolved = resolve_step(step, [str(_file("plug-in", plugin)) for plugin in plugin_files])
        given = from_python({**_table("parameters", parameters or {}), **keywords}, resolved.schema)
        settings = None if verify is False else verify_settings({} if verify is True else _table("verify", verify))
        return apply_step(resolved, *files, given, settings, external_data, allow_unverified)
    except OSError as error:
        raise from_os_error(error) from None


def _file(role: str, given: object) -> Path:
    if not isinstance(given, str | os.PathLike):
        raise BuildError(
            f"the {role} must be a file's path, not {type(given).__name__}",
            fix='call it as pipeline.apply(step, "in.onnx", "out.onnx", name=value)',
        )
    return Path(given)


def _table(role: str, given: object) -> Mapping[str, Any]:
    if not isinstance(given, Mapping):
        raise BuildError(f"{role} must be a dict, not {type(given).__name__}", fix="give the values by name")
    return given


def apply_step(
    resolved: ResolvedStep,
    source: Path,
    output: Path,
    given: Mapping[str, Any],
    verify: Verify | None,
    external_data: bool | None,
    allow_unverified: bool,
) -> Applied:
    """Run and check a step. The output takes its name only once it is whole and has passed the check."""
    parameters = resolved.parameters(given)
    destination = _destination(output)
    with temporary_workspace(next(folder for folder in destination.parents if folder.is_dir())) as workspace:
        before = workspace.load_file(source)
        after = workspace.edit(before, resolved.runnable, parameters, resolved.setting)
        staged = workspace.folder / "result" / destination.name
        staged.parent.mkdir()
        files = write_model(read_skeleton(after.path), workspace.folder, staged, external_data)
        _refuse_to_overwrite_input(source, destination, files)
        equivalence = {"verdict": "skipped"}
        if verify:
            chain = workspace.chain(before, after, resolved.name, resolved.changes(parameters), verify)
            result = check_equivalence(chain, staged, needs_trial=False).as_deployed()
            verdict = result.verdict(allow_unverified=allow_unverified, allow_fix=_ALLOW_FIX)
            if verdict.name == "unverified" and destination.exists() and destination.samefile(source):
                raise BuildError(
                    f"the result is unverified, so it does not replace its input {source}",
                    details=[verdict.reason],
                    fix="give the output another name, or make the check possible",
                )
            equivalence = result.record(verdict)
        destination.parent.mkdir(parents=True, exist_ok=True)
        names = sorted(files, key=lambda name: name == destination.name)  # weights come before their model
        install_files({staged.with_name(name): destination.with_name(name) for name in names})
    warnings = [*before.result["warnings"], *after.result["warnings"]]
    return Applied(
        resolved.name, output, files, after.result["changed"], after.result["declined"], warnings, equivalence
    )


def _destination(output: Path) -> Path:
    """The file to replace. If the output is a symbolic link, that is the file which the link points to."""
    if os.path.exists(output) and not os.path.isfile(output):
        kind = "a folder" if output.is_dir() else "no regular file"
        raise BuildError(f"the output {output} is {kind}", fix="name the file to write, such as model.onnx")
    if output.suffix.lower() == TEXT_SUFFIX:
        raise BuildError(f"the output {output} would hold a binary model, not text", fix='give it the suffix ".onnx"')
    return Path(os.path.realpath(output))


def _refuse_to_overwrite_input(source: Path, destination: Path, files: Mapping[str, str]) -> None:
    if source.resolve() == destination:
        return
    needed = {(source.parent / name).resolve() for name in (source.name, *external_locations(source))}
    for name in files:
        if destination.with_name(name) in needed:
            raise BuildError(f"writing {name} would destroy a part of {source}", fix="give the output another name")
