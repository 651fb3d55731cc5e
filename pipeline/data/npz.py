"""An `.npz` file as samples: its arrays are split and regrouped to the batch that a model takes."""

import contextlib
import math
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
import onnx

from pipeline.data.stream import Batch, Inputs, SampleStream, Shape
from pipeline.errors import BuildError, no_file, unknown
from pipeline.graph.axes import is_batch_axis
from pipeline.graph.declared import could_equal
from pipeline.graph.elements import element_name
from pipeline.graph.interface import type_name
from pipeline.onnx_io.weights import Array
from pipeline.util.text import counted, quoted, shape_text

LABELS = "labels"
_UNNAMED = "arr_0"  # what numpy.savez(file, array) calls it
_ONE_FEED = b"zoomake feed 1"
"""The comment of an archive whose arrays are one feed, never to be split."""
_HOW_TO_SAVE = "write it with numpy.savez(file, **arrays), one array for each input name"
_SKIPPED_AT_ONCE = 1 << 24
_PLAIN_LABELS = "save a plain array with one label for each sample"
_OBJECTS = "it holds Python objects, which are never unpickled"
_DAMAGE = (ValueError, EOFError, MemoryError, RuntimeError, TypeError, zipfile.BadZipFile, zlib.error)


@dataclass(frozen=True)
class _Member:
    """An array in the archive, known by its header."""

    file: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    fortran_order: bool
    offset: int


@dataclass(frozen=True)
class _Column:
    """An array as `count` items of one shape: whole values for an input, or rows of its batch."""

    member: _Member
    count: int
    item: tuple[int, ...]


class NpzStream(SampleStream):
    """An array is one value for its input, a stack of them along an extra first axis, or any number of a batch's rows.

    An input that has one value keeps it while the others vary.
    """

    def __init__(self, path: Path, inputs: Inputs) -> None:
        self._path, self._inputs, shapes = path, inputs.declared, inputs.shapes
        members, one_feed = _read_headers(path)
        labels = None if LABELS in shapes else members.pop(LABELS, None)
        members = _by_input(members, inputs, path)
        self._fixed = {name: inputs.fixed[name] for name in shapes if name not in members}
        for name, member in members.items():
            if member.dtype.hasobject:
                raise BuildError(f"{path.name} cannot be read: {_OBJECTS}", fix=_HOW_TO_SAVE)
            _cast(np.empty(0, member.dtype), self._inputs[name], path)  # a wrong kind of value is refused at once
        whole = {name: _as_values(member, shapes[name]) for name, member in members.items()}
        label_count = labels.shape[0] if labels and labels.shape else None
        rows = {} if one_feed and all(whole.values()) else _as_rows(members, shapes, whole, label_count)
        self._columns: dict[str, _Column] = {}
        for name, member in members.items():
            if not (column := rows.get(name) or whole[name]):
                raise ShapeMismatch(
                    f'"{name}" in {path.name} has shape {list(member.shape)}, '
                    f"and that input takes {shape_text(shapes[name] or ())}",
                    fix="save one sample in the input's shape, or a stack of them along an extra first axis",
                )
            self._columns[name] = column
        self._batched = set(rows)
        first_sizes = [(shapes[name] or [])[0] for name in rows]
        self._fixed_batch = next((size for size in first_sizes if isinstance(size, int)), 0)
        per_feed = (self._fixed_batch or inputs.batch) if rows else 1
        if rows and not self._fixed_batch and (self._fixed or len(rows) < len(members)):
            per_feed = 1  # the other inputs hold a value for one sample
        count = max((column.count for column in (rows or self._columns).values()), default=1)
        super().__init__(path.name, count, None, per_feed)
        self._require_equal_counts()
        if labels and labels.dtype.hasobject:
            self.labels_problem = BuildError(f"the labels of {path.name} cannot be read: {_OBJECTS}", fix=_PLAIN_LABELS)
        elif labels and labels.shape[:1] != (count,):
            what = f"{path.name} has labels of shape {list(labels.shape)} for {counted(count, 'sample')}"
            self.labels_problem = BuildError(what, fix=_PLAIN_LABELS)
        elif labels:
            with _reading(path) as archive, archive.open(labels.file) as file:
                self.labels = np.lib.format.read_array(file, allow_pickle=False)

    def read(self) -> Iterator[Batch]:
        with _reading(self._path) as archive, contextlib.ExitStack() as stack:
            readers = {
                name: _Reader(stack.enter_context(archive.open(column.member.file)), column)
                for name, column in self._columns.items()
            }
            for number, group in zip(self._feed_numbers(), self._groups(), strict=True):
                rows = (self._fixed_batch or len(group)) if self._batched else 0
                feed = dict(self._fixed)
                for name, reader in readers.items():
                    if name in self._batched:
                        array = reader.items(group)
                        array = array if len(array) == rows else array[np.arange(rows) % len(array)]
                    else:
                        array = reader.items(range(number, number + 1))[0, ...]
                    feed[name] = _cast(array, self._inputs[name], self._path)
                yield Batch(feed, [f"{self.name}[{index}]" for index in group], self._labels_of(group), rows, group)

    def _require_equal_counts(self) -> None:
        for name, column in self._columns.items():
            if column.count not in (1, self.count if name in self._batched else len(self)):
                raise BuildError(
                    f"the arrays of {self.name} hold different numbers of samples",
                    details=[f'"{name}" has {column.count}' for name, column in self._columns.items()],
                    fix="give every input the same number of samples, or just one",
                )


