"""One pass over the nodes in order, which reaches the fixed point because types and values advance together."""

from collections import ChainMap
from collections.abc import Iterable
from copy import deepcopy
from functools import reduce
from math import prod

import numpy as np
import onnx
from onnx import TensorProto, helper

from pipeline.graph import dataflow, declared, inference, operators, shape_arithmetic
from pipeline.graph.foldable import GROWTH_BYTES
from pipeline.graph.initializers import settable_inputs
from pipeline.graph.operators import MEASURING
from pipeline.onnx_io import walk
from pipeline.steps.fold_constants.branches import Namespace
from pipeline.steps.fold_constants.catalog import Catalog
from pipeline.steps.fold_constants.evaluator import Evaluator
from pipeline.steps.fold_constants.inference import infer, may_give_size
from pipeline.steps.fold_constants.values import INTEGERS, Swept, Value, Visit

_MOST_INPUT_BYTES = 1 << 30  # a batch travels as one protobuf message
# On integers these mean the same in every runtime, so they are done here, without a round trip to onnxruntime.
_ON_INTEGERS = {"Cast", "Concat", "Gather", "Identity", "Reshape", "Slice", "Squeeze", "Unsqueeze"}
_ON_INTEGERS |= {"Add", "Sub", "Mul", "Div", "Equal", "Not", "Where"}

_Scope = ChainMap[str, Value]
_Hints = dict[str, onnx.TypeProto]


