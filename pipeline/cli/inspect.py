"""Show a model's inputs, outputs, opsets, operators and weights, or find names in it.

No weights are read, so a large model takes no longer than a small one.
"""

import argparse
import fnmatch
import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx

from pipeline.cli.common.output import report, section, table
from pipeline.graph import dataflow, value_info
from pipeline.graph.elements import element_name
from pipeline.graph.interface import describe, describe_value, fed_inputs
from pipeline.onnx_io import tensor_refs, walk
from pipeline.onnx_io.external import external_tensors
from pipeline.onnx_io.reader import read_model
from pipeline.util.text import quoted, readable, shape_text
from pipeline.util.units import size_text

EXAMPLE = """
zoomake inspect model.onnx
zoomake inspect model.onnx '/head/*'
"""


_LARGEST_SHOWN = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help="an .onnx or .onnxtxt file")
    parser.add_argument(
        "globs", nargs="*", metavar="GLOB", help="list the nodes and tensors that match; a plain word may be any part"
    )


def run(arguments: argparse.Namespace) -> int:
    model = read_model(arguments.file)
    if arguments.globs:
        found = search(model, arguments.globs)
        lines = _found_lines(found) or [f"no node or tensor has a name like {quoted(arguments.globs, ' or ')}"]
        report(arguments, found, lines)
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


def summarize(model: onnx.ModelProto, path: Path) -> dict[str, Any]:
    """What a model holds, found without reading its weights. `path` is the file that it was read from."""
    interface = describe(model)
    return {
        "file": str(path),
        "bytes": path.stat().st_size,
        "ir_version": model.ir_version,
        "producer": f"{model.producer_name} {model.producer_version}".strip(),
        "metadata": {readable(entry.key): entry.value for entry in model.metadata_props},
        **interface,
        "overridable_inputs": len(model.graph.input) - len(fed_inputs(model.graph)),
        "nodes": sum(interface["operators"].values()),
        "functions": [f"{function.domain}.{function.name}" for function in model.functions],
        "weights": _weights(model),
        "external_data": list(dict.fromkeys(map(tensor_refs.location, external_tensors(model, path)))),
    }


def search(model: onnx.ModelProto, globs: Sequence[str]) -> dict[str, list[dict[str, Any]]]:
    """The nodes and tensors that a glob matches, in subgraphs and functions too. A plain word may be any part."""
    patterns = [glob if {*"*?["} & {*glob} else f"*{glob}*" for glob in globs]

    def matches(name: str) -> bool:
        return name in globs or any(fnmatch.fnmatchcase(readable(name), pattern) for pattern in patterns)

    nodes, tensors = [], []
    for body in walk.bodies(model):
        place = {"graph": "" if body is model.graph else body.name or "a subgraph"}
        nodes += [
            {"name": node.name, "operator": node.op_type, "inputs": node.input[:], "outputs": node.output[:]} | place
            for node in body.node
            if node.name and matches(node.name)
        ]
        graph = walk.graph_view(body)
        found = dict.fromkeys(filter(matches, dataflow.defined(graph)))
        types = value_info.recorded_types(graph, found)
        writers = {name: walk.label(node) for node in graph.node for name in node.output if name in found}
        weights = set(walk.weight_names(graph))
        for name in found:
            told = describe_value(onnx.ValueInfoProto(type=types.get(name)))
            origin = writers.get(name) or ("a weight" if name in weights else "an input")
            tensors.append(told | {"name": name, "origin": origin} | place)
    return {"nodes": nodes, "tensors": tensors}


def _weights(model: onnx.ModelProto) -> dict[str, Any]:
    tensors = [*walk.tensors(model), *(sparse.values for sparse in walk.sparse_tensors(model))]
    by_type: dict[str, Counter[str]] = {}
    for tensor in tensors:
        totals = by_type.setdefault(element_name(tensor.data_type), Counter())
        totals.update(tensors=1, values=math.prod(tensor.dims), bytes=_size(tensor))
    largest = sorted(tensors, key=_size, reverse=True)[:_LARGEST_SHOWN]
    return {
        **{total: sum(totals[total] for totals in by_type.values()) for total in ("tensors", "values", "bytes")},
        "types": dict(sorted(by_type.items(), key=lambda item: -item[1]["bytes"])),
        "largest": [
            {"name": each.name, "type": element_name(each.data_type), "shape": each.dims[:], "bytes": _size(each)}
            for each in largest
        ],
    }


def _size(tensor: onnx.TensorProto) -> int:
    return tensor_refs.byte_size(tensor) or sum(map(len, tensor.string_data))
