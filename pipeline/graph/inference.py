"""Shape inference. Every call of ONNX's own goes through this module.

Real exports record shapes that were true only of the input that they were traced with. `infer_shapes` is ONNX's
inference, told which of those records to ignore. `infer_types` gives the best answer for a few tensors: it also follows
shape arithmetic, and believes a record only where inference finds nothing and no record contradicts it.
"""

from collections import ChainMap
from collections.abc import Hashable, Iterable, Mapping, MutableMapping, Sequence
from contextlib import suppress
from copy import deepcopy
from typing import Literal

import onnx

from pipeline.graph import dataflow, declared, operators, shape_arithmetic, value_info
from pipeline.graph.initializers import settable_inputs, withhold_defaults
from pipeline.graph.interface import Dimension
from pipeline.onnx_io import walk
from pipeline.onnx_io.weights import Array

INFERENCE_ERRORS = (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, RuntimeError, ValueError)

_UNKNOWN = onnx.TypeProto()
# Before opset 16, ONNX infers no shape for these.
_INFERRED_AS = {"GreaterOrEqual": "Greater", "LessOrEqual": "Less"}
_UNNAMED = "\x01"
"""Starts the symbol that an unnamed axis of an input bears during inference."""


def infer_shapes(
    model: onnx.ModelProto, *, ignore: Literal["sizes", "shapes", "value_info"] | None = None, data_prop: bool = False
) -> onnx.ModelProto:
    """The model with what ONNX infers added to its `value_info`, or with nothing added if inference fails.

    `ignore` says what to forget first of the inner tensors and the outputs: their "sizes", their "shapes" with the
    ranks, or the sizes and every entry of "value_info" that can be inferred again. With any of them the result is a
    copy, and an initializer that a caller can override is not taken for a constant.
    """
    defaults = []
    if ignore:
        model = deepcopy(model)
        defaults = withhold_defaults(model)
        for body in walk.bodies(model) if ignore == "sizes" else walk.graphs(model.graph):
            if ignore == "value_info":
                value_info.drop_inferable(model, body)
            value_info.forget_recorded_sizes(body)
            if ignore == "shapes" and isinstance(body, onnx.GraphProto):
                for value in (*body.value_info, *body.output):
                    declared.forget_shape(value.type)
    with suppress(*INFERENCE_ERRORS):
        model = onnx.shape_inference.infer_shapes(model, data_prop=data_prop)
    model.graph.initializer.extend(defaults)
    return model


def strict_error(model: onnx.ModelProto | bytes) -> str:
    """What strict inference objects to in the model's types and shapes. Empty if they are consistent."""
    try:
        onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
    except INFERENCE_ERRORS as error:
        return str(error).strip() or type(error).__name__
    return ""


def infer_node(
    schema: onnx.defs.OpSchema,
    node: onnx.NodeProto,
    types: dict[str, onnx.TypeProto],
    constants: dict[str, onnx.TensorProto],
    opsets: Sequence[onnx.OperatorSetIdProto],
    ir_version: int = onnx.IR_VERSION,
) -> dict[str, onnx.TypeProto]:
    """The types of one node's outputs. Raises one of `INFERENCE_ERRORS` if its inputs do not fit the operator."""
    return onnx.shape_inference.infer_node_outputs(
        schema, node, types, constants, opset_imports=list(opsets), ir_version=ir_version
    )


def infer_body(model: onnx.ModelProto) -> dict[str, onnx.TypeProto]:
    """The types of the main graph's inner tensors. Unlike `infer_shapes`, it raises one of `INFERENCE_ERRORS`."""
    return {value.name: value.type for value in onnx.shape_inference.infer_shapes(model).graph.value_info}


def infer_types(model: onnx.ModelProto, tensors: Iterable[str], also: Iterable[str] = ()) -> dict[str, onnx.TypeProto]:
    """The best type that can be found for each of these tensors of the main graph. It may be empty or lack a rank.

    The result also has the tensors `also`, with whatever type was found for them on the way.
    """
    tensors = list(tensors)
    wanted = dict.fromkeys([*tensors, *also])
    bare = _without_recorded_shapes(model)
    symbols = {
        axis.dim_param for value in (*bare.graph.input, *bare.graph.value_info) for axis in declared.axes(value.type)
    }
    bare = infer_shapes(bare, data_prop=True)
    types = value_info.recorded_types(bare.graph, only=wanted)
    for found in types.values():
        declared.forget_symbols(found, symbols)
    if vague := [name for name in tensors if name not in types or not declared.is_complete(types[name])]:
        types = _refined(bare, model.graph, vague, symbols)

    results = {name: types.get(name, onnx.TypeProto()) for name in wanted}
    for found in results.values():
        for axis in declared.axes(found):
            if axis.dim_param.startswith(_UNNAMED):
                declared.set_axis(axis, None)
    return results


