"""Writing a skeleton out as a complete model, streaming its weights into place."""

import contextlib
import io
from collections.abc import Sequence
from copy import deepcopy
from pathlib import Path

import onnx
from onnx import numpy_helper

from pipeline.errors import BuildError
from pipeline.onnx_io import tensor_refs, walk, wire
from pipeline.onnx_io.wire import PROTOBUF_LIMIT, FileRange, Piece
from pipeline.store.digest import HashingWriter
from pipeline.util import progress
from pipeline.util.paths import DATA_SUFFIX

_PAGE_ALIGNED_FROM = 1 << 20  # runtimes map such tensors instead of reading them


def write_model(model: onnx.ModelProto, folder: Path, path: Path, external: bool | None = None) -> dict[str, str]:
    """Write `model`, whose weights are in `folder`, to `path`. Returns each new file's name and sha256.

    The weights go to `<name>.data` if `external` says so or, left open, if one file cannot hold them.
    """
    if not external:
        pieces = _single_file(model, folder)
        size = sum(map(len, pieces))
        if size <= PROTOBUF_LIMIT:
            return {path.name: _stream(pieces, path)}
        if external is False:
            raise BuildError(
                f"the model takes {size / 1e9:.1f} GB, and a single ONNX file holds 2 GB at most",
                fix="set external_data = true, or make the model smaller",
            )
    data_path = path.with_name(path.name + DATA_SUFFIX)
    skeleton, weights = _with_data_file(model, folder, data_path.name)
    return {path.name: _stream([skeleton.SerializeToString()], path), data_path.name: _stream(weights, data_path)}


def _single_file(model: onnx.ModelProto, folder: Path) -> list[Piece]:
    data = model.SerializeToString()

    def inline(start: int, end: int) -> list[Piece]:
        tensor = onnx.TensorProto.FromString(data[start:end])
        if not tensor_refs.is_lazy(tensor):
            return [data[start:end]]
        span = tensor_refs.range_of(tensor, folder)
        tensor_refs.clear_data(tensor)
        rest = tensor.SerializeToString()
        # Protobuf writes fields in the order of their numbers.
        cut = next((field[2] for field in wire.fields(rest, 0, len(rest)) if field[0] > wire.RAW_DATA), len(rest))
        return [rest[:cut], wire.header(wire.RAW_DATA, span.length), span, rest[cut:]]

    if b"location" not in data:
        return [data]
    return wire.rewrite_tensors(data, lambda start, end: data.find(b"location", start, end) >= 0, inline)


def _with_data_file(model: onnx.ModelProto, folder: Path, data_name: str) -> tuple[onnx.ModelProto, list[Piece]]:
    skeleton = deepcopy(model)
    pieces: list[Piece] = []
    offsets: dict[Piece, int] = {}
    size = 0
    stay = _function_initializers(skeleton)
    for tensor in walk.tensors(skeleton):
        piece = tensor_refs.range_of(tensor, folder) if tensor_refs.is_lazy(tensor) else _large_bytes(tensor)
        if piece is None:
            continue
        if id(tensor) in stay:
            tensor_refs.embed(tensor, tensor_refs.read_range(piece) if isinstance(piece, FileRange) else piece)
            continue
        if piece not in offsets:
            padding = bytes(-size % (4096 if len(piece) >= _PAGE_ALIGNED_FROM else 64))
            offsets[piece] = size + len(padding)
            size = offsets[piece] + len(piece)
            pieces += [padding, piece]
        tensor_refs.refer(tensor, data_name, offsets[piece], len(piece))
    return skeleton, pieces


def _function_initializers(model: onnx.ModelProto) -> dict[int, onnx.TensorProto]:
    """The initializers of graphs inside functions, by `id`. They stay inline: onnx.load would not load them."""
    bodies = (body for function in model.functions for body in walk.nested(function))
    return {id(tensor): tensor for body in bodies if isinstance(body, onnx.GraphProto) for tensor in body.initializer}


def _large_bytes(tensor: onnx.TensorProto) -> bytes | None:
    """The bytes of a large inline tensor. One whose values do not fit its shape is left for the checker to name."""
    if not tensor_refs.is_large(tensor):
        return None
    try:
        data = tensor.raw_data or numpy_helper.from_array(numpy_helper.to_array(tensor)).raw_data
    except ValueError:
        return None
    return data if len(data) == tensor_refs.byte_size(tensor) else None


def _stream(pieces: Sequence[Piece], path: Path) -> str:
    with HashingWriter(path) as writer, progress.bar(path.name, sum(map(len, pieces))) as advance:
        source: io.FileIO | None = None
        with contextlib.ExitStack() as opened:
            for piece in pieces:
                if not isinstance(piece, FileRange):
                    writer.write(piece)
                    continue
                if source is None or source.name != piece.path:
                    opened.close()  # a model may have a file for each tensor
                    source = opened.enter_context(io.FileIO(piece.path))
                source.seek(piece.offset)
                writer.copy(source, piece.length, advance)
        return writer.finish()
