"""What a model file holds, read without its weights."""

import fnmatch
import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx

from pipeline.graph import dataflow, records
from pipeline.graph.elements import element_name
from pipeline.graph.interface import describe, describe_value, fed_inputs
from pipeline.onnx_io import tensor_refs, walk
from pipeline.onnx_io.external import external_tensors
from pipeline.util.text import readable

_LARGEST_SHOWN = 5


def summarize(model: onnx.ModelProto, path: Path) -> dict[str, Any]:
    """`model` is as it was read from `path`."""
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
        types = records.recorded_types(graph, found)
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
