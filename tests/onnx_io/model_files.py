"""Random models with tensors of every type in every place, and the files that hold them."""

import contextlib
import math
import random
import tempfile
from copy import deepcopy
from pathlib import Path

import numpy as np
import onnx
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper

from pipeline.onnx_io.external import data_file, ingest
from pipeline.store.digest import blob_name, hash_file

NUMERIC_TYPES = sorted(set(helper.get_all_tensor_dtypes()) - {TensorProto.STRING})
# Field 1000 as a varint, 1001 as bytes, 1002 and 1003 of fixed width, and 1004 as a group that holds a field 9.
UNKNOWN_FIELDS = [
    b"\xc0\x3e\x07",
    b"\xca\x3e\x08location",
    b"\xd5\x3eabcd",
    b"\xd9\x3eabcdefgh",
    b"\xe3\x3eJ\x01x\xe4\x3e",
]
WEIGHT = numpy_helper.from_array(np.arange(256, dtype=np.float32), "w")
_SHAPES = [(), (0, 3), (5,), (255,), (256,), (1023,), (33, 37), (2049,), (3, 41, 35), (8192,), (16385,)]


@contextlib.contextmanager
def scratch():
    with tempfile.TemporaryDirectory() as name:
        yield Path(name)


def holding(*weights, nodes=()):
    graph = helper.make_graph(nodes, "g", [], [], weights)
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 17)])


def random_array(data_type, shape, seed):
    """Any bits that the type can hold, decoded by onnx itself."""
    noise = random.Random(seed).randbytes(16 * math.prod(shape))
    size = len(numpy_helper.from_array(_zeros(data_type, shape)).raw_data)
    raw = bytes(byte & 1 for byte in noise[:size]) if data_type == TensorProto.BOOL else noise[:size]
    return numpy_helper.to_array(TensorProto(dims=shape, data_type=data_type, raw_data=raw))


def _zeros(data_type, shape):
    return np.zeros(shape, helper.tensor_dtype_to_np_dtype(data_type))


arrays = st.builds(random_array, st.sampled_from(NUMERIC_TYPES), st.sampled_from(_SHAPES), st.integers(0, 2))


@st.composite
def _decorated(draw, message):
    message.doc_string = draw(st.sampled_from(["", "location", "é" * 700]))
    if draw(st.integers(0, 3)) == 0:
        message.MergeFromString(draw(st.sampled_from(UNKNOWN_FIELDS)))
    return message


@st.composite
def tensors(draw):
    name, storage = f"t{draw(st.integers(0, 99))}", draw(st.sampled_from(["raw"] * 5 + ["typed", "strings"]))
    if storage == "raw":
        tensor = numpy_helper.from_array(draw(arrays), name)
    elif storage == "typed":
        data_type, count = draw(st.sampled_from(NUMERIC_TYPES)), draw(st.sampled_from([2, 2100]))
        tensor = helper.make_tensor(name, data_type, [count], [1, 2] * (count // 2))
    else:
        tensor = helper.make_tensor(name, TensorProto.STRING, [2], [b"location" * 200, b"\xff"])
    if draw(st.booleans()):
        tensor.metadata_props.add(key="location", value="here")
    return draw(_decorated(tensor))


@st.composite
def _nodes(draw, depth):
    kind = draw(st.sampled_from(["tensor", "tensors", "sparse", "ints"] + ["graph", "graphs"] * bool(depth)))
    values = {
        "tensor": tensors(),
        "tensors": st.lists(tensors(), min_size=1, max_size=2),
        "sparse": st.builds(helper.make_sparse_tensor, tensors(), tensors(), st.just([9999])),
        "ints": st.just(list(range(700))),
        "graph": _graphs(depth - 1),
        "graphs": st.lists(_graphs(depth - 1), min_size=1, max_size=2),
    }
    node = helper.make_node("Constant" if kind == "tensor" else "Other", [], ["y"], value=draw(values[kind]))
    draw(_decorated(node.attribute[0]))
    return draw(_decorated(node))


@st.composite
def _graphs(draw, depth):
    nodes, weights = draw(st.lists(_nodes(depth), max_size=2)), draw(st.lists(tensors(), max_size=3))
    return draw(_decorated(helper.make_graph(nodes, "g", [], [], weights)))


@st.composite
def models(draw):
    """Well-formed files. Their graphs need not make sense: reading and writing must not care."""
    model = helper.make_model(draw(_graphs(2)), ir_version=10, opset_imports=[helper.make_opsetid("", 21)])
    for index in range(draw(st.integers(0, 2))):
        function = model.functions.add(name=f"f{index}", domain="local", node=draw(st.lists(_nodes(1), max_size=2)))
        if draw(st.booleans()):
            function.attribute_proto.append(helper.make_attribute("default", draw(tensors())))
    if draw(st.integers(0, 4)) == 0:
        model.training_info.add().initialization.CopyFrom(draw(_graphs(0)))
    return draw(_decorated(model))


def every_tensor(message):
    """Found by reflection, so that a place that the product forgets is not forgotten here."""
    if isinstance(message, TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type:
            for child in value if field.is_repeated else [value]:
                yield from every_tensor(child)


def loaded(model, folder):
    """A copy with all external bytes read in by onnx."""
    model = deepcopy(model)
    for tensor in every_tensor(model):
        if tensor.data_location == TensorProto.EXTERNAL:
            onnx.external_data_helper.load_external_data_for_tensor(tensor, str(folder))
            tensor.ClearField("data_location")
    return model


def save_external(model, folder, location_of):
    """Save as `m.onnx`, with each raw tensor in the file that `location_of` its index names."""
    model = deepcopy(model)
    for index, tensor in enumerate(tensor for tensor in every_tensor(model) if tensor.raw_data):
        path = folder / location_of(index)
        path.parent.mkdir(exist_ok=True)
        with open(path, "ab") as file:
            onnx.external_data_helper.set_external_data(tensor, location_of(index), file.tell(), len(tensor.raw_data))
            file.write(tensor.raw_data)
        tensor.ClearField("raw_data")
    (folder / "m.onnx").write_bytes(model.SerializeToString())
    return folder / "m.onnx"


def take_in(path, store):
    """Copy a model file and its data into the folder `store` as a build does, and return what `ingest` does."""

    def keep(file):
        store.mkdir(exist_ok=True)
        blob = store / blob_name(hash_file(file))
        blob.write_bytes(file.read_bytes())
        return blob

    return ingest(keep(path), path.name, lambda location: keep(data_file(path, location, path.name)))
