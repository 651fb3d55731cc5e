"""Solving the type constraints of an operator's schema, to find which operands of a node may be FLOAT16."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from onnx import TensorProto
from onnx.defs import OpSchema

from pipeline.graph.elements import type_from_string
from pipeline.graph.op_groups import QDQ, RANDOM

RETYPED_BY_ATTRIBUTE = ("Cast", "Constant", "ConstantOfShape")
# Their schemas allow FLOAT16, but it would change their meaning, or onnxruntime could not load them.
_NEVER = {"BitCast", "Range", *QDQ, "QLinearMatMul", "EyeLike", *RANDOM}
_SIZES = {"Resize": (1, 2), "Upsample": (1,), "OneHot": (0, 1), "Range": (0, 1, 2), "Tile": (1, 2)}


@dataclass(frozen=True, slots=True)
class Narrowing:
    """The positions of a node's operands that become FLOAT16."""

    inputs: frozenset[int] = frozenset()
    outputs: frozenset[int] = frozenset()


UNCHANGED = Narrowing()


@dataclass(frozen=True, slots=True)
class Typing:
    """The element types of a node's operands, and which of those operands its schema lets be FLOAT16."""

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    narrowing: Narrowing


def size_operands(op_type: str) -> tuple[int, ...]:
    """The positions of the inputs that decide a size or an index, and so must not round."""
    return _SIZES.get(op_type, ())


@cache
def solve(schema: OpSchema, inputs: tuple[int | None, ...], outputs: tuple[int | None, ...]) -> Typing:
    """Complete a node's element types, and find which can be FLOAT16. A type is 0 if unknown, and None if omitted."""
    allowed = {constraint.type_param_str: constraint.allowed_type_strs for constraint in schema.type_constraints}
    read, written = _variables(schema.inputs, len(inputs)), _variables(schema.outputs, len(outputs))
    bound = {name: type_from_string(options[0]) for name, options in allowed.items() if len(options) == 1}
    bound |= {name: found for name, found in zip(written + read, outputs + inputs, strict=True) if found and name}

    def types(variables: list[str], given: Sequence[int | None]) -> tuple[int, ...]:
        found = [bound.get(name) or type_from_string(name) for name in variables]
        return tuple(0 if known is None else solved or known for solved, known in zip(found, given, strict=True))

    input_types, output_types = types(read, inputs), types(written, outputs)
    operands = zip(input_types + output_types, inputs + outputs, strict=True)
    present = {name for name, given in zip(read, inputs, strict=True) if given is not None}
    floats = {name for name in allowed if bound.get(name) == TensorProto.FLOAT}
    half = {name for name in floats if "tensor(float16)" in allowed[name]}
    half -= {read[at] for at in size_operands(schema.name) if at < len(read)}
    if schema.name not in RETYPED_BY_ATTRIBUTE and half - present:
        half = set()  # an attribute or a sequence decides that result's type
    if schema.domain or schema.name in _NEVER or any(given is not None and not found for found, given in operands):
        half = half & set(written) if schema.name == "Cast" else set()

    def positions(variables: list[str], given: Sequence[int | None]) -> frozenset[int]:
        return frozenset(at for at, name in enumerate(variables) if name in half and given[at] is not None)

    narrowing = Narrowing(positions(read, inputs), positions(written, outputs))
    return Typing(input_types, output_types, narrowing if narrowing != UNCHANGED else UNCHANGED)


def _variables(formals: Sequence[OpSchema.FormalParameter], count: int) -> list[str]:
    """The type variable at each position, or an empty name where the operands need not agree."""
    names = [formal.type_str if formal.is_homogeneous else "" for formal in formals] or [""]
    return [names[min(at, len(names) - 1)] for at in range(count)]