def _refined(
    inferred: onnx.ModelProto, original: onnx.GraphProto, vague: list[str], symbols: set[str]
) -> dict[str, onnx.TypeProto]:
    main = inferred.graph
    for graph in walk.graphs(main):
        for value in (*graph.value_info, *graph.output):
            declared.forget_symbols(value.type, symbols)
    types = value_info.recorded_types(main)
    _NodeInference(inferred, main, types).run(dataflow.upstream(main, vague), _credible_hints(original, types))
    return types


def _without_recorded_shapes(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy that declares only its inputs and the results of operators that ONNX does not know."""
    bare = deepcopy(model)
    main = bare.graph
    opaque = value_info.opaque_outputs(model, main)
    hints = value_info.hints(model.graph) if opaque else {}
    del main.value_info[:], main.output[:]
    withhold_defaults(bare, but=(value.name for value in main.input if not declared.has_rank(value.type)))
    for name in sorted(opaque & hints.keys()):
        main.value_info.add(name=name, type=hints[name])
    for index, value in enumerate(main.input):
        for position, axis in enumerate(declared.axes(value.type)):
            if not axis.dim_param and not declared.is_fixed(axis):
                axis.dim_param = f"{_UNNAMED}{index}.{position}"
    for graph in walk.graphs(main)[1:]:
        value_info.drop_inferable(model, graph)
        for value in graph.output:
            declared.forget_sizes(value.type)
    return bare


def _credible_hints(graph: onnx.GraphProto, inferred: Mapping[str, onnx.TypeProto]) -> dict[str, onnx.TypeProto]:
    hints = value_info.hints(graph)
    if any(name in inferred and declared.contradicts(inferred[name], hint) for name, hint in hints.items()):
        outputs = {value.name for value in graph.output}
        for name, hint in hints.items():
            if name not in outputs:
                declared.forget_sizes(hint)
    return hints


class _NodeInference:
    """A second pass over one graph's nodes, for where ONNX's inference stopped short. It improves `types` in place.

    It follows shape arithmetic, takes the branch of an If whose condition is known, and falls back on declared types.
    """

    def __init__(
        self,
        model: onnx.ModelProto,
        graph: onnx.GraphProto,
        types: MutableMapping[str, onnx.TypeProto],
        outer: "_NodeInference | None" = None,
    ) -> None:
        self._model = model
        self._opsets = operators.versions(model)
        self._types = types
        self._values: MutableMapping[str, Array] = ChainMap({}, outer._values) if outer else {}
        self._improved: set[str] = outer._improved if outer else set()
        self._answers: dict[Hashable, list[bytes | None]] = {}
        overridable = settable_inputs(graph, model.ir_version)
        for tensor in graph.initializer:
            if tensor.name not in overridable and (value := shape_arithmetic.small_value(tensor)) is not None:
                self._values[tensor.name] = value

    def run(self, nodes: Iterable[onnx.NodeProto], hints: Mapping[str, onnx.TypeProto]) -> None:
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
            for name, found in self._infer_once(node, reads).items():
                self._learn(name, found)
        if standard == "Reshape" and len(node.input) == 2 and (shape := self._reshaped(node)) is not None:
            element = self._type(node.input[0]).tensor_type.elem_type
            self._learn(node.output[0], onnx.helper.make_tensor_type_proto(element, shape))

    def _infer_once(self, node: onnx.NodeProto, reads: list[str]) -> dict[str, onnx.TypeProto]:
        """A model's layers repeat, so most nodes differ from an earlier one only in their names."""
        values = (self._values.get(name) for name in reads)
        outputs = node.output[:]
        question = (
            (node.domain, node.op_type),
            (tuple(map(bool, node.input[:])), tuple(map(bool, outputs))),
            tuple(attribute.SerializeToString() for attribute in node.attribute[:]),
            tuple(self._type(name).SerializeToString() for name in reads),
            tuple(value if value is None else (value.dtype, value.shape, repr(value.tolist())) for value in values),
        )
        if question not in self._answers:
            found = self._infer_alone(node, reads)
            self._answers[question] = [found[name].SerializeToString() if name in found else None for name in outputs]
            return found
        answers = zip(outputs, self._answers[question], strict=True)
        return {name: onnx.TypeProto.FromString(answer) for name, answer in answers if answer is not None}

    def _infer_alone(self, node: onnx.NodeProto, reads: list[str]) -> dict[str, onnx.TypeProto]:
        domain = walk.plain_domain(node.domain)
        operator = node.op_type if domain else _INFERRED_AS.get(node.op_type, node.op_type)
        if (schema := operators.schema(operator, domain, self._opsets.get(domain, 1))) is None:
            return {}
        known = {name: self._values[name] for name in reads if name in self._values}
        data = {n: onnx.numpy_helper.from_array(v) for n, v in known.items() if not shape_arithmetic.is_partial(v)}
        try:
            types = {name: self._type(name) for name in reads}
            found = infer_node(schema, node, types, data, self._model.opset_import, self._model.ir_version)
        except INFERENCE_ERRORS:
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
            inner = _NodeInference(self._model, branch, ChainMap(value_info.recorded_types(branch), self._types), self)
            inner.run(branch.node, {})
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
