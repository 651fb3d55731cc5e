"""Deciding which nodes and tensors become FP16, without touching the model.

A forward pass finds the nodes that can compute in FP16. A backward pass then narrows a weight, an input or a node that
only prepares a value, if all that read it take FP16.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import onnx
from onnx import TensorProto

from pipeline.graph import operators
from pipeline.graph.index import GraphIndex, Node, Scope, Tensor
from pipeline.graph.initializers import OVERRIDABLE_FROM_IR
from pipeline.graph.op_groups import MEASURING, RANDOM
from pipeline.onnx_io.weights import read_array
from pipeline.steps.to_fp16 import constraints, ranges
from pipeline.steps.to_fp16.constraints import UNCHANGED, Narrowing
from pipeline.steps.to_fp16.norms import squaring_nodes
from pipeline.steps.to_fp16.ranges import Fact, Risk

OUT_OF_RANGE = "values that FP16 cannot hold"
_ASKED, _NO_FP16, _ON_SIZES = "keep_ops or keep_nodes", "no FP16 form", "arithmetic on sizes"
_SQUARES = "the squares of a normalization, which overflow FP16"
_FLOATS = (TensorProto.FLOAT, TensorProto.DOUBLE)
_CAST_FROM = (*_FLOATS, TensorProto.INT32, TensorProto.INT64)
_UNKNOWN = Fact()
_Attributes = Mapping[str, onnx.AttributeProto]


@dataclass
class Plan:
    narrowing: dict[Node, Narrowing] = field(default_factory=dict)
    reasons: dict[Node, str] = field(default_factory=dict)
    """Why a node stays FP32."""
    half: set[Tensor] = field(default_factory=set)
    """The tensors that become FLOAT16."""
    read_as_half: set[Tensor] = field(default_factory=set)
    read_as_float: set[Tensor] = field(default_factory=set)
    exact: set[Tensor] = field(default_factory=set)
    """The tensors that decide a size, so that nothing which leads to them may round."""
    out_of_range: set[Tensor] = field(default_factory=set)
    """The tensors whose values FP16 cannot hold, as far as the constants show."""
    out_of_range_constants: dict[str, None] = field(default_factory=dict)
    """The names of the constants that cause this, in order."""
    computes: set[Node] = field(default_factory=set)
    """The nodes that do more than cast, fill or prepare a constant. They are narrowed whatever reads them."""

    def decide(self, node: Node, narrowing: Narrowing, reason: str) -> None:
        """Record how a node can be narrowed. One in a function stays as it is if two calls disagree."""
        if self.narrowing.setdefault(node, narrowing) != narrowing:
            self.narrowing[node], reason = UNCHANGED, reason or "calls of different types"
        if reason:
            self.reasons.setdefault(node, reason)

    def can_be_half(self, tensor: Tensor) -> bool:
        return tensor.element_type == TensorProto.FLOAT and tensor not in self.out_of_range

    def store_as_half(self, tensor: Tensor, half: bool) -> None:
        if half:
            self.half.add(tensor)
        else:
            self.half.discard(tensor)


def make_plan(index: GraphIndex, is_kept: Callable[[onnx.NodeProto], bool], *, keep_io: bool) -> Plan:
    plan = Plan()
    _ForwardPass(plan, index, is_kept)
    for function in index.called_functions:
        _backward_pass(plan, function, keep_outputs=True, inputs_override=True)
        _follow_consumers(plan, function.inputs)
    inputs_override = index.model.ir_version >= OVERRIDABLE_FROM_IR
    _backward_pass(plan, index.main, keep_outputs=keep_io, inputs_override=inputs_override)
    if not keep_io:
        for tensor in index.main.inputs:
            if tensor.initializer is None or inputs_override:
                plan.store_as_half(tensor, plan.can_be_half(tensor) and tensor not in plan.exact)
    return plan


class _ForwardPass:
    """Finds the nodes that can compute in FP16, by following types and value ranges from the inputs on.

    A function is visited once for each call, and a node in it is narrowed only if that suits every call.
    """

    def __init__(self, plan: Plan, index: GraphIndex, is_kept: Callable[[onnx.NodeProto], bool]) -> None:
        self._plan = plan
        self._is_kept = is_kept
        self._facts: dict[Tensor, Fact] = {}
        self._squaring = squaring_nodes(index)
        self._scope(index.main, [], {}, kept=False)

    def _scope(self, scope: Scope, given: Sequence[Fact], attributes: _Attributes, kept: bool) -> list[Fact]:
        for at, tensor in enumerate(scope.inputs):
            fact = given[at] if at < len(given) else _UNKNOWN
            self._note(tensor, replace(fact, type=fact.type or tensor.element_type))
        for tensor in scope.initializers:
            assert tensor.initializer is not None
            self._note(tensor, self._constant(tensor.name, tensor.initializer))
        for node in scope.nodes:
            self._node(node, attributes, kept or self._is_kept(node.proto))
        return [self._facts.get(tensor, _UNKNOWN) for tensor in scope.outputs]

    def _note(self, tensor: Tensor, fact: Fact) -> None:
        self._facts[tensor] = fact
        if fact.risk is not Risk.NONE:
            self._plan.out_of_range.add(tensor)

    def _constant(self, name: str, tensor: TensorProto) -> Fact:
        if tensor.data_type not in _CAST_FROM:
            return Fact(tensor.data_type, constant=True)
        fact = ranges.measure(tensor.data_type, read_array(tensor))
        if fact.risk and tensor.data_type == TensorProto.FLOAT:
            self._plan.out_of_range_constants[name] = None
        return fact

    def _node(self, node: Node, attributes: _Attributes, kept: bool) -> None:
        facts = [self._facts.get(tensor, _UNKNOWN) if tensor else _UNKNOWN for tensor in node.inputs]
        if node.function:
            assert isinstance(node.function.proto, onnx.FunctionProto)
            defaults = {default.name: default for default in node.function.proto.attribute_proto}
            results = self._scope(node.function, facts, defaults | _bind(node.proto, attributes), kept)
        elif node.subgraphs:
            results = self._control_flow(node, facts, attributes, kept)
        else:
            results = self._operator(node, facts, attributes, kept)
        for tensor, fact in zip(node.outputs, results, strict=False):
            if tensor:
                self._note(tensor, fact)

    def _control_flow(self, node: Node, facts: list[Fact], attributes: _Attributes, kept: bool) -> list[Fact]:
        """What enters or leaves a subgraph keeps its type, so that branches and iterations go on agreeing."""
        given = (
            [Fact(fact.type, fact.risk, size=fact.size) for fact in facts]
            if node.standard_op in ("Loop", "Scan")
            else []
        )
        if node.standard_op == "Scan":
            given = given[len(given) - len(node.subgraphs[0].inputs) :]
        branches = [self._scope(scope, given, attributes, kept) for scope in node.subgraphs]
        if node.standard_op == "Loop":
            branches = [results[1:] for results in branches]
        elif node.standard_op not in ("If", "Scan"):
            return [Fact(tensor.element_type if tensor else 0) for tensor in node.outputs]
        return [
            Fact(max(f.type for f in each), max(f.risk for f in each), size=any(f.size for f in each))
            for each in zip(*branches, strict=False)
        ]

    def _operator(self, node: Node, facts: list[Fact], attributes: _Attributes, kept: bool) -> list[Fact]:
        own = self._from_attributes(node, attributes)
        outputs = tuple((own.type or tensor.element_type) if tensor else None for tensor in node.outputs)
        if node.schema is None:
            self._plan.decide(node, UNCHANGED, _NO_FP16 * any(fact.type == TensorProto.FLOAT for fact in facts))
            return [Fact(found or 0) for found in outputs]
        inputs = tuple(fact.type if tensor else None for tensor, fact in zip(node.inputs, facts, strict=True))
        typing = constraints.solve(node.schema, inputs, outputs)
        if node.standard_op != "Cast":  # only a Cast turns a large integer into a large float
            facts = [fact if fact.type in _FLOATS or not fact.risk else replace(fact, risk=Risk.NONE) for fact in facts]
        risks = ranges.input_risks(node.standard_op, facts)
        risk = own.risk or ranges.risk_after(node.standard_op, facts, risks)
        present = [fact for tensor, fact in zip(node.inputs, facts, strict=True) if tensor]
        constant = node.standard_op not in RANDOM and all(fact.constant for fact in present)
        size = node.standard_op in MEASURING or _gives_sizes(node.standard_op, present)
        if not constant and node.standard_op not in ("Cast", "ConstantOfShape"):
            self._plan.computes.add(node)

        if TensorProto.FLOAT not in typing.inputs + typing.outputs or node.standard_op in MEASURING:
            self._plan.decide(node, UNCHANGED, "")
        elif kept:
            self._plan.decide(node, UNCHANGED, _ASKED)
        elif own.risk or any(risks):
            self._plan.decide(node, UNCHANGED, OUT_OF_RANGE)
        elif node in self._squaring:
            self._plan.decide(node, UNCHANGED, _SQUARES)
        elif size or any(fact.size and fact.type == TensorProto.FLOAT for fact in facts):
            self._plan.decide(node, UNCHANGED, _ON_SIZES)
        elif typing.narrowing is UNCHANGED or (own.type and not _can_retype(node.proto)):
            self._plan.decide(node, UNCHANGED, _NO_FP16)
        else:
            self._plan.decide(node, typing.narrowing, "")
        if node.standard_op == "Constant":
            return [own]
        return [
            Fact(
                found,
                risk if found in _FLOATS or node.standard_op in ranges.KEEPING_VALUES else Risk.NONE,
                constant,
                size,
            )
            for found in typing.outputs
        ]

    def _from_attributes(self, node: Node, attributes: _Attributes) -> Fact:
        """The type, and for a constant the range, that the node's attributes give its result."""
        if node.standard_op not in constraints.RETYPED_BY_ATTRIBUTE:
            return _UNKNOWN
        for name, attribute in _bind(node.proto, attributes).items():
            if name == "to":
                return Fact(attribute.i)
            tensor = operators.constant_tensor(attribute) if name.startswith("value") else None
            if tensor is not None:
                return self._constant(node.proto.output[0], tensor)
            if name == "sparse_value":
                return self._constant(node.proto.output[0], attribute.sparse_tensor.values)
        return Fact(TensorProto.FLOAT) if node.standard_op == "ConstantOfShape" else _UNKNOWN


