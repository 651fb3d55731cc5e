"""Constant propagation: which tensors are constant, and their values. It changes nothing in the model.

One pass over the nodes in order is enough, because types and values advance together.
"""

from collections import ChainMap
from collections.abc import Callable, Iterable
from copy import deepcopy
from dataclasses import dataclass
from functools import reduce
from math import prod

import numpy as np
import onnx
from onnx import TensorProto, helper

from pipeline.graph import dataflow, declared, inference, operators, shape_arithmetic
from pipeline.graph.folding.branches import Namespace
from pipeline.graph.folding.evaluator import Evaluator
from pipeline.graph.folding.opset import Opset
from pipeline.graph.folding.shapes import infer, may_give_size
from pipeline.graph.folding.values import INTEGERS, BodyState, NodeState, Value
from pipeline.graph.initializers import settable_inputs
from pipeline.graph.op_groups import MEASURING, RESHAPING
from pipeline.onnx_io import walk

GROWTH_BYTES = 1 << 20
"""The size that a result may have, however small its inputs are."""
_MOST_INPUT_BYTES = 1 << 30  # a batch travels as one protobuf message
# On integers these mean the same in every runtime, so they are done here, without a round trip to onnxruntime.
_ON_INTEGERS = (RESHAPING - {"Flatten"}) | {"Cast", "Concat", "Gather", "Slice"}
_ON_INTEGERS |= {"Add", "Sub", "Mul", "Div", "Equal", "Not", "Where"}

_Scope = ChainMap[str, Value]
_Hints = dict[str, onnx.TypeProto]


@dataclass(frozen=True)
class Options:
    max_bytes: int | None = None
    """The largest result. Without it: `GROWTH_BYTES`, or as much as the constants that the result replaces."""
    exclude: Callable[[onnx.NodeProto], bool] = lambda node: False
    fold_unread: bool = False
    """Whether to fold nodes whose results nothing reads, too."""


