"""Every node that a backend would meet, in subgraphs and functions too, with what is known of its tensors."""

import contextlib
from collections import ChainMap
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import IntEnum
from itertools import filterfalse

import onnx
import onnx.inliner

from pipeline.graph import inference, operators, records
from pipeline.graph.initializers import settable_inputs
from pipeline.graph.operators import MEASURING
from pipeline.onnx_io import walk

_SIZED_BY_DATA = {"Compress", "Loop", "NonMaxSuppression", "NonZero", "Unique"}
# The position from which an operator's inputs decide the size of its result.
_SIZED_BY_INPUTS = {
    **dict.fromkeys(
        ("BlackmanWindow", "ConstantOfShape", "HammingWindow", "HannWindow", "MelWeightMatrix", "Range"), 0
    ),
    **dict.fromkeys(("AffineGrid", "CenterCropPad", "Col2Im", "DFT", "Expand", "OneHot", "Pad", "Reshape", "Slice"), 1),
    **dict.fromkeys(("Split", "Squeeze", "STFT", "Tile", "TopK", "Unsqueeze", "Upsample"), 1),
    **dict.fromkeys(("MaxUnpool", "Resize"), 2),
}


class Source(IntEnum):
    """What a tensor's values depend on. Each includes those before it."""

    CONSTANTS = 0
    SHAPES = 1
    DEFAULTS = 2
    """Initializers that a caller can override."""
    DATA = 3


@dataclass(slots=True, eq=False)
class Value:
    name: str
    element: int = onnx.TensorProto.UNDEFINED
    rank: int | None = None
    source: Source = Source.DATA
    sized_by_data: bool = False
    stored: onnx.TensorProto | None = None
    """Its initializer, or the value of its Constant."""
    readers: list["Site"] = field(default_factory=list)
    is_output: bool = False
    """Of the main graph."""


@dataclass(slots=True, eq=False)
class Site:
    node: onnx.NodeProto
    operator: str
    inputs: list[Value]
    """An omitted one has no name."""
    outputs: list[Value]
    source: Source

    @property
    def label(self) -> str:
        return walk.label(self.node)

    @property
    def folds_from(self) -> Source:
        """What must be known for fold_constants to remove the node. An If gives way to its branch."""
        return self.inputs[0].source if self.operator == "If" and self.inputs else self.source


def inlined(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model with the bodies of its local functions in place of their calls, as far as ONNX can do that."""
    if model.functions:
        with contextlib.suppress(*inference.INFERENCE_ERRORS):
            return onnx.inliner.inline_local_functions(model)
    return model


def operator_nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    """All nodes but the calls of local functions."""
    return filterfalse(operators.function_calls(model), walk.nodes(model))


def is_onnx_operator(node: onnx.NodeProto) -> bool:
    """Exporters often leave a plug-in's node in the default domain, so the domain alone does not tell."""
    return walk.is_standard(node) and onnx.defs.has(node.op_type)


class Survey:
    """The nodes in order, those of a subgraph ahead of the node that holds it."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self.model = inference.infer_shapes(inlined(model))
        self.opset = walk.opset(self.model)
        self.sites: list[Site] = []
        self.weights: list[Value] = []
        self._is_call = operators.function_calls(self.model)
        self.main = self._visit(self.model.graph, ChainMap())
        """The main graph's tensors by name."""
        for function in self.model.functions:
            self._visit(walk.graph_view(function), ChainMap())
        for output in self.model.graph.output:
            self.main.setdefault(output.name, Value(output.name)).is_output = True

    def _visit(self, graph: onnx.GraphProto, outer: ChainMap[str, Value]) -> dict[str, Value]:
        types = records.recorded_types(graph)
        own = {value.name: _value(value.name, value.type) for value in graph.input}
        scope, settable = outer.new_child(own), settable_inputs(graph, self.model.ir_version)
        for tensor in (*graph.initializer, *(sparse.values for sparse in graph.sparse_initializer)):
            source = Source.DEFAULTS if tensor.name in settable else Source.CONSTANTS
            weight = own[tensor.name] = _value(tensor.name, types[tensor.name])
            weight.source, weight.stored = source, tensor
            self.weights.append(weight)
        for node in graph.node:
            inputs = [own.get(name) or scope.get(name) or _value(name, None) for name in node.input[:]]
            subgraphs = [self._visit(inner, scope) for inner in walk.subgraphs(node)] if node.attribute else []
            outputs = [_value(name, types.get(name)) for name in node.output[:] if name]
            own.update((value.name, value) for value in outputs)
            site = Site(node, node.op_type, inputs, outputs, Source.DATA if subgraphs else _source(node, inputs))
            _connect(site)
            if not self._is_call(node):
                self.sites.append(site)
        return own


def _value(name: str, known: onnx.TypeProto | None) -> Value:
    if known is None:
        return Value(name, source=Source.DATA if name else Source.CONSTANTS)
    tensor = known.tensor_type
    return Value(name, tensor.elem_type, len(tensor.shape.dim) if tensor.HasField("shape") else None)


def _source(node: onnx.NodeProto, inputs: list[Value]) -> Source:
    source = max((value.source for value in inputs), default=Source.CONSTANTS)
    if node.op_type in MEASURING and inputs and not inputs[0].sized_by_data:
        source = min(source, Source.SHAPES)
    if source < Source.DATA and (node.op_type in operators.RANDOM or not is_onnx_operator(node)):
        return Source.DATA
    return source


def _connect(site: Site) -> None:
    first = 1 if site.operator.startswith("Reduce") else _SIZED_BY_INPUTS.get(site.operator, len(site.inputs))
    sizes = site.inputs[first:]
    sized_by_data = site.source == Source.DATA and (
        site.operator in _SIZED_BY_DATA
        or any(value.sized_by_data for value in site.inputs)
        or any(value.source == Source.DATA for value in sizes)
    )
    for value in site.inputs:
        value.readers.append(site)
    for value in site.outputs:
        value.source, value.sized_by_data = site.source, sized_by_data
        if site.operator == "Constant" and site.source == Source.CONSTANTS:
            value.stored = operators.constant_of(site.node)
        elif site.operator == "Cast" and not value.element:  # inference does not reach into a function
            value.element = walk.int_attribute(site.node, "to")
