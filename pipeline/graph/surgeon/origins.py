"""The `origin` of a graph, node or tensor: its proto and its state on import, from which export tells what changed."""

from dataclasses import dataclass, field
from typing import Any

import onnx
import onnx_graphsurgeon as gs

from pipeline.onnx_io.walk import Body

Stored = onnx.TensorProto | onnx.SparseTensorProto
Shape = tuple[int | str | None, ...]


@dataclass(eq=False, slots=True)
class GraphOrigin:
    proto: Body
    tensors: dict[str, "TensorOrigin"] = field(default_factory=dict)
    """By name: the tensors that the graph defines, and the outer ones that it declares."""
    opset: int = 0


@dataclass(eq=False, slots=True)
class TensorOrigin:
    name: str
    home: GraphOrigin | None
    """The graph that defines the tensor, if any does."""
    stored: Stored | None = None
    declaration: onnx.ValueInfoProto | None = None
    overridable: bool = False
    dtype: Any = None
    shape: Shape | None = None
    kind: str = "tensor_type"


@dataclass(eq=False, slots=True)
class NodeOrigin:
    proto: onnx.NodeProto
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]


def origin_of(item: object) -> Any:
    """The origin of a graph, node or tensor, or None for one that the step made."""
    return item.__dict__.get("origin")


def unread_in(graph: gs.Graph) -> list[gs.Constant]:
    """The initializers that nothing read on import, which a plain `gs.Graph` has no place for."""
    return list(vars(graph).get("unread", ()))


def is_overridable(tensor: gs.Tensor) -> bool:
    """Whether the tensor is an initializer that a caller may replace by feeding an input of its name."""
    origin = origin_of(tensor)
    return origin is not None and origin.overridable
