"""What constant propagation knows of each tensor, node and graph."""

from dataclasses import dataclass, field

import onnx
from onnx import TensorProto, helper, numpy_helper

from pipeline.graph import declared, shape_arithmetic
from pipeline.onnx_io import tensor_refs, walk
from pipeline.onnx_io.weights import Array


@dataclass(eq=False, slots=True)
class Value:
    name: str
    type: onnx.TypeProto
    """Worked out from the model's inputs, never taken from `value_info`."""
    tensor: TensorProto | None = None
    """Its value, if it is a constant. The tensor's own name means nothing."""
    spilled: tuple[int, int] | None = None
    """The offset and length of the bytes of `tensor` in the evaluator's scratch file, if they are large."""
    sizes: Array | None = None
    """A short list of integers, perhaps known only in part."""
    pending: bool = False
    """It is a constant that has yet to be computed."""
    needed: bool = False
    """A node that is not folded reads it, so it must be stored in the model."""

    @property
    def is_constant(self) -> bool:
        return self.pending or self.tensor is not None

    @property
    def element(self) -> int:
        return self.type.tensor_type.elem_type

    def set_tensor(self, tensor: TensorProto) -> "Value":
        self.tensor, self.type = tensor, helper.make_tensor_type_proto(tensor.data_type, tensor.dims[:])
        return self

    def set_sizes(self, sizes: Array) -> None:
        self.sizes = sizes
        if not shape_arithmetic.is_partial(sizes):
            self.sizes = sizes.astype(helper.tensor_dtype_to_np_dtype(self.element))
            self.set_tensor(numpy_helper.from_array(self.sizes))

    def integers(self) -> Array | None:
        if self.sizes is None and self.tensor is not None and not self.spilled and self.element in INTEGERS:
            self.sizes = shape_arithmetic.small_value(self.tensor)
        return self.sizes

    def byte_size(self) -> int | None:
        """None while the shape is not known."""
        if self.element == TensorProto.STRING:
            return None if self.tensor is None else sum(len(text) + 1 for text in self.tensor.string_data)
        if not self.element or not declared.is_static(self.type):
            return None
        return tensor_refs.packed_size((axis.dim_value for axis in declared.axes(self.type)), self.element)


INTEGERS = (TensorProto.INT32, TensorProto.INT64, TensorProto.BOOL)


@dataclass(eq=False, slots=True)
class NodeState:
    """A node, with what is known of its inputs and outputs. None stands for an omitted one."""

    node: onnx.NodeProto
    inputs: list[Value | None]
    outputs: list[Value | None]
    subgraphs: list["BodyState"] = field(default_factory=list)

    @property
    def read(self) -> list[Value]:
        return [value for value in self.inputs if value]

    @property
    def written(self) -> list[Value]:
        return [value for value in self.outputs if value]


@dataclass(eq=False)
class BodyState:
    """A graph or function, with its nodes in order and the taken branch in place of each decided If."""

    body: walk.Body
    nodes: list[NodeState] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    from_branches: list[onnx.ValueInfoProto] = field(default_factory=list)
    """Declarations from branches that were merged into this body."""
    merged_branches: int = 0
    invalid: bool = False
    """Its shapes do not add up, as in a branch meant for inputs of another size. It is left as it is."""