def _bind(node: onnx.NodeProto, given: _Attributes) -> dict[str, onnx.AttributeProto]:
    """The node's attributes, with the caller's values in place of references."""
    bound = {}
    for attribute in node.attribute:
        if not attribute.ref_attr_name:
            bound[attribute.name] = attribute
        elif attribute.ref_attr_name in given:
            bound[attribute.name] = onnx.AttributeProto()
            bound[attribute.name].CopyFrom(given[attribute.ref_attr_name])
            bound[attribute.name].name = attribute.name
    return bound


def _can_retype(node: onnx.NodeProto) -> bool:
    return not any(attribute.ref_attr_name or attribute.name == "sparse_value" for attribute in node.attribute)


def _gives_sizes(op_type: str, facts: Sequence[Fact]) -> bool:
    if op_type in ranges.KEEPING_VALUES:
        return facts[0].size
    return op_type != "ConstantOfShape" and any(f.size for f in facts) and all(f.size or f.constant for f in facts)


def _backward_pass(plan: Plan, scope: Scope, *, keep_outputs: bool, inputs_override: bool) -> None:
    if keep_outputs:
        plan.read_as_float.update(scope.outputs)
    else:
        plan.read_as_half.update(filter(plan.can_be_half, scope.outputs))
    for node in reversed(scope.nodes):
        for subgraph in node.subgraphs:
            _backward_pass(plan, subgraph, keep_outputs=True, inputs_override=True)
        _finish_node(plan, node)
    given = set(scope.inputs) if inputs_override else set()
    _follow_consumers(plan, (tensor for tensor in scope.initializers if tensor not in given))


