"""External data: finding and validating a model's data files, and making a skeleton of a source that has them."""

import os
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import Message

from pipeline.errors import BuildError
from pipeline.onnx_io import tensor_refs, walk
from pipeline.onnx_io.reader import read_model
from pipeline.onnx_io.wire import FileRange
from pipeline.store.file_types import describe_placeholder
from pipeline.store.files import leaves_folder, plain_name

_WALKED_FIELD = {
    onnx.AttributeProto.TENSOR: "t",
    onnx.AttributeProto.TENSORS: "tensors",
    onnx.AttributeProto.GRAPH: "g",
    onnx.AttributeProto.GRAPHS: "graphs",
}


def external_tensors(model: onnx.ModelProto, path: Path) -> list[onnx.TensorProto]:
    """The tensors of the model just read from `path` whose bytes lie in other files."""
    lazy = filter(tensor_refs.is_lazy, chain(walk.tensors(model), auxiliary_tensors(model)))
    return [tensor for tensor in lazy if tensor_refs.location(tensor) != path.name]


def external_locations(path: str | Path, name: str = "") -> list[str]:
    """The files beside a model that hold its weights."""
    path, name = Path(path), name or str(path)
    tensors = external_tensors(read_model(path, name=name), path)
    return sorted({safe_location(tensor_refs.location(tensor), name) for tensor in tensors})


def data_file(model_path: Path, location: str, name: str = "") -> Path:
    """The file that an external-data location names. The name must stay inside the model's folder.

    A link there may lead anywhere, as those of Hugging Face's cache, DVC and git-annex do: the user laid it.
    """
    name = name or str(model_path)
    found = model_path.parent / safe_location(location, name)
    # Unlike Path's methods, these raise nothing on a loop of links or an overlong name.
    if os.path.islink(found) and not os.path.isfile(found):
        raise BuildError(
            f'{name} keeps weights in "{location}", which is a link that leads to no file',
            fix="fetch the file that it stands for, as with `git annex get` or `dvc pull`",
        )
    if not os.path.isfile(found):
        raise BuildError(
            f'{name} keeps weights in "{location}", which is missing', fix="put that file beside the model"
        )
    return found


def safe_location(location: str, name: str) -> str:
    """An external-data location in its plain form, if it stays inside the folder of the model `name`."""
    # Protobuf hands over text that is not UTF-8 as bytes.
    if not isinstance(location, str) or not location:
        raise BuildError(f"{name} keeps weights in a file, but has no readable name for it", fix="export it again")
    if leaves_folder(location):
        raise BuildError(
            f'{name} keeps weights in "{location}", which is outside its folder',
            fix="save the model again, with its external data beside it",
        )
    return plain_name(location)


def locate_external(
    model: onnx.ModelProto, path: Path, name: str, find: Callable[[str], Path]
) -> list[tuple[onnx.TensorProto, FileRange]]:
    """Each external tensor of the model just read from `path`, with its bytes in the file that `find` gives."""
    files: dict[str, tuple[Path, int]] = {}
    located = []
    for tensor in external_tensors(model, path):
        location = safe_location(tensor_refs.location(tensor), name)
        if location not in files:
            file = find(location)
            files[location] = file, file.stat().st_size
        file, size = files[location]
        span, needed = _stated_range(tensor, name), tensor_refs.byte_size(tensor)
        if span.offset + span.length > size or span.length < needed:
            what, fix = describe_placeholder(file) or (
                "it is cut short or belongs to another model",
                "download or export the model and its data again",
            )
            raise BuildError(
                f'"{location}" does not hold all of "{tensor.name}": {what}',
                details=[f"{name} wants {needed} bytes from byte {span.offset} of {size}"],
                fix=fix,
            )
        located.append((tensor, FileRange(file, span.offset, needed)))
    return located


def _stated_range(tensor: onnx.TensorProto, name: str) -> FileRange:
    if not tensor_refs.element_bits(tensor.data_type) or min(tensor.dims, default=0) < 0:
        raise BuildError(
            f'{name} keeps "{tensor.name}" in another file, but its type and shape give it no size',
            fix="export the model again",
        )
    try:
        return tensor_refs.range_of(tensor, Path())
    except BuildError as error:
        raise BuildError(f"{name} is damaged: {error.what}", fix=error.fix) from None


def auxiliary_tensors(model: onnx.ModelProto, *, training: bool = True) -> Iterator[onnx.TensorProto]:
    """The tensors that `walk.tensors` skips. A skeleton embeds them, so that no step has to handle them as lazy.

    They are in sparse tensors, functions' default attributes, training graphs, and attributes of another stated type.
    """
    yield from _within(model.training_info if training else ())
    for body in walk.bodies(model):
        yield from _within(body.sparse_initializer if isinstance(body, onnx.GraphProto) else body.attribute_proto)
        for node in body.node:
            for attribute in node.attribute:
                yield from _below(attribute, _WALKED_FIELD.get(attribute.type, ""))


def embed_auxiliary_tensors(model: onnx.ModelProto, folder: Path) -> None:
    """Read into `model` the auxiliary tensors that refer to a file in `folder`."""
    for tensor in filter(tensor_refs.is_lazy, auxiliary_tensors(model)):
        tensor_refs.embed(tensor, tensor_refs.read_range(tensor_refs.range_of(tensor, folder)))


def _within(messages: Iterable[Any]) -> Iterator[onnx.TensorProto]:
    for message in messages:
        yield from [message] if isinstance(message, onnx.TensorProto) else _below(message)


def _below(message: Message, skipped_field: str = "") -> Iterator[onnx.TensorProto]:
    for field, value in message.ListFields():
        if field.message_type and field.name != skipped_field:
            yield from _within([value] if isinstance(value, Message) else value)


def ingest(blob: Path, name: str, data_blob: Callable[[str], Path]) -> tuple[onnx.ModelProto, bool]:
    """The skeleton of the model stored in `blob`, and whether that file holds all of its weights.

    `data_blob` finds the stored copy, beside `blob`, of an external-data file. `name` is what errors call the model.
    """
    model = read_model(blob, name=name)
    external = locate_external(model, blob, name, data_blob)
    for tensor, span in external:
        if tensor_refs.is_large(tensor):
            tensor_refs.refer(tensor, span.path.name, span.offset, span.length)
        else:
            tensor_refs.embed(tensor, tensor_refs.read_range(span))
    embed_auxiliary_tensors(model, blob.parent)
    return model, not external
