"""Reading a model file as a skeleton: the whole graph, with its large tensors left on disk."""

import mmap
import os
from itertools import chain
from pathlib import Path

import onnx
import onnx.parser
from google.protobuf.message import DecodeError

from pipeline.errors import BuildError, no_file
from pipeline.graph import tensor_refs, walk, wire
from pipeline.graph.side_tensors import side_tensors
from pipeline.store.files import first_bytes
from pipeline.store.relative import leaves_folder, plain_name
from pipeline.store.sniff import describe_impostor, describe_stand_in
from pipeline.store.text import read_text

TEXT_SUFFIX = ".onnxtxt"
MAX_TEXT_BYTES = 64 << 20
_FIRST_BYTE = b"\x08"  # of a binary model: the tag of its IR version
_LONGEST_LINE_SHOWN = 200


def read_model(path: Path, *, name: str = "") -> onnx.ModelProto:
    """Any ONNX file. Its large tensors refer to the file itself, and its external ones to their own files.

    `name` is what errors call the file, and its suffix tells text from binary.
    """
    name = name or str(path)
    if not path.is_file():
        raise no_file(path, "name a model file", name)
    model = _read_text(path, name) if name.lower().endswith(TEXT_SUFFIX) else _read_binary(path, name)
    if not model.ir_version or not model.HasField("graph"):
        raise _not_a_model(path, name, "it holds no graph")
    if not model.opset_import and model.ir_version >= 3:
        raise _not_a_model(path, name, "it lists no opset, so its end is probably cut off")
    return model


def read_skeleton(path: Path) -> onnx.ModelProto:
    """A file that is known to be a skeleton already, such as a step file."""
    return onnx.ModelProto.FromString(path.read_bytes())


def external_tensors(model: onnx.ModelProto, path: Path) -> list[onnx.TensorProto]:
    """The tensors of the model just read from `path` whose bytes lie in other files."""
    lazy = filter(tensor_refs.is_lazy, chain(walk.tensors(model), side_tensors(model)))
    return [tensor for tensor in lazy if tensor_refs.location(tensor) != path.name]


def external_locations(path: str | Path, name: str = "") -> list[str]:
    """The files beside a model that hold its weights."""
    path, name = Path(path), name or str(path)
    tensors = external_tensors(read_model(path, name=name), path)
    return sorted({safe_location(tensor_refs.location(tensor), name) for tensor in tensors})


def data_file(model_path: Path, location: str, name: str = "") -> Path:
    """The file that an external-data location names. It must exist, and must not leave the model's folder."""
    name = name or str(model_path)
    found = model_path.parent / safe_location(location, name)
    # A Hugging Face snapshot links the model and its data into one other folder.
    homes = (model_path.parent.resolve(), model_path.resolve().parent)
    # Unlike Path's methods, these two raise nothing on a loop of links or an overlong name.
    if not any(Path(os.path.realpath(found)).is_relative_to(home) for home in homes):
        raise _outside(location, name)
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
        raise _outside(location, name)
    return plain_name(location)


def _outside(location: str, name: str) -> BuildError:
    return BuildError(
        f'{name} keeps weights in "{location}", which is outside its folder',
        fix="save the model again, with its external data beside it",
    )


def _read_text(path: Path, name: str) -> onnx.ModelProto:
    if found := describe_stand_in(path):
        raise _not_a_model(path, name, *found)
    if first_bytes(path, 1) == _FIRST_BYTE:
        raise BuildError(f"{name} is a binary model, not ONNX text", fix='give it the suffix ".onnx"')
    try:
        return onnx.parser.parse_model(read_text(path, name, MAX_TEXT_BYTES))
    except (onnx.parser.ParseError, DecodeError, ValueError, IndexError) as error:
        cause = error.args[0] if error.args else ""
        message = cause.decode(errors="replace") if isinstance(cause, bytes) else str(cause)
    lines = [line[:_LONGEST_LINE_SHOWN] for line in message.split("\n")]
    hidden = [character for character in "".join(lines) if not character.isprintable() and character != "\t"]
    fix = f"remove the invisible character U+{ord(hidden[0]):04X} from that line" if hidden else "correct the text"
    raise BuildError(f"{name} is not valid ONNX text", details=lines, fix=fix)


def _read_binary(path: Path, name: str) -> onnx.ModelProto:
    try:
        with open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            if size > wire.PROTOBUF_LIMIT:
                fix = "name the model and not its data file, or export it with external data"
                raise _not_a_model(path, name, f"it takes {size / 1e9:.1f} GB, and one holds 2 GB at most", fix)
            if size < tensor_refs.LARGE_BYTES:
                return onnx.ModelProto.FromString(file.read())
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                if hasattr(mmap, "MADV_RANDOM"):
                    data.madvise(mmap.MADV_RANDOM)  # reading ahead would only fetch weights
                pieces = wire.rewrite_tensors(
                    data,
                    lambda start, end: end - start >= tensor_refs.LARGE_BYTES,
                    lambda start, end: [_without_bytes(data, start, end, path.name)],
                )
        return onnx.ModelProto.FromString(b"".join(piece for piece in pieces if isinstance(piece, bytes)))
    except (wire.WireError, DecodeError) as error:
        raise _not_a_model(path, name, f"it is cut short, damaged or of another format ({error})") from None


def _without_bytes(data: wire.Buffer, start: int, end: int, file_name: str) -> bytes:
    """The tensor in a range, as a reference to its own bytes if they are large and plainly stored."""
    raw = [field for field in wire.fields(data, start, end) if field[:2] == (wire.RAW_DATA, wire.LENGTH_DELIMITED)]
    if len(raw) != 1:
        return data[start:end]
    _, _, field_start, payload, field_end = raw[0]
    tensor = onnx.TensorProto.FromString(data[start:field_start] + data[field_end:end])
    stored_twice = tensor_refs.is_lazy(tensor) or any(field.name.endswith("_data") for field, _ in tensor.ListFields())
    if stored_twice or not tensor_refs.is_large(tensor) or tensor_refs.byte_size(tensor) != field_end - payload:
        return data[start:end]
    tensor_refs.refer(tensor, file_name, payload, field_end - payload)
    return tensor.SerializeToString()


def _not_a_model(path: Path, name: str, reason: str, fix: str = "download or export the model again") -> BuildError:
    what, fix = describe_impostor(path) or (reason, fix)
    return BuildError(f"{name} is not an ONNX model: {what}", fix=fix)
