"""Setting a model's IR version, which must be new enough for its opsets and for the features that it uses."""

from collections.abc import Iterator

import onnx
from google.protobuf.message import Message
from onnx import TensorProto, helper

from pipeline.errors import BuildError
from pipeline.graph.elements import element_name
from pipeline.graph.initializers import OVERRIDABLE_FROM_IR, raise_ir_version
from pipeline.onnx_io import walk
from pipeline.util.text import shortened

_OLDEST = 3
"""The first with opset imports."""
_FIRST_TYPE_OF = {
    4: TensorProto.BFLOAT16,
    9: TensorProto.FLOAT8E4M3FN,
    10: TensorProto.UINT4,
    11: TensorProto.FLOAT4E2M1,
    12: TensorProto.FLOAT8E8M0,
    13: TensorProto.UINT2,
    14: TensorProto.INT2 + 1,
}
"""Element types are numbered in the order in which IR versions added them."""
_FIELDS_SINCE = {
    "quantization_annotation": 5,
    "sparse_initializer": 6,
    "sparse_tensor": 6,
    "training_info": 7,
    "functions": 8,
    "optional_type": 8,
    "sparse_tensor_type": 8,
    "attribute_proto": 9,
    "overload": 10,
    "configuration": 11,
    "device_configurations": 11,
}
"""The fields that carry meaning. An older reader may skip the others, such as a node's metadata."""
_TYPE_FIELDS = ("data_type", "elem_type")
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype")


def set_ir_version(model: onnx.ModelProto, version: int) -> None:
    """Raises `BuildError`, and names the features, if the model needs a later one."""
    if not _OLDEST <= version <= onnx.IR_VERSION:
        raise BuildError(
            f"IR version {version} cannot be written", fix=f"give an ir_version from {_OLDEST} to {onnx.IR_VERSION}"
        )
    if needs := {what: since for what, since in _requirements(model) if since > version}:
        raise BuildError(
            f"the model cannot have IR version {version}",
            details=[shortened([f"{what} needs {since}" for what, since in needs.items()])],
            fix=f"give ir_version = {max(needs.values())}, or do without what needs it",
        )
    raise_ir_version(model, version)
    model.ir_version = version


def _requirements(model: onnx.ModelProto) -> Iterator[tuple[str, int]]:
    """Each feature that the model uses, with the first IR version that has it."""
    for entry in model.opset_import:
        yield f"opset {entry.domain} {entry.version}".replace("  ", " "), helper.find_min_ir_version_for([entry], True)
    if model.ir_version >= OVERRIDABLE_FROM_IR and any(graph.initializer for graph in walk.graphs(model.graph)):
        yield "an initializer as this model declares it", OVERRIDABLE_FROM_IR
    yield from _features(model)


def _features(message: Message) -> Iterator[tuple[str, int]]:
    if isinstance(message, onnx.AttributeProto) and message.name in _TYPE_ATTRIBUTES:
        yield _type_requirement(message.i)
    for field, value in message.ListFields():
        if field.name in _FIELDS_SINCE and value != "":
            yield f"the field {field.name}", _FIELDS_SINCE[field.name]
        if field.message_type:
            for child in value if field.is_repeated else [value]:
                yield from _features(child)
        elif field.name in _TYPE_FIELDS:
            yield _type_requirement(value)


def _type_requirement(element: int) -> tuple[str, int]:
    since = max((version for version, first in _FIRST_TYPE_OF.items() if element >= first), default=_OLDEST)
    return f"the type {element_name(element)}", since