class ShapeMismatch(BuildError):
    """No way of splitting an array gives the shape of its input."""


class _Reader:
    """Reads a column's items in order. A column of one item gives that item every time."""

    def __init__(self, file: IO[bytes], column: _Column) -> None:
        self._file, self._column = file, column
        self._held: Array | None = None
        if column.count == 1 or column.member.fortran_order:  # in Fortran order, every item is spread over the file
            self._held = np.lib.format.read_array(file, allow_pickle=False).reshape(column.count, *column.item)

    def items(self, group: range) -> Array:
        column = self._column
        if self._held is not None:
            return np.ascontiguousarray(self._held if column.count == 1 else self._held[group.start : group.stop])
        item_size = math.prod(column.item) * column.member.dtype.itemsize
        size, start = len(group) * item_size, column.member.offset + group.start * item_size
        while skipped := min(start - self._file.tell(), _SKIPPED_AT_ONCE):  # seeking would switch off the checksum
            if not self._file.read(skipped):
                break
        data = self._file.read(size)
        if len(data) < size:
            raise EOFError(f"{column.member.file} is cut short")
        return np.frombuffer(bytearray(data), column.member.dtype).reshape(len(group), *column.item)


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except _DAMAGE as error:
        raise BuildError(f"{path.name} cannot be read: {error}", fix=_HOW_TO_SAVE) from None


def _read_headers(path: Path) -> tuple[dict[str, _Member], bool]:
    """The arrays by name, and whether `save_feed` wrote them."""
    if not path.is_file():
        raise no_file(path, _HOW_TO_SAVE + '; for images, declare [data.NAME] and write "data:NAME"' * path.is_dir())
    if not zipfile.is_zipfile(path):
        raise BuildError(f"{path.name} is not an .npz file, or is cut short", fix=_HOW_TO_SAVE)
    members, npy = {}, np.lib.format
    with _reading(path) as archive:
        for name in archive.namelist():
            with archive.open(name) as file:
                if file.read(len(npy.MAGIC_PREFIX)) != npy.MAGIC_PREFIX:
                    raise BuildError(f"{path.name} is not an .npz file: {quoted([name])} is no array", fix=_HOW_TO_SAVE)
                read_header = npy.read_array_header_1_0 if file.read(2) == b"\1\0" else npy.read_array_header_2_0
                shape, fortran_order, dtype = read_header(file)
                size = 0 if dtype.hasobject else math.prod(shape) * dtype.itemsize
                if file.tell() + size > archive.getinfo(name).file_size:
                    raise EOFError(f"{name} is cut short")
                members[name.removesuffix(".npy")] = _Member(name, shape, dtype, fortran_order, file.tell())
        return members, archive.comment == _ONE_FEED