class Sweep:
    def __init__(
        self, root: walk.Body, catalog: Catalog, evaluator: Evaluator, max_bytes: int | None, ir_version: int
    ) -> None:
        self.too_large: list[onnx.NodeProto] = []
        self.namespace = Namespace(root)
        self._catalog, self._evaluator = catalog, evaluator
        self._max_bytes, self._ir_version = max_bytes, ir_version
        self.result = self._body(root, ChainMap(), is_root=True)
        evaluator.flush()

    def _body(self, body: walk.Body, outer: _Scope, *, is_root: bool = False) -> Swept:
        swept, scope = Swept(body), outer.new_child()
        hints = {value.name: value.type for value in body.value_info}
        if isinstance(body, onnx.FunctionProto):
            scope.update({name: Value(name, onnx.TypeProto()) for name in body.input})
        else:
            hints |= {value.name: value.type for value in body.output}
            scope.update({name: Value(name, onnx.TypeProto()) for name in walk.weight_names(body)})
            for tensor in body.initializer:
                scope[tensor.name].become(tensor)
            settable = settable_inputs(body, self._ir_version)
            for given in body.input:
                if given.name in settable or not is_root:
                    # A runtime holds a model's inputs to their shapes, but a loop's may change with each turn.
                    scope[given.name] = Value(
                        given.name, _sizes_only(given.type) if is_root else declared.without_shape(given.type)
                    )
        self._nodes(body.node, swept, scope, hints)
        swept.broken &= not is_root
        swept.outputs = [_find(scope, name) for name in walk.output_names(body)]
        return swept

    def _nodes(self, nodes: Iterable[onnx.NodeProto], swept: Swept, scope: _Scope, hints: _Hints) -> None:
        for node in nodes:
            visit = Visit(node, [_find(scope, name) if name else None for name in node.input], [])
            kind = node.op_type if walk.is_standard(node) else ""
            if kind == "If" and (branch := self._taken_branch(visit)) is not None:
                merged = self.namespace.merge(node, branch)
                opaque = {name for inner in merged.node if not self._catalog.schema(inner) for name in inner.output}
                adopted = [value for value in (*merged.value_info, *merged.output) if value.name in opaque]
                swept.adopted += [value for value in adopted if value.name not in hints]
                swept.merged_branches += 1
                hints.update({value.name: value.type for value in adopted})
                self._nodes(merged.node, swept, scope, hints)
                continue
            if kind == "Range" and (squeezed := self._with_scalar_bounds(visit)):
                self._nodes(squeezed, swept, scope, hints)
                continue
            visit.outputs = [Value(name, onnx.TypeProto()) if name else None for name in node.output]
            if node.attribute and (graphs := list(walk.subgraphs(node))):
                self._control_flow(visit, graphs, scope)
            elif kind == "Constant":
                if (tensor := operators.constant_of(node)) is not None:
                    visit.written[0].become(tensor)
            elif visit.written:
                try:
                    self._infer(visit)
                except inference.INFERENCE_ERRORS:
                    swept.broken = True
                else:
                    self._fold(visit, kind)
            for value in visit.written:
                if not value.type.WhichOneof("value") and value.name in hints:
                    value.type = declared.without_shape(hints[value.name])
                scope[value.name] = value
            swept.visits.append(visit)

    def _with_scalar_bounds(self, visit: Visit) -> list[onnx.NodeProto]:
        """Runtimes take a list of one for a bound of Range. ONNX's check refuses it once the bounds are constants."""
        lists = [at for at, value in enumerate(visit.read) if declared.shape(value.type) == [1]]
        if not lists or not all(value.is_constant for value in visit.read):
            return []
        node = deepcopy(visit.node)
        for at in lists:
            node.input[at] = self.namespace.invent(f"{node.input[at]}_scalar")
        return [*(helper.make_node("Squeeze", [visit.node.input[at]], [node.input[at]]) for at in lists), node]

    def _taken_branch(self, visit: Visit) -> onnx.GraphProto | None:
        if any(value.pending for value in visit.read):
            self._evaluator.flush()
        if not visit.read or not self._is_read(visit.node):
            return None
        branch = shape_arithmetic.taken_branch(visit.node, visit.read[0].integers())
        fits = branch is not None and not branch.sparse_initializer and len(branch.output) == len(visit.node.output)
        return branch if fits else None

    def _control_flow(self, visit: Visit, graphs: list[onnx.GraphProto], scope: _Scope) -> None:
        visit.subgraphs = [self._body(graph, scope) for graph in graphs]
        if any(inner.broken for inner in visit.subgraphs):
            for name in dataflow.reads(visit.node):
                _find(scope, name).needed = True
        kind = visit.node.op_type if walk.is_standard(visit.node) else ""
        results = [inner.outputs[kind == "Loop" :] for inner in visit.subgraphs if not inner.broken]
        if kind in ("If", "Loop", "Scan") and len(results) == len(graphs):
            for value, *options in zip(visit.outputs, *results, strict=False):
                if value and all(option and option.element for option in options):
                    types = [option.type for option in options if option]
                    shared = reduce(declared.common, types)
                    value.type = (
                        shared if kind == "If" and declared.has_rank(shared) else declared.without_shape(types[0])
                    )

    def _infer(self, visit: Visit) -> None:
        found = infer(self._catalog, visit)
        waiting = any(value.pending and may_give_size(visit.node, value) for value in visit.read)
        if waiting and not all(
            value.name in found and declared.is_static(found[value.name]) for value in visit.written
        ):
            self._evaluator.flush()
            found = infer(self._catalog, visit)
        for value in visit.written:
            value.type = found.get(value.name, value.type)

    def _fold(self, visit: Visit, kind: str) -> None:
        result = visit.written[0]
        if not self._is_read(visit.node) or any(attribute.ref_attr_name for attribute in visit.node.attribute):
            return
        if (sizes := _sizes(visit, kind) if result.element in INTEGERS else None) is not None:
            result.learn_sizes(sizes)
        elif all(value.is_constant for value in visit.read) and self._catalog.is_foldable(visit.node):
            if not all(value.element for value in visit.written):
                return
            if not self._fits(visit):
                self.too_large.append(visit.node)
                return
            self._evaluator.submit(visit)
            if all(value.byte_size() is not None for value in visit.written):
                return
            self._evaluator.flush()  # only the result tells its size
        if result.tensor is not None and not self._fits(visit):
            self.too_large.append(visit.node)
            for value in visit.written:
                value.tensor = value.parked = value.sizes = None

    def _is_read(self, node: onnx.NodeProto) -> bool:
        """A node that was unused before is not ours to remove."""
        return any(self.namespace.readers[name] for name in node.output if name)

    def _fits(self, visit: Visit) -> bool:
        sizes = [value.byte_size() or 0 for value in visit.written]
        constants = {value for value in visit.read if value.is_constant}
        if sum(value.byte_size() or 0 for value in constants) > _MOST_INPUT_BYTES:
            return False
        if self._max_bytes is not None:
            return max(sizes) <= self._max_bytes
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


def _sizes(visit: Visit, kind: str) -> np.ndarray | None:
    """The node's result if it is shape arithmetic, with None for each size that is not fixed."""
    if kind in MEASURING:
        shape = declared.shape(visit.read[0].type)
        if shape is None:
            return None
        fixed = [size for size in shape if isinstance(size, int)]
        if kind == "Size":
            return np.array(prod(fixed)) if len(fixed) == len(shape) or 0 in fixed else None
        return shape_arithmetic.evaluate_shape(visit.node, declared.fixed_sizes(shape))
    if kind not in _ON_INTEGERS or any(value.integers() is None for value in visit.read):
        return None
    arrays = [value.sizes if value else None for value in visit.inputs]
    if kind == "Cast" and visit.written[0].element != TensorProto.BOOL:
        return arrays[0]
    if kind == "Slice" and any(steps is not None and steps.tolist() != [1] * len(steps) for steps in arrays[4:]):
        return None  # ONNX and NumPy clamp the ends of a backward slice differently
    return shape_arithmetic.evaluate(visit.node, arrays)
