"""Show a model's inputs, outputs, opsets, operators and weights, or find names in it.

No weights are read, so a large model takes no longer than a small one.
"""

import argparse
from pathlib import Path
from typing import Any

from pipeline.cli.output import add_json_option, report, section, table
from pipeline.util.text import quoted, shape_text
from pipeline.util.units import size_text

EXAMPLE = """
zoomake inspect model.onnx
zoomake inspect model.onnx '/head/*'
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help="an .onnx or .onnxtxt file")
    parser.add_argument(
        "globs", nargs="*", metavar="GLOB", help="list the nodes and tensors that match; a plain word may be any part"
    )
    add_json_option(parser)


def run(arguments: argparse.Namespace) -> int:
    from pipeline.onnx_io.reader import read_model
    from pipeline.workbench.summary import search, summarize

    model = read_model(arguments.file)
    if arguments.globs:
        found = search(model, arguments.globs)
        report(
            arguments,
            {**found},
            _found_lines(found) or [f"no node or tensor has a name like {quoted(arguments.globs, ' or ')}"],
        )
    else:
        summary = summarize(model, arguments.file)
        report(arguments, summary, _summary_lines(summary))
    return 0


def _summary_lines(summary: dict[str, Any]) -> list[str]:
    weights = summary["weights"]
    facts = {
        "file": f"{summary['file']}, {size_text(summary['bytes'])}",
        "external data": ", ".join(map(str, summary["external_data"])),
        "producer": summary["producer"],
        "IR version": summary["ir_version"],
        "opsets": ", ".join(f"{domain} {version}" for domain, version in summary["opsets"].items()),
        "functions": ", ".join(summary["functions"]),
        "metadata": ", ".join(summary["metadata"]),
        "overridable weights": summary["overridable_inputs"],
    }
    operators = sorted(summary["operators"].items(), key=lambda item: -item[1])
    types = [[name, _totals(totals)] for name, totals in weights["types"].items()]
    return [
        *table([[name, value] for name, value in facts.items() if value]),
        *section("inputs", list(map(_typed, summary["inputs"]))),
        *section("outputs", list(map(_typed, summary["outputs"]))),
        *section(f"operators, in {summary['nodes']} nodes", operators),
        *section(f"weights: {_totals(weights)}", types),
        *section("largest weights", [[*_typed(each), size_text(each["bytes"])] for each in weights["largest"]]),
    ]


def _found_lines(found: dict[str, list[dict[str, Any]]]) -> list[str]:
    def place(each: dict[str, Any]) -> str:
        return f"in {each['graph']}" if each["graph"] else ""

    nodes = [
        [node["name"], node["operator"], f"{_listed(node['inputs'])} -> {_listed(node['outputs'])} {place(node)}"]
        for node in found["nodes"]
    ]
    tensors = [[*_typed(tensor), f"{tensor['origin']} {place(tensor)}"] for tensor in found["tensors"]]
    return [*section("nodes", nodes), *section("tensors", tensors)][1:]


def _typed(value: dict[str, Any]) -> list[str]:
    return [value["name"], value["type"], shape_text(value["shape"])]


def _listed(items: list[object]) -> str:
    return f"[{', '.join(map(str, items))}]"


def _totals(totals: dict[str, int]) -> str:
    return f"{size_text(totals['bytes'])}, {totals['values']:,} values in {totals['tensors']:,} tensors"