def _by_input(members: dict[str, _Member], inputs: Inputs, path: Path) -> dict[str, _Member]:
    names, needed = list(inputs.declared), inputs.unfed
    if list(members) == [_UNNAMED] and len(needed) == 1:
        return {needed[0]: members[_UNNAMED]}
    for name in members:
        if name not in names:
            raise unknown(
                "input", name, [other for other in names if other not in members] or names, named_by=path.name
            )
    if missing := [name for name in needed if name not in members]:
        raise BuildError(f"{path.name} has no array for input {quoted(missing)}", fix=_HOW_TO_SAVE)
    return {name: members[name] for name in names if name in members}


def has_class_labels(path: Path) -> bool:
    labels = _read_headers(path)[0].get(LABELS)
    return bool(labels and labels.dtype.kind in "iu" and len(labels.shape) == 1)


def _as_values(member: _Member, shape: Shape | None) -> _Column | None:
    """The array as one value for the input, or a stack of them."""
    if could_equal(member.shape, shape):
        return _Column(member, 1, member.shape)
    if member.shape and member.shape[0] and could_equal(member.shape[1:], shape):
        return _Column(member, member.shape[0], member.shape[1:])
    return None


def _as_rows(
    members: Mapping[str, _Member],
    shapes: Mapping[str, Shape | None],
    whole: Mapping[str, _Column | None],
    label_count: int | None,
) -> dict[str, _Column]:
    """The arrays that are rows of a batch. Empty if they are better taken as whole values."""
    candidates = {name: found for name, member in members.items() if (found := _rows(member, shapes[name]))}
    misfits = [name for name in members if not whole[name]]
    leaders = misfits or [name for name in candidates if _is_batch(name, shapes, candidates[name], label_count)]
    if not leaders or leaders[0] not in candidates:
        return {}
    leader = max(leaders, key=lambda name: candidates[name].count if name in candidates else 0)
    axis, count = (shapes[leader] or [])[0], candidates[leader].count

    def shares_axis(name: str) -> bool:
        own = (shapes[name] or [])[0]
        return own == axis or not (isinstance(own, int) or isinstance(axis, int))

    rows = {
        name: column
        for name, column in candidates.items()
        if shares_axis(name) and (name in misfits or column.count == count or (column.count == 1 and axis != 1))
    }
    # Another input's free axis, such as a recurrent state's batch or a graph's edges, may depend on this one.
    independent = all(isinstance(size, int) for name in members if name not in rows for size in shapes[name] or ())
    in_step = all(column.count in (1, count) for name, column in whole.items() if column and name not in rows)
    return rows if misfits or ((independent or axis == 1) and in_step) else {}


def _rows(member: _Member, shape: Shape | None) -> _Column | None:
    if not shape or shape[0] == 0 or len(member.shape) - len(shape) not in (0, 1):
        return None
    leading = len(member.shape) - len(shape) + 1
    count, item = math.prod(member.shape[:leading]), member.shape[leading:]
    is_vector = len(shape) == 1 and isinstance(shape[0], int)  # whose only axis is rarely a batch
    if not count or not could_equal(item, shape[1:]) or (is_vector and (leading > 1 or count % int(shape[0] or 1))):
        return None
    return _Column(member, count, item)


def _is_batch(name: str, shapes: Mapping[str, Shape | None], rows: _Column, label_count: int | None) -> bool:
    """Whether the first axis of an input, whose array would also fit as it is, counts samples."""
    first, *rest = shapes[name] or []
    if label_count is not None:
        return label_count == rows.count
    if isinstance(first, int) or not rest or (first and first in rest):
        return False
    if len(rows.member.shape) > len(rest) + 1 and rows.member.shape[1] > 1:  # the user has chosen the batches
        return False
    return is_batch_axis([first, *rest], 0)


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


def save_feed(feed: Mapping[str, object], path: Path) -> None:
    """Write the tensors of a feed so that `read_samples` gives that very feed again."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w") as archive:  # numpy.savez would take an input named "file" for its own parameter
        archive.comment = _ONE_FEED
        for name, value in feed.items():
            if isinstance(value, np.ndarray):
                portable = {"O": str, "V": np.float32}.get(value.dtype.kind, value.dtype)
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, value.astype(portable), allow_pickle=False)
