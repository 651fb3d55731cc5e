"""Lazy tensors: ordinary external-data references to a range of a file beside the model."""

import math
from collections.abc import Iterable
from functools import cache
from pathlib import Path

import onnx

from pipeline.errors import BuildError
from pipeline.onnx_io.wire import FileRange
from pipeline.store.files import read_chunks

LARGE_BYTES = 1024
# Shape inference reads lists of sizes and indices, and cannot follow a reference.
_LARGE_INDEX_LIST_BYTES = 64 << 10
_INDEX_TYPES = (onnx.TensorProto.INT32, onnx.TensorProto.INT64)
_PACKED_BITS = {"INT2": 2, "UINT2": 2, "INT4": 4, "UINT4": 4, "FLOAT4E2M1": 4, "FLOAT6E2M3": 6, "FLOAT6E3M2": 6}


@cache
def element_bits(data_type: int) -> int:
    """The width of one element, or 0 for strings and unknown types."""
    if data_type == onnx.TensorProto.STRING or data_type not in onnx.helper.get_all_tensor_dtypes():
        return 0
    name = onnx.TensorProto.DataType.Name(data_type)
    return _PACKED_BITS.get(name) or 8 * onnx.helper.tensor_dtype_to_np_dtype(data_type).itemsize


def byte_size(tensor: onnx.TensorProto) -> int:
    """The size that the tensor's type and shape call for."""
    return packed_size(tensor.dims, tensor.data_type)


def packed_size(sizes: Iterable[int], data_type: int) -> int:
    return (math.prod(sizes) * element_bits(data_type) + 7) // 8


def is_large(tensor: onnx.TensorProto) -> bool:
    """Whether the tensor's bytes are kept out of skeletons."""
    size = byte_size(tensor)
    if size < LARGE_BYTES:
        return False
    return size >= _LARGE_INDEX_LIST_BYTES or len(tensor.dims) > 1 or tensor.data_type not in _INDEX_TYPES


def is_lazy(tensor: onnx.TensorProto) -> bool:
    return tensor.data_location == onnx.TensorProto.EXTERNAL


def location(tensor: onnx.TensorProto) -> str:
    return _entries(tensor).get("location", "")


def range_of(tensor: onnx.TensorProto, folder: Path) -> FileRange:
    """Where a lazy tensor's bytes are, for a model in `folder`."""
    entries = _entries(tensor)
    try:
        offset = int(entries.get("offset") or 0)
        length = int(entries.get("length") or 0) or byte_size(tensor)  # to onnxruntime, 0 means "not stated"
    except ValueError:
        offset = length = -1
    if offset < 0 or length < 0:
        raise BuildError(f'tensor "{tensor.name}" has no valid offset and length', fix="export the model again")
    return FileRange(folder / entries.get("location", ""), offset, length)


def refer(tensor: onnx.TensorProto, file_name: str, offset: int, length: int) -> None:
    """Drop the tensor's own bytes, and point it at a range of a file."""
    clear_data(tensor)
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in (("location", file_name), ("offset", offset), ("length", length)):
        tensor.external_data.add(key=key, value=str(value))


def embed(tensor: onnx.TensorProto, data: bytes) -> None:
    """Make `data` the tensor's own bytes."""
    clear_data(tensor)
    tensor.raw_data = data


def clear_data(tensor: onnx.TensorProto) -> None:
    tensor.ClearField("raw_data")
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")
    del tensor.float_data[:], tensor.int32_data[:], tensor.int64_data[:], tensor.string_data[:]
    del tensor.double_data[:], tensor.uint64_data[:]


def read_range(span: FileRange) -> bytes:
    return b"".join(read_chunks(span.path, span.offset, span.length, chunk_bytes=span.length))


def _entries(tensor: onnx.TensorProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data}
