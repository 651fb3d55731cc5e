"""The forward pass: which nodes can compute in FP16."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import onnx
from onnx import TensorProto

from pipeline.graph import operators
from pipeline.graph.operators import MEASURING
from pipeline.onnx_io.weights import read_array
from pipeline.steps.to_fp16 import constraints, ranges
from pipeline.steps.to_fp16.ranges import Fact, Risk
from pipeline.steps.to_fp16.wiring import UNCHANGED, Body, Narrowing, Op, Tensor, Wiring

OUT_OF_RANGE = "values that FP16 cannot hold"
_ASKED, _NO_FP16, ON_SIZES = "keep_ops or keep_nodes", "no FP16 form", "arithmetic on sizes"
_FLOATS = (TensorProto.FLOAT, TensorProto.DOUBLE)
_CAST_FROM = (*_FLOATS, TensorProto.INT32, TensorProto.INT64)
_UNKNOWN = Fact()
_Attributes = Mapping[str, onnx.AttributeProto]


class Survey:
    """Follows types and ranges through the model. A function is visited for each call, and must suit them all."""

    def __init__(self, wiring: Wiring, is_kept: Callable[[onnx.NodeProto], bool]) -> None:
        self.unfit: dict[str, None] = {}
        """The constants that FP16 cannot hold."""
        self._is_kept = is_kept
        self._facts: dict[Tensor, Fact] = {}
        self._body(wiring.main, [], {}, kept=False)

    def _body(self, body: Body, given: Sequence[Fact], attributes: _Attributes, kept: bool) -> list[Fact]:
        for at, tensor in enumerate(body.inputs):
            fact = given[at] if at < len(given) else _UNKNOWN
            self._note(tensor, replace(fact, type=fact.type or tensor.declared))
        for tensor in body.weights:
            assert tensor.weight is not None
            self._note(tensor, self._constant(tensor.name, tensor.weight))
        for op in body.ops:
            self._op(op, attributes, kept or self._is_kept(op.node))
        return [self._facts.get(tensor, _UNKNOWN) for tensor in body.outputs]

    def _note(self, tensor: Tensor, fact: Fact) -> None:
        self._facts[tensor] = fact
        tensor.fits &= fact.risk is Risk.NONE

    def _constant(self, name: str, tensor: TensorProto) -> Fact:
        if tensor.data_type not in _CAST_FROM:
            return Fact(tensor.data_type, constant=True)
        fact = ranges.measure(tensor.data_type, read_array(tensor))
        if fact.risk and tensor.data_type == TensorProto.FLOAT:
            self.unfit[name] = None
        return fact

    def _op(self, op: Op, attributes: _Attributes, kept: bool) -> None:
        facts = [self._facts.get(tensor, _UNKNOWN) if tensor else _UNKNOWN for tensor in op.inputs]
        if op.callee:
            assert isinstance(op.callee.proto, onnx.FunctionProto)
            defaults = {default.name: default for default in op.callee.proto.attribute_proto}
            results = self._body(op.callee, facts, defaults | _bind(op.node, attributes), kept)
        elif op.bodies:
            results = self._control_flow(op, facts, attributes, kept)
        else:
            results = self._plain(op, facts, attributes, kept)
        for tensor, fact in zip(op.outputs, results, strict=False):
            if tensor:
                self._note(tensor, fact)

    def _control_flow(self, op: Op, facts: list[Fact], attributes: _Attributes, kept: bool) -> list[Fact]:
        """What enters or leaves a subgraph keeps its type, so that branches and iterations go on agreeing."""
        given = [Fact(fact.type, fact.risk, size=fact.size) for fact in facts] if op.kind in ("Loop", "Scan") else []
        if op.kind == "Scan":
            given = given[len(given) - len(op.bodies[0].inputs) :]
        branches = [self._body(body, given, attributes, kept) for body in op.bodies]
        if op.kind == "Loop":
            branches = [results[1:] for results in branches]
        elif op.kind not in ("If", "Scan"):
            return [Fact(tensor.declared if tensor else 0) for tensor in op.outputs]
        return [
            Fact(max(f.type for f in each), max(f.risk for f in each), size=any(f.size for f in each))
            for each in zip(*branches, strict=False)
        ]

    def _plain(self, op: Op, facts: list[Fact], attributes: _Attributes, kept: bool) -> list[Fact]:
        own = self._from_attributes(op, attributes)
        outputs = tuple((own.type or tensor.declared) if tensor else None for tensor in op.outputs)
        if op.schema is None:
            _settle(op, UNCHANGED, _NO_FP16 * any(fact.type == TensorProto.FLOAT for fact in facts))
            return [Fact(found or 0) for found in outputs]
        inputs = tuple(fact.type if tensor else None for tensor, fact in zip(op.inputs, facts, strict=True))
        typing = constraints.solve(op.schema, inputs, outputs)
        if op.kind != "Cast":  # only a Cast turns a large integer into a large float
            facts = [fact if fact.type in _FLOATS or not fact.risk else replace(fact, risk=Risk.NONE) for fact in facts]
        risks = ranges.felt_risks(op.kind, facts)
        risk = own.risk or ranges.risk_after(op.kind, facts, risks)
        present = [fact for tensor, fact in zip(op.inputs, facts, strict=True) if tensor]
        constant = op.kind not in operators.RANDOM and all(fact.constant for fact in present)
        size = op.kind in MEASURING or _gives_sizes(op.kind, present)
        op.follows_readers &= constant or op.kind in ("Cast", "ConstantOfShape")

        if TensorProto.FLOAT not in typing.inputs + typing.outputs or op.kind in MEASURING:
            _settle(op, UNCHANGED, "")
        elif kept:
            _settle(op, UNCHANGED, _ASKED)
        elif own.risk or any(risks):
            _settle(op, UNCHANGED, OUT_OF_RANGE)
        elif size or any(fact.size and fact.type == TensorProto.FLOAT for fact in facts):
            _settle(op, UNCHANGED, ON_SIZES)
        elif typing.narrowing is UNCHANGED or (own.type and not _can_retype(op.node)):
            _settle(op, UNCHANGED, _NO_FP16)
        else:
            _settle(op, typing.narrowing, "")
        if op.kind == "Constant":
            return [own]
        return [
            Fact(found, risk if found in _FLOATS or op.kind in ranges.MOVING else Risk.NONE, constant, size)
            for found in typing.outputs
        ]

    def _from_attributes(self, op: Op, attributes: _Attributes) -> Fact:
        """The type, and for a constant the range, that the node's attributes give its result."""
        if op.kind not in constraints.RETYPED_BY_ATTRIBUTE:
            return _UNKNOWN
        for name, attribute in _bind(op.node, attributes).items():
            if name == "to":
                return Fact(attribute.i)
            tensor = operators.constant_tensor(attribute) if name.startswith("value") else None
            if tensor is not None:
                return self._constant(op.node.output[0], tensor)
            if name == "sparse_value":
                return self._constant(op.node.output[0], attribute.sparse_tensor.values)
        return Fact(TensorProto.FLOAT) if op.kind == "ConstantOfShape" else _UNKNOWN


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


def _gives_sizes(kind: str, facts: Sequence[Fact]) -> bool:
    if kind in ranges.MOVING:
        return facts[0].size
    return kind != "ConstantOfShape" and any(f.size for f in facts) and all(f.size or f.constant for f in facts)


def _settle(op: Op, narrowing: Narrowing, reason: str) -> None:
    if op.narrowing is None or op.narrowing == narrowing:
        op.narrowing, op.reason = narrowing, op.reason or reason
    else:
        op.narrowing, op.reason = UNCHANGED, op.reason or reason or "calls of different types"
