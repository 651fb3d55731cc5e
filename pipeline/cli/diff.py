"""Show the interface, nodes and tensors in which two model files differ, matched by name.

With --run, both also run on the same inputs, and the largest error of each output is shown.
"""

import argparse
from pathlib import Path
from typing import Any

from pipeline.cli.options import add_verify_option
from pipeline.cli.output import add_json_option, report, section

EXAMPLE = """
zoomake diff before.onnx after.onnx
zoomake diff before.onnx after.onnx --run --verify dims.batch=2
"""

_SIGNS = {"removed": "-", "added": "+", "changed": "~"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("first", type=Path, metavar="A", help="an .onnx or .onnxtxt file")
    parser.add_argument("second", type=Path, metavar="B", help="another")
    parser.add_argument("--run", action="store_true", help="measure the numeric drift; --verify implies it")
    add_verify_option(parser)
    add_json_option(parser)


def run(arguments: argparse.Namespace) -> int:
    from pipeline.workbench.difference import compare_files
    from pipeline.workbench.drift import measure_drift
    from pipeline.workbench.typed import VERIFY, from_words, verify_settings

    verify = verify_settings(from_words(arguments.verify, VERIFY))
    sections = compare_files(arguments.first, arguments.second)
    document: dict[str, Any] = {"same": not any(sections.values()), **sections}
    lines = [line for title, rows in sections.items() for line in section(title, list(map(_difference_row, rows)))]
    lines = lines[1:] or ["no differences"]
    if arguments.run or arguments.verify:
        drift = document["drift"] = measure_drift(arguments.first, arguments.second, verify)
        lines += section(f"drift, fed {drift['inputs']}", list(map(_drift_row, drift["outputs"])))
    report(arguments, document, lines)
    return 0


def _difference_row(row: dict[str, Any]) -> list[str]:
    return [f"{_SIGNS[row['change']]} {row['name']}", "; ".join(row["details"])]


def _drift_row(row: dict[str, Any]) -> list[str]:
    if row["max_error"] is None:
        return [row["name"], row["note"]]
    return [row["name"], f"largest error {row['max_error']:.3g}, among values up to {row['largest_value']:.3g}"]
