"""Finding the weights to quantize, each with the layers that read it. Masks, anchors and the like must not round."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator
from dataclasses import dataclass, field

import numpy as np
import onnx
from onnx import TensorProto

from pipeline.api import Report
from pipeline.graph.builder import Insertions
from pipeline.graph.elements import FLOATS
from pipeline.graph.index import GraphIndex, Node, Scope, Tensor
from pipeline.graph.initializers import OVERRIDABLE_FROM_IR, raise_ir_version
from pipeline.graph.opsets import convert_opset
from pipeline.graph.quantization import copies
from pipeline.graph.quantization.computed_weights import store_computed
from pipeline.onnx_io import tensor_refs, walk
from pipeline.onnx_io.weights import Array, current_store, read_array
from pipeline.onnx_io.wire import FileRange
from pipeline.util.text import counted, tally

WEIGHT_AT = {"Conv": 1, "ConvTranspose": 1, "Gemm": 1, "MatMul": 1, "Gather": 0}
"""The operators that have a weight, each with the position of that input."""

DECODING = "they decode boxes"
_ASKED = "keep_nodes"
_SMALLEST_EMBEDDING = 16  # a narrower table holds anchors or coordinates
_CHUNK_ELEMENTS = 1 << 17  # a few such arrays fit the processor's cache


@dataclass(eq=False)
class WeightedLayer:
    node: Node
    scope: Scope
    transposed: bool
    """Whether it uses the stored matrix the other way round, through Transpose nodes or a Gemm's `transB`."""

    @property
    def is_embedding(self) -> bool:
        return self.node.op_type == "Gather"

    @property
    def channel_axis(self) -> int:
        """The axis of the stored matrix or kernel that has an entry for each output channel, or for each token."""
        return int((self.node.op_type in ("ConvTranspose", "Gemm", "MatMul")) != self.transposed)


