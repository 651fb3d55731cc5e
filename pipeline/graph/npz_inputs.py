"""Inputs for a model in an `.npz` file."""

import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx

from pipeline.errors import BuildError, no_file, unknown
from pipeline.graph.declared import could_equal
from pipeline.graph.elements import element_name
from pipeline.graph.interface import shape_of, type_name
from pipeline.onnx_io.weights import Array
from pipeline.util.text import quoted, shape_text

_HOW_TO_SAVE = "write it with numpy.savez(file, **arrays), one array for each input name"


def read_samples(path: Path, inputs: Sequence[onnx.ValueInfoProto]) -> list[dict[str, Array]]:
    """The samples in `path`, each with a value for every one of `inputs`, in that input's type.

    An array is one sample in the input's own rank, a stack of samples along an extra first axis, or several batches
    along a first axis of fixed size. An input that has one sample keeps it while the others vary.
    """
    arrays = _read_arrays(path)
    names = [value.name for value in inputs]
    for name in arrays:
        if name not in names:
            raise unknown("input", name, [other for other in names if other not in arrays] or names, named_by=path.name)
    if missing := [name for name in names if name not in arrays]:
        raise BuildError(f"{path.name} has no array for input {quoted(missing)}", fix=_HOW_TO_SAVE)
    samples = {value.name: _split(_cast(arrays.pop(value.name), value, path), value, path) for value in inputs}
    count = max(map(len, samples.values()), default=1)
    if any(len(each) not in (1, count) for each in samples.values()):
        raise BuildError(
            f"the arrays of {path.name} hold different numbers of samples",
            details=[f'"{name}" has {len(each)}' for name, each in samples.items()],
            fix="give every input the same number of samples, or just one",
        )
    return [{name: each[index % len(each)] for name, each in samples.items()} for index in range(count)]


def _read_arrays(path: Path) -> dict[str, Array]:
    if not path.is_file():
        raise no_file(path, _HOW_TO_SAVE)
    if not zipfile.is_zipfile(path):
        raise BuildError(f"{path.name} is not an .npz file, or is cut short", fix=_HOW_TO_SAVE)
    try:
        with np.load(path, allow_pickle=False) as archive:
            arrays = dict(archive)
    except (ValueError, EOFError, MemoryError, RuntimeError, TypeError, zipfile.BadZipFile, zlib.error) as error:
        reason = "it holds Python objects, which are never unpickled" if "pickle" in str(error) else str(error)
        raise BuildError(f"{path.name} cannot be read: {reason}", fix=_HOW_TO_SAVE) from None
    if strays := [name for name, array in arrays.items() if not isinstance(array, np.ndarray)]:
        raise BuildError(f"{path.name} is not an .npz file: {quoted(strays[:1])} is no array", fix=_HOW_TO_SAVE)
    return arrays


def _cast(array: Array, value: onnx.ValueInfoProto, path: Path) -> Array:
    data_type = value.type.tensor_type.elem_type
    if data_type not in onnx.helper.get_all_tensor_dtypes():
        raise BuildError(
            f'input "{value.name}" is of type {type_name(value.type)}, which {path.name} cannot hold',
            fix="use an .npz file only with a model whose inputs are all tensors",
        )
    wanted = onnx.helper.tensor_dtype_to_np_dtype(data_type)
    if array.dtype == wanted:
        return array
    if data_type == onnx.TensorProto.STRING:
        if array.dtype.kind in "US":
            return (np.char.decode(array, errors="replace") if array.dtype.kind == "S" else array).astype(object)
    elif array.dtype.kind in "biuf" or array.dtype.kind == wanted.kind == "c":
        with np.errstate(all="ignore"):
            cast = array.astype(wanted)
        # Rounding is fine for a float, but not overflow; an integer must stay the same number.
        exact = wanted.kind in "biu" or "int" in wanted.name
        if np.array_equal(cast, array) if exact else np.array_equal(np.isfinite(cast), np.isfinite(array)):
            return cast
    raise BuildError(
        f'"{value.name}" in {path.name} has {array.dtype} values that do not fit {element_name(data_type)}',
        fix=f"save that array as {element_name(data_type)}, the input's type",
    )


def _split(array: Array, value: onnx.ValueInfoProto, path: Path) -> list[Array]:
    shape = shape_of(value)
    if shape is None or could_equal(array.shape, shape):
        return [array]
    if array.ndim and len(array):
        if could_equal(array.shape[1:], shape):
            return [array[index, ...] for index in range(len(array))]
        batch = shape[0] if shape else None
        if isinstance(batch, int) and batch and len(array) % batch == 0 and could_equal(array.shape[1:], shape[1:]):
            return np.split(array, len(array) // batch)
    raise BuildError(
        f'"{value.name}" in {path.name} has shape {list(array.shape)}, and that input takes {shape_text(shape)}',
        fix="save one sample in the input's shape, or a stack of them along an extra first axis",
    )


def save_feed(feed: Mapping[str, object], path: Path) -> None:
    """Write the tensors of a feed so that `read_samples` can read them."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w") as archive:  # numpy.savez would take an input named "file" for its own parameter
        for name, value in feed.items():
            if isinstance(value, np.ndarray):
                portable = {"O": str, "V": np.float32}.get(value.dtype.kind, value.dtype)
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, value.astype(portable), allow_pickle=False)