class Propagation:
    """The pass over the main graph or one function, with the graphs inside it."""

    def __init__(self, root: walk.Body, opset: Opset, evaluator: Evaluator, options: Options, ir_version: int) -> None:
        self.too_large: list[onnx.NodeProto] = []
        self.invalid: list[onnx.NodeProto] = []
        """The nodes whose inputs are constant, and do not fit their operator."""
        self.namespace = Namespace(root)
        self.opset, self.evaluator = opset, evaluator
        self._options, self._ir_version = options, ir_version
        self.result = self._body(root, ChainMap(), is_root=True)
        evaluator.flush()

    def _body(self, body: walk.Body, outer: _Scope, *, is_root: bool = False) -> BodyState:
        body_state, scope = BodyState(body), outer.new_child()
        hints = {value.name: value.type for value in body.value_info}
        if isinstance(body, onnx.FunctionProto):
            scope.update({name: Value(name, onnx.TypeProto()) for name in body.input})
        else:
            hints |= {value.name: value.type for value in body.output}
            scope.update({name: Value(name, onnx.TypeProto()) for name in walk.weight_names(body)})
            for tensor in body.initializer:
                scope[tensor.name].set_tensor(tensor)
            settable = settable_inputs(body, self._ir_version)
            for given in body.input:
                if given.name in settable or not is_root:
                    # A runtime holds a model's inputs to their shapes, but a loop's may change with each turn.
                    scope[given.name] = Value(
                        given.name, _sizes_only(given.type) if is_root else declared.without_shape(given.type)
                    )
        self._nodes(body.node, body_state, scope, hints)
        body_state.invalid &= not is_root
        body_state.outputs = [_find(scope, name) for name in walk.output_names(body)]
        return body_state

    def _nodes(self, nodes: Iterable[onnx.NodeProto], body_state: BodyState, scope: _Scope, hints: _Hints) -> None:
        for node in nodes:
            state = NodeState(node, [_find(scope, name) if name else None for name in node.input], [])
            kind = node.op_type if walk.is_standard(node) else ""
            if kind == "If" and (branch := self._taken_branch(state)) is not None:
                merged = self.namespace.merge(node, branch)
                opaque = {name for inner in merged.node if not self.opset.schema(inner) for name in inner.output}
                from_branches = [value for value in (*merged.value_info, *merged.output) if value.name in opaque]
                body_state.from_branches += [value for value in from_branches if value.name not in hints]
                body_state.merged_branches += 1
                hints.update({value.name: value.type for value in from_branches})
                self._nodes(merged.node, body_state, scope, hints)
                continue
            if kind == "Range" and (squeezed := self._with_scalar_bounds(state)):
                self._nodes(squeezed, body_state, scope, hints)
                continue
            state.outputs = [Value(name, onnx.TypeProto()) if name else None for name in node.output]
            if node.attribute and (graphs := list(walk.subgraphs(node))):
                self._control_flow(state, graphs, scope)
            elif kind == "Constant":
                if (tensor := operators.constant_of(node)) is not None:
                    state.written[0].set_tensor(tensor)
            elif state.written:
                try:
                    self._infer(state)
                except inference.INFERENCE_ERRORS:
                    body_state.invalid = True
                    if all(value.is_constant for value in state.read) and self._may_remove(node):
                        self.invalid.append(node)
                else:
                    self._fold(state, kind)
            for value in state.written:
                if not value.type.WhichOneof("value") and value.name in hints:
                    value.type = declared.without_shape(hints[value.name])
                scope[value.name] = value
            body_state.nodes.append(state)

    def _with_scalar_bounds(self, state: NodeState) -> list[onnx.NodeProto]:
        """Runtimes take a list of one for a bound of Range. ONNX's check refuses it once the bounds are constants."""
        lists = [at for at, value in enumerate(state.read) if declared.shape(value.type) == [1]]
        if not lists or not all(value.is_constant for value in state.read):
            return []
        node = deepcopy(state.node)
        for at in lists:
            node.input[at] = self.namespace.new_name(f"{node.input[at]}_scalar")
        return [*(helper.make_node("Squeeze", [state.node.input[at]], [node.input[at]]) for at in lists), node]

    def _taken_branch(self, state: NodeState) -> onnx.GraphProto | None:
        if any(value.pending for value in state.read):
            self.evaluator.flush()
        if not state.read or not self._may_remove(state.node):
            return None
        branch = shape_arithmetic.taken_branch(state.node, state.read[0].integers())
        fits = branch is not None and not branch.sparse_initializer and len(branch.output) == len(state.node.output)
        return branch if fits else None

    def _control_flow(self, state: NodeState, graphs: list[onnx.GraphProto], scope: _Scope) -> None:
        state.subgraphs = [self._body(graph, scope) for graph in graphs]
        if any(inner.invalid for inner in state.subgraphs):
            for name in dataflow.reads(state.node):
                _find(scope, name).needed = True
        kind = state.node.op_type if walk.is_standard(state.node) else ""
        results = [inner.outputs[kind == "Loop" :] for inner in state.subgraphs if not inner.invalid]
        if kind in ("If", "Loop", "Scan") and len(results) == len(graphs):
            for value, *options in zip(state.outputs, *results, strict=False):
                if value and all(option and option.element for option in options):
                    types = [option.type for option in options if option]
                    shared = reduce(declared.common, types)
                    value.type = (
                        shared if kind == "If" and declared.has_rank(shared) else declared.without_shape(types[0])
                    )

    def _infer(self, state: NodeState) -> None:
        found = infer(self.opset, state)
        waiting = any(value.pending and may_give_size(state.node, value) for value in state.read)
        if waiting and not all(
            value.name in found and declared.is_static(found[value.name]) for value in state.written
        ):
            self.evaluator.flush()
            found = infer(self.opset, state)
        for value in state.written:
            value.type = found.get(value.name, value.type)

    def _fold(self, state: NodeState, kind: str) -> None:
        result = state.written[0]
        if not self._may_remove(state.node) or any(attribute.ref_attr_name for attribute in state.node.attribute):
            return
        if (sizes := _sizes(state, kind) if result.element in INTEGERS else None) is not None:
            result.set_sizes(sizes)
        elif all(value.is_constant for value in state.read) and self.opset.is_foldable(state.node):
            if not all(value.element for value in state.written):
                return
            if not self._fits(state):
                self.too_large.append(state.node)
                return
            self.evaluator.submit(state)
            if all(value.byte_size() is not None for value in state.written):
                return
            self.evaluator.flush()  # only the result tells its size
        if result.tensor is not None and not self._fits(state):
            self.too_large.append(state.node)
            for value in state.written:
                value.tensor = value.spilled = value.sizes = None

    def _may_remove(self, node: onnx.NodeProto) -> bool:
        is_read = any(self.namespace.readers[name] for name in node.output if name)
        return (is_read or self._options.fold_unread) and not self._options.exclude(node)

    def _fits(self, state: NodeState) -> bool:
        sizes = [value.byte_size() or 0 for value in state.written]
        constants = {value for value in state.read if value.is_constant}
        if sum(value.byte_size() or 0 for value in constants) > _MOST_INPUT_BYTES:
            return False
        if self._options.max_bytes is not None:
            return max(sizes) <= self._options.max_bytes
        freed = sum(value.byte_size() or 0 for value in constants if self.namespace.readers[value.name] == 1)
        return sum(sizes) <= max(GROWTH_BYTES, freed)


def _find(scope: _Scope, name: str) -> Value:
    return scope.maps[0].get(name) or scope.get(name) or Value(name, onnx.TypeProto())


def _sizes_only(given: onnx.TypeProto) -> onnx.TypeProto:
    """An input's type with its fixed sizes alone. The shapes inside sequences bind no caller."""
    shape = declared.shape(given)
    if shape is None:
        return declared.without_shape(given)
    sizes = declared.fixed_sizes(shape)
    return helper.make_tensor_type_proto(given.tensor_type.elem_type, sizes)


def _sizes(state: NodeState, kind: str) -> np.ndarray | None:
    """The node's result if it is shape arithmetic, with None for each size that is not fixed."""
    if kind in MEASURING:
        shape = declared.shape(state.read[0].type)
        if shape is None:
            return None
        fixed = [size for size in shape if isinstance(size, int)]
        if kind == "Size":
            return np.array(prod(fixed)) if len(fixed) == len(shape) or 0 in fixed else None
        return shape_arithmetic.evaluate_shape(state.node, declared.fixed_sizes(shape))
    if kind not in _ON_INTEGERS or any(value.integers() is None for value in state.read):
        return None
    arrays = [value.sizes if value else None for value in state.inputs]
    if kind == "Cast" and state.written[0].element != TensorProto.BOOL:
        return arrays[0]
    if kind == "Slice" and any(steps is not None and steps.tolist() != [1] * len(steps) for steps in arrays[4:]):
        return None  # ONNX and NumPy clamp the ends of a backward slice differently
    return shape_arithmetic.evaluate(state.node, arrays)
