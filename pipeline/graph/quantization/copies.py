"""Telling whether two stored matrices hold the same values, with neither in memory as a whole."""

from collections.abc import Hashable

import numpy as np
import onnx

from pipeline.onnx_io import tensor_refs
from pipeline.onnx_io.weights import Array, current_store, read_array

_ROWS = 512


def fingerprint(matrix: onnx.TensorProto) -> Hashable:
    """What a matrix has in common with its copies and its transpose, and with few others."""
    values = _mapped(matrix)
    return matrix.data_type, *sorted(matrix.dims), values.diagonal()[:4].tobytes(), values[-1, -1].tobytes()


def is_copy(matrix: onnx.TensorProto, original: onnx.TensorProto, *, transposed: bool) -> bool:
    if tuple(matrix.dims) != tuple(original.dims)[:: -1 if transposed else 1]:
        return False
    # Each piece is mapped anew, since the pages of a map stay in memory for as long as it lives.
    pieces = (slice(start, start + _ROWS) for start in range(0, original.dims[0], _ROWS))
    return all(
        np.array_equal(_mapped(original)[rows], _mapped(matrix)[:, rows].T if transposed else _mapped(matrix)[rows])
        for rows in pieces
    )


def _mapped(matrix: onnx.TensorProto) -> Array:
    if not tensor_refs.is_lazy(matrix):
        return read_array(matrix)
    span, dtype = current_store().locate(matrix), onnx.helper.tensor_dtype_to_np_dtype(matrix.data_type)
    return np.memmap(span.path, dtype, "r", span.offset, tuple(matrix.dims))
