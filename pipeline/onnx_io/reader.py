"""Reading a model file as a skeleton: the whole graph, with its large tensors left on disk."""

import mmap
import os
import re
from pathlib import Path

import onnx
import onnx.parser
from google.protobuf.message import DecodeError

from pipeline.errors import BuildError, no_file
from pipeline.onnx_io import tensor_refs, wire
from pipeline.onnx_io.limits import MAX_TEXT_BYTES, is_text, refuse_oversized, too_deep
from pipeline.store.file_types import describe_placeholder, describe_wrong_format
from pipeline.store.files import first_bytes
from pipeline.store.text import read_text

_TOO_DEEP = re.compile("MaxDepth|recursion depth")  # in the words of protobuf, and of ONNX's text parser
_FIRST_BYTE = b"\x08"  # of a binary model: the tag of its IR version
_LONGEST_LINE_SHOWN = 200


def read_model(path: Path, *, name: str = "") -> onnx.ModelProto:
    """Any ONNX file. Its large tensors refer to the file itself, and its external ones to their own files.

    `name` is what errors call the file, and its suffix tells text from binary.
    """
    name = name or str(path)
    if not path.is_file():
        raise no_file(path, "name a model file", name)
    refuse_oversized(path, name)
    model = _read_text(path, name) if is_text(name) else _read_binary(path, name)
    if not model.ir_version or not model.HasField("graph"):
        raise _not_a_model(path, name, "it holds no graph")
    if not model.opset_import and model.ir_version >= 3:
        raise _not_a_model(path, name, "it lists no opset, so its end is probably cut off")
    return model


def read_skeleton(path: Path) -> onnx.ModelProto:
    """A file that is known to be a skeleton already, such as a step file."""
    return onnx.ModelProto.FromString(path.read_bytes())


def _read_text(path: Path, name: str) -> onnx.ModelProto:
    if found := describe_placeholder(path):
        raise _not_a_model(path, name, *found)
    if first_bytes(path, 1) == _FIRST_BYTE:
        raise BuildError(f"{name} is a binary model, not ONNX text", fix='give it the suffix ".onnx"')
    try:
        return onnx.parser.parse_model(read_text(path, name, MAX_TEXT_BYTES))
    except (onnx.parser.ParseError, DecodeError, ValueError, IndexError) as error:
        cause = error.args[0] if error.args else ""
        message = cause.decode(errors="replace") if isinstance(cause, bytes) else str(cause)
    if _TOO_DEEP.search(message):
        raise too_deep(name)
    lines = [line[:_LONGEST_LINE_SHOWN] for line in message.split("\n")]
    hidden = [character for character in "".join(lines) if not character.isprintable() and character != "\t"]
    fix = f"remove the invisible character U+{ord(hidden[0]):04X} from that line" if hidden else "correct the text"
    raise BuildError(f"{name} is not valid ONNX text", details=lines, fix=fix)


def _read_binary(path: Path, name: str) -> onnx.ModelProto:
    try:
        with open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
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
        if (isinstance(error, wire.TooDeep) or _TOO_DEEP.search(str(error))) and first_bytes(path, 1) == _FIRST_BYTE:
            raise too_deep(name) from None
        raise _not_a_model(path, name, f"it is cut short, damaged or of another format ({error})") from None


def _without_bytes(data: wire.Buffer, start: int, end: int, file_name: str) -> bytes:
    """The tensor in a range, as a reference to its own bytes if they are large and plainly stored."""
    if isinstance(data, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
        data.madvise(mmap.MADV_DONTNEED)  # each header that was read has mapped up to 2 MB of the weights around it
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
    what, fix = describe_wrong_format(path) or (reason, fix)
    return BuildError(f"{name} is not an ONNX model: {what}", fix=fix)
