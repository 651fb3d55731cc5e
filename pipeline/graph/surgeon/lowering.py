"""How a rule of the `lower` step is declared and written, whether it is built in or a plug-in's."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from pipeline.errors import BuildError, Declined
from pipeline.graph.elements import FLOATS, onnx_type
from pipeline.graph.surgeon.editor import Editor
from pipeline.graph.surgeon.lookup import is_op, writer
from pipeline.onnx_io.weights import Array

Function = TypeVar("Function", bound=Callable[..., Any])
Value = Any
"""A tensor, or an array for a constant."""

ANY_OPERATOR = "*"


class NotApplicable(Declined):
    """A general rule is not meant for this node, which is no reason worth reporting."""


@dataclass(frozen=True)
class Rule:
    function: Callable[["Rewriter", gs.Node], Any]
    operators: tuple[str, ...]
    keeps_operator: bool
    name: str


def lowering(*operators: str, keeps_operator: bool = False) -> Callable[[Function], Function]:
    """Declare a rule for these operators. One of another domain has that in front, as in "com.microsoft.Gelu".

    The function takes a `Rewriter` and the node. It adds nodes and returns what stands for the node's output, or a
    list with an entry for each output, or raises `Declined`. It changes no existing node. `keeps_operator` marks a rule
    that only turns an unusual use of the operator into the usual one.
    """
    if not operators or not all(isinstance(name, str) for name in operators):
        raise BuildError("a rule must name its operators", fix='write @toolkit.lowering("Softsign")')

    def mark(marked: Function) -> Function:
        marked.__dict__["zoomake_rule"] = Rule(marked, operators, keeps_operator, marked.__name__)
        return marked

    return mark


def rules_in(namespace: Mapping[str, object]) -> list[Rule]:
    """The rules among a module's variables, in their order."""
    found = (getattr(candidate, "zoomake_rule", None) for candidate in namespace.values())
    return [each for each in found if isinstance(each, Rule)]


@dataclass(frozen=True)
class LoweringSettings:
    """What the runner tells `lower` of the zoo. Steps lie below the backends, and cannot look it up."""

    rules: Sequence[Rule] = ()
    """Those of the plug-ins."""
    refused_nodes: Callable[[onnx.ModelProto], set[str]] = lambda model: set()
    """The labels of the nodes that break the backend's rules."""
    highest_opset: int | None = None


_settings: ContextVar[LoweringSettings | None] = ContextVar("lowering", default=None)


@contextmanager
def within(settings: LoweringSettings) -> Iterator[None]:
    token = _settings.set(settings)
    try:
        yield
    finally:
        _settings.reset(token)


def current_settings() -> LoweringSettings | None:
    return _settings.get()