@dataclass(eq=False)
class Weight:
    tensor: Tensor
    stored: TensorProto
    scope: Scope
    layers: list[WeightedLayer] = field(default_factory=list)
    has_other_readers: bool = False

    @property
    def name(self) -> str:
        return self.tensor.name

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.stored.dims)

    @property
    def dtype(self) -> np.dtype[np.generic]:
        return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(self.stored.data_type))

    def chunks(self, multiple: int = 1) -> Iterator[tuple[slice, Array]]:
        """The values in FP32, a multiple of `multiple` rows at a time, so that no large weight is ever held whole."""
        count, *rest = self.shape
        step = max(_CHUNK_ELEMENTS // (math.prod(rest) * multiple), 1) * multiple
        row_bytes = math.prod(rest) * self.dtype.itemsize
        whole = current_store().locate(self.stored) if tensor_refs.is_lazy(self.stored) else read_array(self.stored)
        for start in range(0, count, step):
            rows = slice(start, min(start + step, count))
            if isinstance(whole, FileRange):
                span = FileRange(whole.path, whole.offset + start * row_bytes, (rows.stop - start) * row_bytes)
                values = np.frombuffer(tensor_refs.read_range(span), self.dtype).reshape(-1, *rest)
            else:
                values = whole[rows]
            yield rows, values.astype(np.float32, copy=False)


@dataclass(frozen=True)
class Rules:
    """What one kind of quantization can take."""

    operators: Collection[str]
    types: Collection[int]
    opset: int
    objection: Callable[[Node, bool], str] = lambda node, in_subgraph: ""
    """Why a layer has to stay as it is, if it has to."""


class Selection:
    """The weights that can be quantized, and the layers that are left out, by reason."""

    def __init__(self, model: onnx.ModelProto, rules: Rules, is_kept: Callable[[onnx.NodeProto], bool]) -> None:
        self.main = GraphIndex(model).main
        self.skipped: dict[str, list[str]] = defaultdict(list)
        self.computed: dict[Tensor, tuple[Node, bool]] = {}
        """What nodes compute where a layer has its weight, each with that layer and whether it is transposed."""
        self._rules, self._is_kept = rules, is_kept
        scopes = list(self.main.nested())
        self._homes = {tensor: scope for scope in scopes for tensor in scope.tensors.values()}
        self._outputs = {tensor for scope in scopes for tensor in scope.outputs}
        kept = [node for node in self.main.all_nodes() if is_kept(node.proto)]
        kept += [inner for node in kept for subgraph in node.subgraphs for inner in subgraph.all_nodes()]
        self._kept = {_origin(tensor)[0] for node in kept for tensor in node.inputs}
        found: dict[Tensor, Weight] = {}
        for scope in scopes:
            for node in scope.nodes:
                self._consider(node, scope, found)
        self.weights = [weight for weight in found.values() if self._can_round(weight)]
        for weight in self.weights:
            weight.has_other_readers = self._is_read(weight.tensor, {layer.node for layer in weight.layers})
        for inner in (inner for function in model.functions for inner in walk.nodes_in(function)):
            if inner.op_type in rules.operators and inner.op_type != "Gather":
                self.skipped["inside a function"].append(inner.op_type)

    @property
    def layers(self) -> list[WeightedLayer]:
        return [layer for weight in self.weights for layer in weight.layers]

    def _consider(self, node: Node, scope: Scope, found: dict[Tensor, Weight]) -> None:
        if node.standard_op not in self._rules.operators:
            return
        tensor, transposed = _origin(node.inputs[WEIGHT_AT[node.op_type]])
        stored = tensor.constant or tensor.initializer
        if stored is None and tensor not in self._kept:
            self.computed[tensor] = node, transposed
        if stored is None or not _is_weight(node, stored, transposed):
            return
        if reason := self._objection(tensor, stored) or self._rules.objection(node, scope is not self.main):
            self.skipped[reason].append(node.op_type)
            return
        weight = found.setdefault(tensor, Weight(tensor, stored, self._homes[tensor]))
        weight.layers.append(WeightedLayer(node, scope, transposed != bool(walk.int_attribute(node.proto, "transB"))))

    def _objection(self, tensor: Tensor, stored: TensorProto) -> str:
        if tensor in self._kept:
            return _ASKED
        if tensor.is_overridable:
            return "their weights are also inputs; put fold_constants with freeze_inputs = true first"
        if stored.data_type not in self._rules.types:
            doubles = " with doubles = true" if stored.data_type == TensorProto.DOUBLE else ""
            return f"their weights are not FP32; put to_fp32{doubles} first"
        return ""

    def _can_round(self, weight: Weight) -> bool:
        """Rounding may take a value past the largest of its type, so those near it count as infinite."""
        limit = float(np.finfo(np.float16 if weight.dtype == np.float16 else np.float32).max) / 4
        if all(-limit < values.min() and values.max() < limit for _, values in weight.chunks()):
            return True
        self.skipped["their weights hold NaN, infinity or a value near it"] += [x.node.op_type for x in weight.layers]
        return False

    def _is_read(self, tensor: Tensor, besides: set[Node]) -> bool:
        """Whether anything needs `tensor`, except these layers as their weight."""
        if tensor in self._outputs or not tensor.consumers:
            return True
        for node in tensor.consumers:
            if node in besides:
                if node.inputs.count(tensor) > 1 or node.inputs[WEIGHT_AT[node.op_type]] is not tensor:
                    return True
            elif node.standard_op not in ("Identity", "Transpose") or self._is_read(node.outputs[0], besides):
                return True
        return False


def select(model: onnx.ModelProto, rules: Rules, is_kept: Callable[[onnx.NodeProto], bool]) -> tuple[Selection, Report]:
    """Choose the weights, store each of them once, and raise the opset. The report says so, and what is left out."""
    selection, report = Selection(model, rules, is_kept), Report()
    folded = _store_computed(model, selection)
    if folded:
        selection = Selection(model, rules, is_kept)
    for reason, operators in selection.skipped.items():
        report.declined.append(f"{tally(operators)}: {reason}")
        if reason not in (_ASKED, DECODING):
            report.warnings.append(f"not quantized: {report.declined[-1]}")
    if not selection.weights:
        return selection, report
    report.changed.append(f"quantized {tally(layer.node.op_type for layer in selection.layers)}")
    raise_ir_version(model, OVERRIDABLE_FROM_IR)
    if folded:
        report.changed.append(f"computed {counted(folded, 'weight')} ahead of time")
    if tied := _tie_copies(selection):
        report.changed.append(f"dropped {counted(tied, 'weight')} that the model held twice")
        selection = Selection(model, rules, is_kept)
    if walk.opset(model) < rules.opset:
        report.changed.append(f"raised the opset from {walk.opset(model)} to {rules.opset}")
        report.warnings += convert_opset(model, rules.opset)[1]
        selection = Selection(model, rules, is_kept)
    return selection, report


def _store_computed(model: onnx.ModelProto, selection: Selection) -> int:
    def is_weight(tensor: Tensor, value: TensorProto) -> bool:
        node, transposed = selection.computed[tensor]
        return _is_weight(node, value, transposed)

    return store_computed(model, selection.main, selection.computed, is_weight)


def _tie_copies(selection: Selection) -> int:
    """Derive each matrix from an equal one, as exporters write a tied embedding twice. Returns how many there were."""
    insertions, count = Insertions(selection.main), 0
    originals: dict[Hashable, list[Weight]] = defaultdict(list)
    matrices = (weight for weight in selection.weights if len(weight.shape) == 2)
    for weight in sorted(matrices, key=lambda each: not any(layer.is_embedding for layer in each.layers)):
        alike = originals[copies.fingerprint(weight.stored)]
        for original in alike:
            # Only this way round do the layers of both want their scales along one axis.
            transposed = weight.layers[0].channel_axis != original.layers[0].channel_axis
            is_visible = original.scope in (selection.main, weight.scope)
            if is_visible and copies.is_copy(weight.stored, original.stored, transposed=transposed):
                operator = "Transpose" if transposed else "Identity"
                builder = insertions.redefine(weight.scope, weight.name)
                builder.add(operator, original.name, output=weight.name, perm=[1, 0] if transposed else None)
                count += 1
                break
        else:
            alike += [weight] if weight.tensor.initializer else []  # a Constant may stand after the copy's readers
    if count:
        insertions.finish()
    return count


def _origin(tensor: Tensor) -> tuple[Tensor, bool]:
    """The tensor behind any Identity and Transpose nodes, and whether they leave a matrix transposed."""
    transposed = False
    while (node := tensor.producer) and node.standard_op in ("Identity", "Transpose"):
        if node.op_type == "Transpose":
            order = next((attribute.ints[:] for attribute in node.proto.attribute), [1, 0])
            if len(order) != 2:
                break
            transposed ^= order == [1, 0]
        tensor = node.inputs[0]
    return tensor, transposed


def _is_weight(node: Node, stored: TensorProto, transposed: bool) -> bool:
    rank = len(stored.dims)
    if stored.data_type not in FLOATS or rank < 2 or 0 in stored.dims or (transposed and rank > 2):
        return False
    if node.op_type != "Gather":
        return True
    by_rows = rank == 2 and not walk.int_attribute(node.proto, "axis")
    return by_rows and stored.dims[0 if transposed else 1] >= _SMALLEST_EMBEDDING and tensor_refs.is_large(stored)