def _finish_node(plan: Plan, node: Node) -> None:
    """Settle a node's narrowing once its consumers are settled, and note in which type it reads each input."""
    narrowing, results = plan.narrowing.get(node, UNCHANGED), node.results
    exact = set(constraints.size_operands(node.standard_op))
    if node.function:
        inputs, outputs = node.function.inputs, node.function.outputs
        narrowing = Narrowing(_positions(inputs, plan.half), _positions(outputs, plan.half))
        exact = set(_positions(inputs, plan.exact))
    elif narrowing.outputs and not plan.exact.isdisjoint(results):
        narrowing, plan.reasons[node], exact = UNCHANGED, _ON_SIZES, set(range(len(node.inputs)))
    elif (node not in plan.computes and not plan.read_as_float.isdisjoint(results)) or (
        node.standard_op == "Cast" and not narrowing.outputs
    ):
        narrowing = UNCHANGED
    plan.narrowing[node] = narrowing
    plan.half.update(result for at, result in enumerate(node.outputs) if result and at in narrowing.outputs)
    for at, tensor in enumerate(node.inputs):
        if tensor and node.standard_op not in MEASURING:
            (plan.read_as_half if at in narrowing.inputs else plan.read_as_float).add(tensor)
            if at in exact:
                plan.exact.add(tensor)


def _follow_consumers(plan: Plan, tensors: Iterable[Tensor]) -> None:
    for tensor in tensors:
        plan.store_as_half(tensor, tensor in plan.read_as_half and tensor not in plan.read_as_float)


def _positions(tensors: Sequence[Tensor], among: set[Tensor]) -> frozenset[int]:
    return frozenset(at for at, tensor in enumerate(tensors) if tensor in among)