class Rewriter(Editor):
    """An `Editor` whose look-ups decline where the answer is not known. `edit.Mul(x, 2)` is `edit.add("Mul", x, 2)`."""

    def __init__(self, graph: gs.Graph) -> None:
        super().__init__(graph)
        self.narrowings: dict[int, gs.Node] = {}
        """The Casts that `narrow` added, by identity."""
        self.copies: dict[int, gs.Node] = {}
        """Added nodes that only repeat those of a subgraph, by identity. They bring in nothing new."""
        self._shared: dict[tuple[int, int], tuple[object, Sequence[gs.Tensor]]] = {}

    def __getattr__(self, op: str) -> Callable[..., gs.Variable]:
        if not op[0].isupper():
            raise AttributeError(op)
        return partial(self.add, op)

    def type_of(self, value: Value) -> np.dtype[Any]:
        dtype = self.dtype(value) if isinstance(value, gs.Tensor) else np.asarray(value).dtype
        if not isinstance(dtype, np.dtype):
            raise Declined(f'the type of "{value.name}" is not known')
        return dtype

    def is_float(self, value: Value) -> bool:
        return onnx_type(self.type_of(value)) in FLOATS

    def rank(self, value: Value) -> int:
        return len(self._axes(value))

    def size(self, value: Value, axis: int) -> int:
        size = self._axes(value)[axis]
        if not isinstance(size, int):
            raise Declined(f'axis {axis} of "{value.name}" has no fixed size')
        return size

    def sizes(self, value: Value) -> list[int]:
        return [self.size(value, axis) for axis in range(self.rank(value))]

    def fixed(self, node: gs.Node, name: str, default: Any = None) -> Any:
        """The values of an input or attribute as an array, or None if it is omitted. Declines unless they are fixed."""
        argument = self.argument(node, name, default)
        if (values := self.constant(argument)) is None and argument is not None:
            raise Declined(f"its {name} is not a constant")
        return values

    def like(self, value: Value, numbers: Any) -> Array:
        """The numbers in the type of `value`."""
        return np.asarray(numbers).astype(self.type_of(value))

    def cast(self, value: Value, dtype: Any) -> Value:
        """A Cast, unless the type is right already or the value is a constant."""
        if self.type_of(value) == dtype:
            return value
        values = self.constant(value) if np.dtype(dtype).isbuiltin == 1 else None  # NumPy rounds its own types alike
        return self.Cast(value, to=onnx_type(dtype)) if values is None else values.astype(dtype)

    def reshape(self, value: Value, shape: Sequence[int]) -> Value:
        if self._axes(value) == list(shape):
            return value
        if 0 in shape:
            raise Declined("a tensor is empty")
        values = self.constant(value)
        return self.Reshape(value, np.array(shape, np.int64)) if values is None else values.reshape(shape)

    def transpose(self, value: Value, order: Sequence[int]) -> Value:
        if list(order) == sorted(order):
            return value
        values = self.constant(value)
        return self.Transpose(value, perm=list(order)) if values is None else values.transpose(order)

    def slice(self, value: Value, axis: int, start: int, end: int, step: int = 1) -> gs.Variable:
        return self.Slice(value, start, end, axis, step if step != 1 else None)

    def concat(self, values: Sequence[Value], axis: int) -> Value:
        return self.Concat(*values, axis=axis) if len(values) > 1 else values[0]

    def stack(self, values: Sequence[Value], axis: int) -> Value:
        return self.concat([self.Unsqueeze(value, axis) for value in values], axis)

    def shared(self, key: object, make: Callable[[], Sequence[gs.Tensor]]) -> Sequence[gs.Tensor]:
        """The tensors that `make` gives, made once for each `key` object in each graph."""
        _, tensors = self._shared.get((id(key), id(self.scope)), (None, ()))
        if not tensors or not all(isinstance(each, gs.Constant) or each.inputs for each in tensors):  # since removed
            tensors = make()
            self._shared[id(key), id(self.scope)] = key, tensors
        return tensors

    def repeat(self, node: gs.Node, inputs: Sequence[gs.Tensor]) -> list[gs.Variable]:
        """Add a copy of a node that reads these inputs, and return its outputs."""
        outputs = [gs.Variable(each.name and self.fresh_name(each.name)) for each in node.outputs]
        copy = gs.Node(node.op, self.fresh_name(node.name or node.op), dict(node.attrs), inputs, outputs, node.domain)
        self.scope.nodes.append(copy)
        self._added[id(copy)], self.copies[id(copy)] = (copy, self.scope), copy
        return outputs

    def widen(self, value: Value) -> Value:
        """Integers of 8 or 16 bits as float32, which holds them exactly. It undoes `narrow`."""
        source = writer(value) if isinstance(value, gs.Tensor) else None
        if source is not None and id(source) in self.narrowings and is_op(source, "Cast"):
            return source.inputs[0]
        return self.cast(value, np.float32)

    def narrow(self, value: Value, dtype: Any) -> gs.Variable:
        """Whole numbers that `dtype` holds, in that type. Its readers are lowered too, so it seldom stays.

        They are float32, or int64 for uint32.
        """
        result = self.Cast(value, to=onnx_type(dtype))
        self.narrowings[id(writer(result))] = writer(result)
        return result

    def _axes(self, value: Value) -> list[Any]:
        shape = self.shape(value) if isinstance(value, gs.Tensor) else list(np.shape(value))
        if shape is None:
            raise Declined(f'the rank of "{value.name}" is not known')
        return shape
