"""Try a backend's rules on a model file, and print the manifest's lines that cure what is broken.

Each cure is tried on a copy before it is offered. The exit status is 1 if a rule is broken.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from pipeline.cli.common.options import BACKEND_HELP, add_plugin_option
from pipeline.cli.common.output import add_json_option, report

if TYPE_CHECKING:
    from pipeline.cli.common.cure_search import Cure

EXAMPLE = """
zoomake check model.onnx --backend ax637
zoomake check model.onnx --backend tensorrt version=10
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help="an .onnx or .onnxtxt file")
    parser.add_argument("options", nargs="*", metavar="NAME=VALUE", help="the backend's options")
    parser.add_argument("-b", "--backend", required=True, help=BACKEND_HELP)
    add_plugin_option(parser)
    add_json_option(parser)


def run(arguments: argparse.Namespace) -> int:
    from pipeline.cli.common.cure_search import cure, resolve_backend
    from pipeline.cli.common.parameters import from_arguments
    from pipeline.engine.workspace import temporary_workspace
    from pipeline.manifest.editing import name_for, target_text

    backend = resolve_backend(arguments.backend, arguments.plugin)
    options = from_arguments(arguments.options, backend.options)
    with temporary_workspace() as workspace:
        stored = workspace.load_file(arguments.file)
        found = cure(workspace, stored, backend, options)
    review = found.before
    review.warnings[:0] = stored.result["warnings"]
    toml = target_text(name_for(arguments.file.name), review.backend, found.steps, options) if found.steps else ""
    document = {
        "file": arguments.file,
        "backend": review.backend,
        "passed": not review.broken,
        "broken": [broken.record() for broken in review.broken],
        "warnings": review.warnings,
        "notes": review.notes,
        "steps": found.steps,
        "toml": toml,
        "remarks": found.remarks,
    }
    report(arguments, document, _lines(arguments.file, found, toml))
    return 1 if review.broken else 0


def _lines(file: Path, found: "Cure", toml: str) -> Iterator[str]:
    review = found.before
    yield f"{file} {'breaks' if review.broken else 'passes'} the rules of {review.backend}"
    for broken in review.broken:
        yield f"  [{broken.rule}] {broken.summary}"
        yield f"    cure: {broken.cure}"
    yield from (f"  warning: {warning}" for warning in review.warnings)
    yield from (f"  note: {note}" for note in review.notes)
    if toml:
        yield from ["", "# For models.toml:", *toml.rstrip("\n").split("\n")]
        yield from (f"# {remark}" for remark in found.remarks)
    else:
        yield from (f"  {failure}" for failure in found.failures)
