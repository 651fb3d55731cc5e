"""Run one step on one file, with its check and no manifest.

Parameters are NAME=VALUE. A list is a,b,c and an entry of a table is NAME.KEY=VALUE; TOML values work too.
The output is written only once it has passed the check.
"""

import argparse
from pathlib import Path

from pipeline.cli.options import add_plugin_option, add_verify_option
from pipeline.cli.output import add_json_option, report
from pipeline.report.terminal import warn

EXAMPLE = """
zoomake apply remove_uint8_casts -i model.onnx -o fixed.onnx
zoomake apply set_outputs -i model.onnx -o head.onnx outputs=boxes,scores prune=true
zoomake apply rename -i model.onnx -o renamed.onnx names.images=input
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("step", metavar="STEP", help="see `zoomake steps`")
    parser.add_argument("parameters", nargs="*", metavar="NAME=VALUE", help="the step's parameters")
    parser.add_argument("-i", "--input", required=True, type=Path, metavar="IN", help="an .onnx or .onnxtxt file")
    parser.add_argument("-o", "--output", required=True, type=Path, metavar="OUT", help="the .onnx file to write")
    checking = parser.add_mutually_exclusive_group()
    add_verify_option(checking)
    checking.add_argument("--no-verify", action="store_true", help="do not run the two models to compare them")
    parser.add_argument("--external-data", action="store_true", help="keep the weights in OUT.data")
    add_plugin_option(parser)
    add_json_option(parser)


def run(arguments: argparse.Namespace) -> int:
    from pipeline.workbench.lookup import find
    from pipeline.workbench.one_step import apply_step
    from pipeline.workbench.typed import VERIFY, from_words, verify_settings

    found = find(arguments.step, arguments.plugin)
    given = from_words(arguments.parameters, found.schema)
    verify = None if arguments.no_verify else verify_settings(from_words(arguments.verify, VERIFY))
    applied = apply_step(found, arguments.input, arguments.output, given, verify, arguments.external_data or None)
    reason = applied.equivalence.get("reason")
    lines = [
        *(f"changed   {change}" for change in applied.changed),
        *(f"declined  {decline}" for decline in applied.declined),
        f"wrote {applied.output}; equivalence: {applied.verdict}{f' ({reason})' if reason else ''}",
    ]
    warn(*applied.warnings)
    report(arguments, vars(applied), lines)
    return 0
