"""Checking a model with TensorRT-RTX, around the operators that full TensorRT has and RTX lacks.

The parser is shown the whole graph, with an input standing in for each result of a node that it cannot read. The
builder is shown only what does not depend on such a node, or on one that RTX can read but not build.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path

import onnx

from pipeline.backends import cures, loading
from pipeline.backends.analysis import Analysis, Dependence, inlined
from pipeline.backends.base import LoadResult, NodeCounts
from pipeline.backends.operator_table import read_table
from pipeline.backends.tensorrt.profile import Range
from pipeline.graph import dataflow, declared, inference
from pipeline.graph.initializers import OVERRIDABLE_FROM_IR
from pipeline.graph.operators import holding
from pipeline.onnx_io import walk
from pipeline.onnx_io.reader import read_model
from pipeline.runtimes import tensorrt
from pipeline.runtimes.refusal import Refused

NAME = "TensorRT-RTX"

_UNREADABLE = ("RoiAlign", "DeformConv")
_UNBUILDABLE = ("NonZero", "NonMaxSuppression")
_LAST_TO_READ_NONZERO = (1, 5)

Nodes = list[onnx.NodeProto]


def check(path: Path, profile: Mapping[str, Range]) -> LoadResult:
    """The verdict is `built` only if all of the model was; the figures count the main graph's nodes."""
    version = loading.call(NAME, tensorrt.version)
    reads_nonzero = tuple(map(int, version.split(".")[:2])) <= _LAST_TO_READ_NONZERO
    model = inlined(read_model(path))
    standard, extensions = (read_table(__package__, name).operators for name in ("tensorrt", "extensions"))

    def is_unreadable(node: onnx.NodeProto) -> bool:
        if node.op_type == "ScatterElements":  # full TensorRT reduces with a plug-in of its own
            return any(each.name == "reduction" and each.s != b"none" for each in node.attribute)
        if node.op_type == "NonZero":
            return not reads_nonzero
        return node.op_type in _UNREADABLE or not (node.op_type in standard or node.op_type in extensions)

    def is_unbuildable(node: onnx.NodeProto) -> bool:
        return node.op_type in _UNBUILDABLE or node.op_type in extensions or is_unreadable(node)

    attempt = _Attempt(path, model, profile)
    if not (unbuildable := Counter(node.op_type for node in walk.nodes(model) if is_unbuildable(node))):
        attempt.build(None, model.graph.node[:])
    else:
        attempt.parse_around(is_unreadable)
        attempt.build_up_to(is_unbuildable)
        which = ", ".join(f"{operator} ({count})" for operator, count in unbuildable.items())
        attempt.notes.insert(
            0,
            f"{NAME} cannot build {which}, which is no verdict on full TensorRT. So the graph was checked up to "
            f"those nodes, and around them: of {len(model.graph.node)} nodes it parsed {attempt.parsed} and built "
            f"{attempt.built}",
        )
    whole = attempt.built == len(model.graph.node) and not attempt.notes
    return LoadResult(
        "built" if whole else "parsed" if attempt.parsed or not unbuildable else "rules-only",
        f"{NAME} {version}",
        nodes=NodeCounts(len(model.graph.node), attempt.parsed, attempt.built),
        notes=attempt.notes,
    )


class _Attempt:
    """Counts the nodes that RTX has parsed and built, and notes why it went no further."""

    def __init__(self, path: Path, model: onnx.ModelProto, profile: Mapping[str, Range]) -> None:
        self.parsed = self.built = 0
        self.notes: list[str] = []
        self._path, self._model = path, model
        self._profile = {name: tuple(shapes) for name, shapes in profile.items()}

    def parse_around(self, is_unreadable: Callable[[onnx.NodeProto], bool]) -> None:
        nodes = self._model.graph.node[:]
        skipped = list(filter(holding(self._model, is_unreadable), nodes))
        if not skipped:
            self._parse(None, nodes)
            return
        results = [name for node in skipped for name in node.output if name]
        stand_ins = self._described(results, declared.has_rank)
        lost = dataflow.downstream(self._model.graph, skipped, cut={value.name for value in stand_ins})
        kept = [node for node in nodes if lost.isdisjoint(node.output)]
        try:
            self._parse(self._part(kept, stand_ins, []), kept)
        except Refused as refusal:
            if "Invalid Node" not in "".join(refusal.details):
                raise
            # The cause may be a size that a stand-in input lacks. The build that follows has no stand-ins.
            self.notes.append(f"the parser stopped beyond those nodes, perhaps for lack of them: {refusal.details[0]}")

    def build_up_to(self, is_unbuildable: Callable[[onnx.NodeProto], bool]) -> None:
        graph = self._model.graph
        lost = dataflow.downstream(graph, filter(holding(self._model, is_unbuildable), graph.node))
        beyond = [node for node in graph.node if not lost.isdisjoint(node.output)]
        wanted = {name for node in beyond for name in dataflow.reads(node)} | {value.name for value in graph.output}
        wanted -= lost
        analysis = Analysis(self._model)
        varying = {name for name, each in analysis.main.tensors.items() if analysis.dependence(each) == Dependence.DATA}
        ends = [name for node in graph.node for name in node.output if name in wanted and name in varying]
        # A quantized or uint8 tensor may be fine inside the model, and still not be fit for an output.
        narrow = (onnx.TensorProto.UNDEFINED, onnx.TensorProto.UINT8, onnx.TensorProto.INT8)
        if outputs := self._described(ends, lambda found: found.tensor_type.elem_type not in narrow):
            needed = dataflow.upstream(graph, [value.name for value in outputs])
            self.build(self._part(needed, [], outputs), needed)

    def build(self, part: bytes | None, nodes: Nodes) -> None:
        if all(value.name in self._profile for value in cures.dynamic_inputs(self._model)):
            obstacle = loading.call(NAME, tensorrt.check, self._path, part, self._profile)
        else:
            obstacle = "a dynamic input has no shape profile"
            if not self.parsed:
                self._parse(part, nodes)
        self.parsed = max(self.parsed, len(nodes))
        if obstacle:
            self.notes.append(f"no engine was built, because {obstacle}")
        else:
            self.built = len(nodes)

    def _parse(self, part: bytes | None, nodes: Nodes) -> None:
        if nodes or part is None:
            loading.call(NAME, tensorrt.check, self._path, part, None)
        self.parsed = len(nodes)

    def _described(self, tensors: list[str], is_fit: Callable[[onnx.TypeProto], bool]) -> list[onnx.ValueInfoProto]:
        types = inference.infer_types(self._model, tensors)
        fit = (name for name, found in types.items() if found.HasField("tensor_type") and is_fit(found))
        return [onnx.ValueInfoProto(name=name, type=types[name]) for name in fit]

    def _part(self, nodes: Nodes, inputs: list[onnx.ValueInfoProto], outputs: list[onnx.ValueInfoProto]) -> bytes:
        """A model of these nodes, whose large weights stay in the artifact's file."""
        graph = self._model.graph
        read = {name for node in nodes for name in dataflow.reads(node)}
        weights = set(walk.weight_names(graph))
        part = onnx.GraphProto(
            name=graph.name,
            node=nodes,
            input=[value for value in (*graph.input, *inputs) if value.name in read and value.name not in weights],
            output=outputs,
            initializer=[tensor for tensor in graph.initializer if tensor.name in read],
        )
        model = self._model
        whole = onnx.ModelProto(
            ir_version=max(model.ir_version, OVERRIDABLE_FROM_IR),
            opset_import=model.opset_import,
            functions=model.functions,
            graph=part,
        )
        return whole.SerializeToString()
