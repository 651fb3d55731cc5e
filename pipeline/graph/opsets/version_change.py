"""A node at a version where its operator changes, with what is known of its inputs."""

from collections import ChainMap
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import onnx
from onnx import helper, numpy_helper
from onnx.defs import OpSchema

from pipeline.errors import Declined
from pipeline.graph import declared, operators
from pipeline.graph.builder import Builder, constant_node
from pipeline.graph.interface import Dimension
from pipeline.graph.names import FreshNames
from pipeline.onnx_io import tensor_refs, walk
from pipeline.onnx_io.weights import Array


@dataclass(frozen=True)
class Scope:
    """The constants and types that a graph can see, its outer graphs' included."""

    fresh: FreshNames
    constants: ChainMap[str, onnx.TensorProto | None]
    types: ChainMap[str, onnx.TypeProto]

    def enter(self, constants: dict[str, onnx.TensorProto | None], types: dict[str, onnx.TypeProto]) -> "Scope":
        return replace(self, constants=self.constants.new_child(constants), types=self.types.new_child(types))


@dataclass(frozen=True, slots=True)
class VersionChange:
    node: onnx.NodeProto
    origin: str
    """The operator that the model had in its place, before any conversion."""
    scope: Scope
    start: int
    end: int
    """One above or below `start`."""
    old: OpSchema
    new: OpSchema | None
    builder: Builder
    """The nodes that replace this one. While it has none, the node stays."""

    @staticmethod
    def first(node: onnx.NodeProto, origin: str, scope: Scope, at: int, target: int) -> "VersionChange | None":
        """The first change to the node's operator on the way from opset `at` to `target`."""
        change = _next_change(node.op_type, at, target) if walk.is_standard(node) else None
        return None if change is None else VersionChange(node, origin, scope, *change, Builder(scope.fresh))

    def input(self, position: int) -> str:
        return self.node.input[position] if position < len(self.node.input) else ""

    def type(self, position: int = 0) -> onnx.TypeProto:
        return self.scope.types.get(self.input(position)) or onnx.TypeProto()

    def shape(self) -> list[Dimension]:
        if (shape := declared.shape(self.type())) is None:
            raise Declined(f'that takes the rank of "{self.input(0)}", which is unknown')
        return shape

    def value(self, position: int) -> Array | None:
        """An input's values, if it is a small constant."""
        tensor = self.scope.constants.get(self.input(position))
        return None if tensor is None or tensor_refs.is_lazy(tensor) else numpy_helper.to_array(tensor)

    def attribute(self, name: str) -> Any:
        """The attribute's value, or else its default, or else None."""
        given = next((attribute for attribute in self.node.attribute if attribute.name == name), None)
        if given is None:
            return default_of(self.old, name)
        if given.ref_attr_name:
            raise Declined(f'its "{name}" is set by the callers of its function')
        return helper.get_attribute_value(given)

    def rewrite(self, inputs: list[str] | None = None, **attributes: Any) -> onnx.NodeProto:
        """Add a copy of the node with these inputs and attributes, and return it. None removes an attribute."""
        copy = deepcopy(self.node)
        if inputs is not None:
            copy.input[:] = inputs
        del copy.attribute[:]
        copy.attribute.extend(attribute for attribute in self.node.attribute if attribute.name not in attributes)
        copy.attribute.extend(helper.make_attribute(*item) for item in attributes.items() if item[1] is not None)
        self.builder.nodes.append(copy)
        return copy

    def fresh(self, role: str) -> str:
        return self.scope.fresh.take(f"{next(filter(None, self.node.output), self.node.op_type)}_{role}")

    def constant(self, role: str, value: Array) -> str:
        name, tensor = self.fresh(role), numpy_helper.from_array(value)
        self.builder.nodes.append(constant_node(name, tensor))
        self.scope.constants[name] = tensor
        return name


def default_of(schema: OpSchema, name: str) -> Any:
    default = operators.attribute_defaults(schema).get(name)
    return helper.get_attribute_value(default) if default else None


@cache
def _next_change(op_type: str, at: int, target: int) -> tuple[int, int, OpSchema, OpSchema | None] | None:
    old = operators.schema(op_type, "", at)
    direction = 1 if target > at else -1
    for start in range(at, target, direction) if old else ():
        new = operators.schema(op_type, "", start + direction)
        if old and (new is None or new.since_version != old.since_version):
            return start, start + direction, old, new
    return None
