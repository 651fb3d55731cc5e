"""Putting the constants that a sweep found in the place of their nodes."""

import onnx
from onnx import TensorProto, helper

from pipeline.graph import dataflow, declared, fields
from pipeline.graph.fields import replace_all
from pipeline.graph.initializers import OVERRIDABLE_FROM_IR
from pipeline.graph.interface import shape_of
from pipeline.onnx_io import walk
from pipeline.steps.fold_constants.evaluator import Evaluator
from pipeline.steps.fold_constants.values import Swept, Value, Visit

_ANY_CONSTANT_FROM = 9
_EARLY_CONSTANTS = (TensorProto.FLOAT16, TensorProto.FLOAT, TensorProto.DOUBLE)


class Rewrite:
    def __init__(self, model: onnx.ModelProto, root: Swept, evaluator: Evaluator, opset: int) -> None:
        self.folded: list[str] = []
        """The operator of each node that went."""
        self._evaluator, self._opset = evaluator, opset
        self._lists_weights = model.ir_version < OVERRIDABLE_FROM_IR
        self._root = root
        self._going: set[Visit] = set()
        self._mark(root)
        self._apply(root)

    def _takes_initializers(self, swept: Swept) -> bool:
        return isinstance(swept.body, onnx.GraphProto) and (swept is self._root or not self._lists_weights)

    def _fits_constant_node(self, value: Value) -> bool:
        """A model of machine-learning operators alone imports no opset with a Constant."""
        return self._opset >= _ANY_CONSTANT_FROM or (self._opset > 0 and value.element in _EARLY_CONSTANTS)

    def _mark(self, swept: Swept) -> None:
        for value in swept.outputs:
            value.needed = True
        anywhere = self._takes_initializers(swept)
        for visit in swept.visits:
            results = visit.written
            if results and all(v.tensor is not None and (anywhere or self._fits_constant_node(v)) for v in results):
                self._going.add(visit)
                continue
            for value in visit.read:
                value.needed = True
            for inner in visit.subgraphs:
                if not inner.broken:
                    self._mark(inner)

    def _apply(self, swept: Swept) -> None:
        body = swept.body
        for inner in (inner for visit in swept.visits for inner in visit.subgraphs if not inner.broken):
            self._apply(inner)
        # An initializer is visible from the start, where a subgraph may still use its name; and few runtimes take one
        # for an output.
        graphs = [graph for visit in swept.visits if visit.subgraphs for graph in walk.subgraphs(visit.node)]
        as_nodes = {name for graph in graphs for name in (*dataflow.defined(graph), *dataflow.in_subgraphs(graph))}
        as_nodes.update(value.name for value in swept.outputs)
        nodes = []
        for visit in swept.visits:
            if visit not in self._going:
                nodes.append(visit.node)
                continue
            if visit.node.op_type != "Constant":
                self.folded.append(visit.node.op_type)
            for value in (value for value in visit.written if value.needed):
                if self._takes_initializers(swept) and not (value.name in as_nodes and self._fits_constant_node(value)):
                    self._add_initializer(swept, value)
                else:
                    nodes.append(visit.node if visit.node.op_type == "Constant" else self._constant_node(value))
        if swept.merged_branches or not self._going.isdisjoint(swept.visits):
            replace_all(body.node, nodes)
            body.value_info.extend(swept.adopted)
            self.folded += ["If"] * swept.merged_branches
        self._correct_declarations(swept)

    def _add_initializer(self, swept: Swept, value: Value) -> None:
        assert isinstance(swept.body, onnx.GraphProto)
        tensor = swept.body.initializer.add()
        self._evaluator.copy_into(tensor, value, load=False)
        tensor.name = value.name
        if self._lists_weights:
            swept.body.input.add(name=value.name, type=value.type)

    def _constant_node(self, value: Value) -> onnx.NodeProto:
        node = helper.make_node("Constant", [], [value.name], value=TensorProto())
        self._evaluator.copy_into(node.attribute[0].t, value, load=False)
        return node

    def _correct_declarations(self, swept: Swept) -> None:
        """With more constants in sight, ONNX's own inference would now trip over a stale shape."""
        found = {value.name: value.type for visit in swept.visits for value in visit.written}
        gone = {v.name for visit in swept.visits if visit in self._going for v in visit.written if not v.needed}

        def is_stale(value: onnx.ValueInfoProto) -> bool:
            return value.name in found and not declared.could_equal(declared.shape(found[value.name]), shape_of(value))

        fields.keep_only(swept.body.value_info, lambda value: value.name not in gone and not is_stale(value))
        if isinstance(swept.body, onnx.GraphProto):
            for value in filter(is_stale, swept.body.output):
                sizes = declared.shape(found[value.name]) or []
                declared.set_shape(value.type, declared.fixed_sizes(sizes))
