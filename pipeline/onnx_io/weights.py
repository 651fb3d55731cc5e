"""The weights of the model being edited: read when asked for, and written one tensor at a time.

A skeleton's large tensors lie in files of its own folder that are named by their hash. Bytes that an edit leaves alone
stay where they are, and new bytes go to one new file.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx
from onnx import numpy_helper

from pipeline.onnx_io import tensor_refs, walk
from pipeline.onnx_io.external import auxiliary_tensors, data_file, embed_auxiliary_tensors, locate_external
from pipeline.onnx_io.reader import read_model
from pipeline.onnx_io.wire import FileRange
from pipeline.store.digest import BLOB_SUFFIX, HashingWriter, keep_as_blob
from pipeline.store.files import read_chunks, temp_path_for

Array = npt.NDArray[Any]

_ALIGNMENT = 64
_HEAD_BYTES = 64
_current: ContextVar["WeightStore"] = ContextVar("weights")


class WeightStore:
    """The weight files in one folder, and the one new file that an edit may add to them."""

    def __init__(self, folder: Path, owner: str) -> None:
        self.folder = folder
        self._new_path = temp_path_for(folder / f"{owner}.weights")
        self._new: HashingWriter | None = None
        self._known: dict[int, dict[FileRange, None]] = defaultdict(dict)
        self._by_head: dict[int, dict[bytes, list[FileRange]]] = {}

    def locate(self, tensor: onnx.TensorProto) -> FileRange:
        if self._new:
            self._new.flush()
        return tensor_refs.range_of(tensor, self.folder)

    def remember(self, tensor: onnx.TensorProto) -> FileRange:
        """Note where a lazy tensor lies, so that the same bytes are not stored again if they come back."""
        span = self.locate(tensor)
        self._known[span.length][span] = None
        self._by_head.pop(span.length, None)
        return span

    def put(self, tensor: onnx.TensorProto, data: bytes | memoryview) -> None:
        """Make `data` the tensor's bytes. Its type and shape must be set already."""
        if not tensor_refs.is_large(tensor) or tensor_refs.byte_size(tensor) != len(data):
            tensor_refs.embed(tensor, bytes(data))
            return
        span = self._find(memoryview(data)) or self._append(data)
        tensor_refs.refer(tensor, span.path.name, span.offset, span.length)

    def settle(self, model: onnx.ModelProto) -> list[str]:
        """Turn `model` into a skeleton whose weights are all in place, and return the names of their files."""
        lazy = []
        for tensor in walk.tensors(model):
            if tensor.HasField("raw_data") and tensor_refs.is_large(tensor):
                self.put(tensor, tensor.raw_data)
            if tensor_refs.is_lazy(tensor):
                lazy.append(tensor)
        locations = [entry for tensor in lazy for entry in tensor.external_data if entry.key == "location"]
        if self._new and (fresh := [entry for entry in locations if entry.value == self._new_path.name]):
            name = keep_as_blob(self._new_path, self._new.finish()).name
            self._new = None
            for entry in fresh:
                entry.value = name
        return sorted({entry.value for entry in locations})

    def close(self) -> None:
        if self._new:
            self._new.discard()

    def _append(self, data: bytes | memoryview) -> FileRange:
        self._new = self._new or HashingWriter(self._new_path)
        self._new.write(bytes(-self._new.size % _ALIGNMENT))
        offset = self._new.size
        self._new.write(data)
        return FileRange(self._new_path, offset, len(data))

    def _find(self, data: memoryview) -> FileRange | None:
        if len(data) not in self._by_head:
            by_head = self._by_head[len(data)] = defaultdict(list)
            for span in self._known[len(data)]:
                by_head[tensor_refs.read_range(FileRange(span.path, span.offset, _HEAD_BYTES))].append(span)
        candidates = self._by_head[len(data)].get(bytes(data[:_HEAD_BYTES]), ())
        return next((span for span in candidates if _holds(span, data)), None)


def _holds(span: FileRange, data: memoryview) -> bool:
    position = 0
    for chunk in read_chunks(span.path, span.offset, span.length):
        if chunk != data[position : position + len(chunk)].tobytes():
            return False
        position += len(chunk)
    return True


@contextmanager
def weights_in(folder: Path, owner: str = "edit") -> Iterator[WeightStore]:
    """Let the functions below reach the weights of models in `folder`. `owner` keeps concurrent writers apart."""
    store = WeightStore(folder, owner)
    token = _current.set(store)
    try:
        yield store
    finally:
        _current.reset(token)
        store.close()


def current_store() -> WeightStore:
    return _current.get()


def scratch_folder() -> Path | None:
    """Where large temporary files belong: beside the weights, or None for the system's choice if no store is open."""
    store = _current.get(None)
    return store.folder if store else None


def read_bytes(tensor: onnx.TensorProto) -> bytes:
    """The bytes of a lazy tensor."""
    return tensor_refs.read_range(current_store().remember(tensor))


def read_array(tensor: onnx.TensorProto) -> Array:
    """The values of any tensor, lazy or not. Treat the array as read-only."""
    if not tensor_refs.is_lazy(tensor):
        return numpy_helper.to_array(tensor)
    data = read_bytes(tensor)
    if tensor_refs.element_bits(tensor.data_type) % 8:
        return numpy_helper.to_array(onnx.TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=data))
    return np.frombuffer(data, onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)).reshape(tuple(tensor.dims))


def write_array(tensor: onnx.TensorProto, array: Array) -> None:
    """Give `tensor` the type, shape and values of `array`. Large values go straight to disk; the name stays."""
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    store = _current.get(None)
    if store is None or array.dtype.kind not in "fiub":
        encoded = numpy_helper.from_array(array)
        tensor_refs.clear_data(tensor)
        tensor.ClearField("dims")
        tensor.MergeFrom(encoded)
        return
    tensor.data_type = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
    tensor.dims[:] = array.shape
    store.put(tensor, np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


def load_weights(model: onnx.ModelProto) -> None:
    """Read every lazy tensor into `model`."""
    for tensor in filter(tensor_refs.is_lazy, walk.tensors(model)):
        tensor_refs.embed(tensor, read_bytes(tensor))


def take_over(model: onnx.ModelProto, path: Path, name: str) -> None:
    """Replace `model` with the one that another program wrote to `path`, storing only the weights that differ."""
    store = current_store()
    for tensor in filter(tensor_refs.is_lazy, walk.tensors(model)):
        if tensor_refs.location(tensor).endswith(BLOB_SUFFIX):
            store.remember(tensor)

    result = read_model(path, name=name)
    external = locate_external(result, path, name, lambda location: data_file(path, location, name))
    kept_inline = {id(tensor): tensor for tensor in auxiliary_tensors(result)}
    for tensor, span in external:
        (tensor_refs.embed if id(tensor) in kept_inline else store.put)(tensor, tensor_refs.read_range(span))
    embed_auxiliary_tensors(result, path.parent)
    for tensor in filter(tensor_refs.is_lazy, walk.tensors(result)):
        if tensor_refs.location(tensor) == path.name:
            store.put(tensor, tensor_refs.read_range(tensor_refs.range_of(tensor, path.parent)))
    model.CopyFrom(result)
