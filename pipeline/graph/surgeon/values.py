"""The values of a `gs.Constant`: read when asked for, and written again only if they changed."""

import math
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from onnx import numpy_helper
from onnx_graphsurgeon.ir.tensor import LazyValues, SparseValues

from pipeline.graph.elements import numpy_type, onnx_type
from pipeline.graph.surgeon.origins import Stored, origin_of
from pipeline.onnx_io import tensor_refs
from pipeline.onnx_io.weights import Array, read_array, read_bytes, write_array


class StoredValues(LazyValues):  # type: ignore[misc]
    def __init__(self, stored: Stored) -> None:
        self.stored = stored
        self.shape = tuple(stored.dims)
        self.dtype = numpy_type(named_part(stored).data_type)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * int(self.dtype.itemsize)

    @property
    def tensor(self) -> Stored:
        """A copy with its bytes in it, for graphsurgeon's own exporter."""
        complete = type(self.stored)()
        complete.MergeFromString(self.stored.SerializeToString())
        if isinstance(complete, onnx.TensorProto) and tensor_refs.is_lazy(complete):
            tensor_refs.embed(complete, read_bytes(complete))
        return complete

    def load(self) -> Array:
        return np.array(_read(self.stored))


class StoredSparseValues(StoredValues, SparseValues):  # type: ignore[misc]
    pass


def lazy_values(stored: Stored) -> StoredValues:
    return StoredValues(stored) if isinstance(stored, onnx.TensorProto) else StoredSparseValues(stored)


def named_part(stored: Stored) -> onnx.TensorProto:
    """The proto that holds the name and the element type, which for a sparse tensor is its `values`."""
    return stored if isinstance(stored, onnx.TensorProto) else stored.values


def peek(constant: gs.Constant) -> Array:
    """The values, not to be changed. Unlike `Constant.values`, this does not keep them in memory."""
    values = constant._values
    return _read(values.stored) if isinstance(values, StoredValues) else np.asarray(constant.values)


def is_sparse(constant: gs.Constant) -> bool:
    return isinstance(_stored(constant), onnx.SparseTensorProto)


def export_constant(constant: gs.Constant, target: Any) -> None:
    """Fill `target`, which is a sparse tensor if `is_sparse` says so and else a dense one."""
    stored = _stored(constant)
    if stored is not None:
        target.CopyFrom(stored)
    if named_part(target).name != constant.name:
        named_part(target).name = constant.name
    converted = constant.export_dtype != constant.dtype if hasattr(constant._values, "dtype") else False
    if isinstance(constant._values, LazyValues) and not converted:
        return
    array = np.asarray(constant.values)
    array = array.astype(array.dtype.newbyteorder("="), copy=False) if not array.dtype.isnative else array
    array = array.astype(numpy_type(onnx_type(constant.export_dtype if converted else array.dtype)), copy=False)
    if stored is not None and _holds(stored, array):
        return
    if isinstance(target, onnx.TensorProto):
        write_array(target, array)
    else:
        positions = np.flatnonzero(array)
        target.dims[:] = array.shape
        for part, content in ((target.values, array.reshape(-1)[positions]), (target.indices, positions)):
            part.CopyFrom(numpy_helper.from_array(content, part.name))


def _stored(constant: gs.Constant) -> Stored | None:
    values = constant._values
    if isinstance(values, LazyValues):
        return values.stored if isinstance(values, StoredValues) else values.tensor
    origin = origin_of(constant)
    return origin.stored if origin else None


def _read(stored: Stored) -> Array:
    if isinstance(stored, onnx.TensorProto):
        if stored.data_type == onnx.TensorProto.STRING:
            return np.array([as_text(item) for item in stored.string_data], object).reshape(tuple(stored.dims))
        return read_array(stored)
    values, indices = _read(stored.values), read_array(stored.indices)
    dense = np.full(tuple(stored.dims), "" if values.dtype == object else 0, values.dtype)
    if indices.ndim == 2:
        dense[tuple(indices.T)] = values
    else:
        dense.reshape(-1)[indices] = values
    return dense


def _holds(stored: Stored, array: Array) -> bool:
    if tuple(stored.dims) != array.shape or numpy_type(named_part(stored).data_type) != array.dtype:
        return False
    original = _read(stored)
    if array.dtype == object:
        return bool(np.array_equal(original, array))
    # Bytes, since NaN differs from itself and -0.0 equals 0.0.
    return bool(np.array_equal(original.ravel().view(np.uint8), array.ravel().view(np.uint8)))


def as_text(data: bytes) -> str | bytes:
    """ONNX strings may hold any bytes; those that are not UTF-8 stay bytes."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data
