"""A second pass over the nodes where ONNX's shape inference stopped short, in one sweep.

It follows shape arithmetic, takes the branch of an If whose condition is known, and leans on what the graph declares
where nothing else helps.
"""

from collections import ChainMap
from collections.abc import Iterable, Mapping, MutableMapping

import onnx

from pipeline.graph import dataflow, declared, operators, records, shape_arithmetic
from pipeline.graph.initializers import settable_inputs
from pipeline.graph.interface import Dimension
from pipeline.onnx_io import walk
from pipeline.onnx_io.weights import Array

_UNKNOWN = onnx.TypeProto()
# Before opset 16, ONNX infers no shape for these.
_INFERRED_AS = {"GreaterOrEqual": "Greater", "LessOrEqual": "Less"}


class Refinement:
    """What is known in one graph. `types` starts as the result of ONNX's inference, and is improved in place."""

    def __init__(
        self,
        model: onnx.ModelProto,
        graph: onnx.GraphProto,
        types: MutableMapping[str, onnx.TypeProto],
        outer: "Refinement | None" = None,
    ) -> None:
        self._model = model
        self._opsets = operators.versions(model)
        self._types = types
        self._values: MutableMapping[str, Array] = ChainMap({}, outer._values) if outer else {}
        self._improved: set[str] = outer._improved if outer else set()
        overridable = settable_inputs(graph, model.ir_version)
        for tensor in graph.initializer:
            if tensor.name not in overridable and (value := shape_arithmetic.small_value(tensor)) is not None:
                self._values[tensor.name] = value

    def sweep(self, nodes: Iterable[onnx.NodeProto], hints: Mapping[str, onnx.TypeProto]) -> None:
        for node in nodes:
            outputs = [name for name in node.output[:] if name]
            if not all(declared.is_complete(self._type(name)) for name in outputs):
                self._infer(node)
                for name in outputs:
                    if name in hints:
                        self._learn(name, hints[name])
            self._evaluate(node)

    def _type(self, name: str) -> onnx.TypeProto:
        return self._types.get(name, _UNKNOWN)

    def _learn(self, name: str, found: onnx.TypeProto) -> None:
        known = self._type(name)
        if (merged := declared.merged(known, found)) != known:
            self._types[name] = merged
            self._improved.add(name)

    def _infer(self, node: onnx.NodeProto) -> None:
        standard = node.op_type if walk.is_standard(node) and node.input and node.output else ""
        if standard == "If":
            self._enter_branches(node)
            return
        reads = dataflow.reads(node)
        if standard in _INFERRED_AS or not self._improved.isdisjoint(reads):
            for name, found in self._infer_alone(node, reads).items():
                self._learn(name, found)
        if standard == "Reshape" and len(node.input) == 2 and (shape := self._reshaped(node)) is not None:
            element = self._type(node.input[0]).tensor_type.elem_type
            self._learn(node.output[0], onnx.helper.make_tensor_type_proto(element, shape))

    def _infer_alone(self, node: onnx.NodeProto, reads: list[str]) -> dict[str, onnx.TypeProto]:
        domain = walk.plain_domain(node.domain)
        operator = node.op_type if domain else _INFERRED_AS.get(node.op_type, node.op_type)
        if (schema := operators.schema(operator, domain, self._opsets.get(domain, 1))) is None:
            return {}
        known = {name: self._values[name] for name in reads if name in self._values}
        data = {n: onnx.numpy_helper.from_array(v) for n, v in known.items() if not shape_arithmetic.is_partial(v)}
        try:
            found = onnx.shape_inference.infer_node_outputs(
                schema,
                node,
                {name: self._type(name) for name in reads},
                data,
                opset_imports=self._model.opset_import[:],
                ir_version=self._model.ir_version,
            )
        except records.INFERENCE_ERRORS:
            return {}
        if vague := [result for result in found.values() if not declared.is_static(result)]:
            symbols = {axis.dim_param for name in reads for axis in declared.axes(self._type(name))}
            for result in vague:
                declared.forget_symbols(result, symbols)
        return found

    def _reshaped(self, node: onnx.NodeProto) -> list[Dimension] | None:
        """The result of a Reshape whose target is known only in part, or only in length."""
        target = self._values.get(node.input[1])
        if target is not None and target.ndim == 1:
            return shape_arithmetic.target_sizes("Reshape", target)
        match declared.shape(self._type(node.input[1])):
            case [int(rank)] if rank <= declared.LARGEST_RANK:
                return [None] * rank
        return None

    def _enter_branches(self, node: onnx.NodeProto) -> None:
        taken = shape_arithmetic.taken_branch(node, self._values.get(node.input[0]))
        results = []
        for branch in walk.subgraphs(node) if taken is None else [taken]:
            inner = Refinement(self._model, branch, ChainMap(records.recorded_types(branch), self._types), self)
            inner.sweep(branch.node, {})
            results.append([inner._type(value.name) for value in branch.output])
        for name, *alternatives in zip(node.output, *results, strict=False):
            if alternatives:
                self._learn(name, declared.common(alternatives[0], alternatives[-1]))

    def _evaluate(self, node: onnx.NodeProto) -> None:
        if len(node.output) != 1:
            return
        inputs = node.input[:]
        value = None
        if node.op_type == "Shape" and walk.is_standard(node) and inputs:
            if (shape := declared.shape(self._type(inputs[0]))) is not None:
                value = shape_arithmetic.evaluate_shape(node, shape)
        elif all(not name or name in self._values for name in inputs):
            value = shape_arithmetic.evaluate(node, [self._values[name] if name else None for name in inputs])
        if value is not None:
            self._values[node.output[0]] = value
            self._improved.add(node.output[0])
