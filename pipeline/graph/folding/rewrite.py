"""Putting the constants that propagation found in the place of their nodes, in a `ModelProto`."""

import onnx
from onnx import TensorProto

from pipeline.graph import dataflow, declared, fields
from pipeline.graph.builder import constant_node
from pipeline.graph.fields import replace_all
from pipeline.graph.folding.evaluator import Evaluator
from pipeline.graph.folding.values import BodyState, NodeState, Value
from pipeline.graph.initializers import OVERRIDABLE_FROM_IR
from pipeline.graph.interface import shape_of
from pipeline.onnx_io import walk

_ANY_CONSTANT_FROM = 9
_EARLY_CONSTANTS = (TensorProto.FLOAT16, TensorProto.FLOAT, TensorProto.DOUBLE)


class Rewrite:
    def __init__(self, model: onnx.ModelProto, root: BodyState, evaluator: Evaluator, opset: int) -> None:
        self.folded: list[str] = []
        """The operator of each node that was removed."""
        self._evaluator, self._opset = evaluator, opset
        self._lists_weights = model.ir_version < OVERRIDABLE_FROM_IR
        self._root = root
        self._removed: set[NodeState] = set()
        self._mark(root)
        self._apply(root)

    def _takes_initializers(self, body_state: BodyState) -> bool:
        return isinstance(body_state.body, onnx.GraphProto) and (body_state is self._root or not self._lists_weights)

    def _fits_constant_node(self, value: Value) -> bool:
        """A model of machine-learning operators alone imports no opset with a Constant."""
        return self._opset >= _ANY_CONSTANT_FROM or (self._opset > 0 and value.element in _EARLY_CONSTANTS)

    def _mark(self, body_state: BodyState) -> None:
        for value in body_state.outputs:
            value.needed = True
        anywhere = self._takes_initializers(body_state)
        for state in body_state.nodes:
            results = state.written
            if results and all(v.tensor is not None and (anywhere or self._fits_constant_node(v)) for v in results):
                self._removed.add(state)
                continue
            for value in state.read:
                value.needed = True
            for inner in state.subgraphs:
                if not inner.invalid:
                    self._mark(inner)

    def _apply(self, body_state: BodyState) -> None:
        body = body_state.body
        for inner in (inner for state in body_state.nodes for inner in state.subgraphs if not inner.invalid):
            self._apply(inner)
        # An initializer is visible from the start, where a subgraph may still use its name; and few runtimes take one
        # for an output.
        graphs = [graph for state in body_state.nodes if state.subgraphs for graph in walk.subgraphs(state.node)]
        as_nodes = {name for graph in graphs for name in (*dataflow.defined(graph), *dataflow.in_subgraphs(graph))}
        as_nodes.update(value.name for value in body_state.outputs)
        nodes = []
        for state in body_state.nodes:
            if state not in self._removed:
                nodes.append(state.node)
                continue
            if state.node.op_type != "Constant":
                self.folded.append(state.node.op_type)
            for value in (value for value in state.written if value.needed):
                if self._takes_initializers(body_state) and not (
                    value.name in as_nodes and self._fits_constant_node(value)
                ):
                    self._add_initializer(body_state, value)
                else:
                    nodes.append(state.node if state.node.op_type == "Constant" else self._constant_node(value))
        if body_state.merged_branches or not self._removed.isdisjoint(body_state.nodes):
            replace_all(body.node, nodes)
            body.value_info.extend(body_state.from_branches)
            self.folded += ["If"] * body_state.merged_branches
        self._correct_declarations(body_state)

    def _add_initializer(self, body_state: BodyState, value: Value) -> None:
        assert isinstance(body_state.body, onnx.GraphProto)
        tensor = body_state.body.initializer.add()
        self._evaluator.copy_into(tensor, value, load=False)
        tensor.name = value.name
        if self._lists_weights:
            body_state.body.input.add(name=value.name, type=value.type)

    def _constant_node(self, value: Value) -> onnx.NodeProto:
        node = constant_node(value.name, TensorProto())
        self._evaluator.copy_into(node.attribute[0].t, value, load=False)
        return node

    def _correct_declarations(self, body_state: BodyState) -> None:
        """With more constants in sight, ONNX's own inference would now trip over a stale shape."""
        found = {value.name: value.type for state in body_state.nodes for value in state.written}
        gone = {v.name for state in body_state.nodes if state in self._removed for v in state.written if not v.needed}

        def is_stale(value: onnx.ValueInfoProto) -> bool:
            return value.name in found and not declared.could_equal(declared.shape(found[value.name]), shape_of(value))

        fields.keep_only(body_state.body.value_info, lambda value: value.name not in gone and not is_stale(value))
        if isinstance(body_state.body, onnx.GraphProto):
            for value in filter(is_stale, body_state.body.output):
                sizes = declared.shape(found[value.name]) or []
                declared.set_shape(value.type, declared.fixed_sizes(sizes))
