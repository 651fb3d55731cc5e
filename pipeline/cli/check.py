"""Try a backend's rules and its runtime on a model file, and print the manifest's lines that cure what fails.

Each cure is tried on a copy before it is offered. The exit status is 1 if the backend does not take the file as it is.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

from pipeline.backends.findings import Review
from pipeline.cli.common.cure_search import cure, resolve_backend
from pipeline.cli.common.known_steps import zoo_plugins
from pipeline.cli.common.options import BACKEND_HELP, add_plugin_option, add_rules_only_option
from pipeline.cli.common.output import report
from pipeline.cli.common.parameters import from_arguments
from pipeline.errors import BuildError
from pipeline.manifest.editing import TargetKeys, name_for, target_text
from pipeline.search.cures.advice import remarks, reworded
from pipeline.work.workspace import temporary_workspace

EXAMPLE = """
zoomake check model.onnx --backend ax637
zoomake check model.onnx --backend tensorrt version=10
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help="an .onnx or .onnxtxt file")
    parser.add_argument("options", nargs="*", metavar="NAME=VALUE", help="the backend's options")
    parser.add_argument("-b", "--backend", required=True, help=BACKEND_HELP)
    add_plugin_option(parser)
    add_rules_only_option(parser)


def run(arguments: argparse.Namespace) -> int:
    backend = resolve_backend(arguments.backend, arguments.plugin)
    options = from_arguments(arguments.options, backend.options)
    with temporary_workspace() as workspace:
        stored, plugins = workspace.load_file(arguments.file), arguments.plugin or zoo_plugins()
        found = cure(workspace, stored, backend, options, plugins, rules_only=arguments.rules_only)
    review, left = reworded(found), remarks(found)
    review.warnings[:0] = stored.result["warnings"]
    refusal = None if review.broken else found.refusal or found.left
    keys = TargetKeys(found.steps, options, found.options)
    toml = target_text(name_for(arguments.file.name), review.backend, {"": keys}) if keys.steps or keys.guessed else ""
    document = {
        "file": arguments.file,
        "backend": review.backend,
        "passed": not (review.broken or refusal),
        "broken": [broken.record() for broken in review.broken],
        "refusal": refusal and {"what": refusal.what, "details": refusal.details},
        "warnings": review.warnings,
        "notes": review.notes,
        "steps": found.steps,
        "options": found.options,
        "toml": toml,
        "remarks": left,
    }
    lines = list(_lines(arguments.file, review, refusal))
    if toml:
        lines += ["", "# For models.toml:", *toml.rstrip("\n").split("\n"), *(f"# {remark}" for remark in left)]
    else:
        lines += [f"  {line}" for line in (*found.failures, *found.warnings)]
    report(arguments, document, lines)
    return 0 if document["passed"] else 1


def _lines(file: Path, review: Review, refusal: BuildError | None) -> Iterator[str]:
    yield f"{file} {'breaks' if review.broken else 'passes'} the rules of {review.backend}"
    for broken in review.broken:
        yield f"  [{broken.rule}] {broken.summary}"
        yield f"    cure: {broken.cure}"
    if refusal:
        yield f"  but {refusal.what}"
        yield from (f"    {line}" for detail in refusal.details for line in detail.splitlines())
    yield from (f"  warning: {warning}" for warning in review.warnings)
    yield from (f"  note: {note}" for note in review.notes)
