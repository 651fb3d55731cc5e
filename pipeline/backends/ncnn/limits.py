"""The uses of listed operators that pnnx seldom converts. They break no rule, since it knows some patterns of them."""

import re
from collections.abc import Iterator, Sequence

import onnx

from pipeline.backends import operator_table
from pipeline.backends.analysis import Analysis, Dependence
from pipeline.graph.index import Node, Tensor
from pipeline.util.text import shortened

COMPLAINTS = r"todo \w|not supported|unsupported|exceeds ncnn|ignore \S+ \S+ param"

_WRONG_LAYER = re.compile(r"(permute|transpose) \d+-rank tensor is not supported|slice with step \S+ is not supported")
_ONNX_NAMES = {"permute": "Transpose", "interpolate": "Resize", "upsample": "Resize", "select": "Gather"}
"""Where pnnx's word, which is PyTorch's, is not ONNX's in lower case."""
_HIGHEST_RANK = 4
_LIMITS = {
    "Gather": "indices.source=data or data.source=constant|foldable or indices.rank=0",
    "Resize": "mode=nearest or coordinate_transformation_mode=half_pixel|pytorch_half_pixel|align_corners",
    "Slice": "steps.values=1",
}


def unlikely_nodes(analysis: Analysis) -> Iterator[Node]:
    """Those past a limit, and those that read a tensor which was given more axes than a Mat has."""
    raised: set[Tensor] = set()
    for node in analysis.nodes:
        if analysis.dependence(node) < Dependence.DATA:
            continue
        reads_raised, limit = not raised.isdisjoint(node.inputs), _LIMITS.get(node.standard_op)
        if reads_raised or (limit and not operator_table.holds(limit, node, analysis)):
            yield node
        # A volume has five axes from the start, or from a Conv on, and its first is the batch.
        data = [x for x in node.inputs if analysis.dependence(x) == Dependence.DATA]
        if node.op_type != "Conv" and (reads_raised or not any(map(_is_high, data))):
            raised.update(filter(_is_high, node.results))


def wrote_wrong_layer(complaints: Sequence[str]) -> bool:
    """After these, ncnn loads the files and runs them."""
    return any(map(_WRONG_LAYER.search, complaints))


def explained(complaints: Sequence[str], model: onnx.ModelProto) -> list[str]:
    """pnnx's complaints, and the nodes that they may be about, since it calls those by names of its own."""
    words = set(re.findall(r"[a-z]+", " ".join(complaints).lower()))
    words |= {_ONNX_NAMES[word].lower() for word in words & _ONNX_NAMES.keys()}
    analysis = Analysis(model)
    named = [node for node in analysis.nodes if node.op_type.lower() in words]
    unlikely = {node.label for node in unlikely_nodes(analysis)}
    suspects = [node for node in named if node.label in unlikely or any(map(_is_high, node.results))] or named
    lines = [f"pnnx said: {line.removeprefix('| ')}" for line in complaints]
    return [*lines, f"in the ONNX model, see {shortened([node.label for node in suspects])}"] if suspects else lines


def _is_high(tensor: Tensor) -> bool:
    return (tensor.rank or 0) > _HIGHEST_RANK
