"""The tensors that `walk.tensors` passes over. A skeleton holds these itself, so that no step has to think of them."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import Message

from pipeline.onnx_io import tensor_refs, walk

_WALKED_FIELD = {
    onnx.AttributeProto.TENSOR: "t",
    onnx.AttributeProto.TENSORS: "tensors",
    onnx.AttributeProto.GRAPH: "g",
    onnx.AttributeProto.GRAPHS: "graphs",
}


def side_tensors(model: onnx.ModelProto, *, training: bool = True) -> Iterator[onnx.TensorProto]:
    """Those in sparse tensors, functions' defaults, training graphs, and attributes that state another type."""
    yield from _within(model.training_info if training else ())
    for body in walk.bodies(model):
        yield from _within(body.sparse_initializer if isinstance(body, onnx.GraphProto) else body.attribute_proto)
        for node in body.node:
            for attribute in node.attribute:
                yield from _below(attribute, _WALKED_FIELD.get(attribute.type, ""))


def embed_side_tensors(model: onnx.ModelProto, folder: Path) -> None:
    """Read in those that refer to a file in `folder`."""
    for tensor in filter(tensor_refs.is_lazy, side_tensors(model)):
        tensor_refs.embed(tensor, tensor_refs.read_range(tensor_refs.range_of(tensor, folder)))


def _within(messages: Iterable[Any]) -> Iterator[onnx.TensorProto]:
    for message in messages:
        yield from [message] if isinstance(message, onnx.TensorProto) else _below(message)


def _below(message: Message, skipped_field: str = "") -> Iterator[onnx.TensorProto]:
    for field, value in message.ListFields():
        if field.message_type and field.name != skipped_field:
            yield from _within([value] if isinstance(value, Message) else value)
