"""Models for the tests of the steps that edit an interface: random wiring, awkward records, and real exports."""

from dataclasses import dataclass

import numpy as np
import onnx
from hypothesis import strategies as st
from onnx import numpy_helper

from tests.helpers import corpus, run
from tests.minilm import minilm_path

WIDTH = 16  # a square weight of this width is large enough to be lazy
_HEADER = '<ir_version: 10, opset_import: ["" : 17, "local" : 1]>\n'
_FUNCTION = """<domain: "local", opset_import: ["" : 17]>
Twice (x) => (t0) { t0 = Add(x, x) }"""
# Each writes {y}, of the shape [batch, WIDTH], from two earlier tensors of that shape.
_LAYERS = [
    "{y} = Tanh({a})",
    "{y} = Sub({a}, {b})",
    "{y} = MatMul({a}, weight)",
    "{y} = Add({a}, bias)",
    "{y} = local.Twice({a})",
    "{y}_both = Concat<axis = 1>({a}, {b})  {y}_rest, {y} = Split<axis = 1>({y}_both)",
    "{y}_shape = Shape({a})  {y}_flat = Reshape({a}, rest)  {y} = Reshape({y}_flat, {y}_shape)",
    """{y} = If(flag) <then_branch = t () => (float[batch, 16] {y}_t) {{ {y}_t = Neg({a}) }},
        else_branch = e () => (float[batch, 16] {y}_e) {{ {y}_e = Mul({b}, bias) }}>""",
    """{y} = Loop(two, "", {a}) <body = l (int64 {y}_i, bool {y}_go, float[batch, 16] {y}_old)
        => (bool {y}_on, float[batch, 16] {y}_new) {{ {y}_on = Identity({y}_go)  {y}_new = Add({y}_old, {b}) }}>""",
]


@dataclass(repr=False)
class Wired:
    model: onnx.ModelProto
    feeds: dict
    layers: list
    """The tensors of the shape [batch, WIDTH] that nodes of the main graph write."""

    def __repr__(self):
        return onnx.printer.to_text(self.model)


@st.composite
def wired_graphs(draw):
    """A valid model with subgraphs, a function, dead nodes and a lazy weight, which is fed a batch of 3."""
    tensors, lines = ["x", "z"], []
    for index in range(draw(st.integers(1, 7))):
        a, b = draw(st.sampled_from(tensors[-2:])), draw(st.sampled_from(tensors))
        lines.append(f"[n{index}] " + draw(st.sampled_from(_LAYERS)).format(y=f"t{index}", a=a, b=b))
        tensors.append(f"t{index}")
    outputs = dict.fromkeys([draw(st.sampled_from(tensors[2:])), tensors[-1]])
    bias = ", float[16] bias" if draw(st.booleans()) else ""
    model = onnx.parser.parse_model(
        _HEADER
        + f"""g (float[batch, 16] x, float[batch, 16] z, bool flag{bias})
        => ({", ".join(f"float[batch, 16] {name}" for name in outputs)})
        <int64[1] rest = {{-1}}, int64 two = {{2}}> {{ {"  ".join(lines)} }}\n{_FUNCTION}"""
    )
    rng = np.random.default_rng(0)
    for name, shape in (("weight", (WIDTH, WIDTH)), ("bias", WIDTH)):
        model.graph.initializer.append(numpy_helper.from_array(rng.standard_normal(shape, np.float32), name))
    if copies := draw(st.integers(0, 2)):
        model = onnx.shape_inference.infer_shapes(model)
        model.graph.value_info.extend(model.graph.value_info[:] * (copies - 1))
    onnx.checker.check_model(model, full_check=True)
    feeds = {name: rng.standard_normal((3, WIDTH), np.float32) for name in "xz"}
    return Wired(model, feeds | {"flag": np.array(draw(st.booleans()))}, tensors[2:])


def record(model, **shapes):
    """Add float entries to the model's value_info."""
    for name, shape in shapes.items():
        model.graph.value_info.append(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape))
    return model


def names_of(values):
    return [value.name for value in values]


def shapes_of(values):
    """Declared shapes by name, with None for an unnamed free axis."""
    return {
        value.name: [getattr(axis, axis.WhichOneof("value") or "", None) for axis in value.type.tensor_type.shape.dim]
        for value in values
    }


def values_of(model, feeds, tensors):
    """What onnxruntime computes for any tensors, without the help of a step."""
    opened = onnx.ModelProto()
    opened.CopyFrom(model)
    del opened.graph.output[:]
    opened.graph.output.extend(onnx.ValueInfoProto(name=name) for name in dict.fromkeys(tensors))
    return run(opened, feeds)


def run_as_declared(model, feeds):
    """The outputs, once the model has passed the full check and each has shown the type and shape that it declares."""
    onnx.checker.check_model(model, full_check=True)
    results = run(model, feeds)
    arrays, symbols = feeds | results, {}
    for value in (*model.graph.input, *model.graph.output):
        if (array := arrays.get(value.name)) is not None:
            assert value.type.tensor_type.elem_type == onnx.helper.np_dtype_to_tensor_dtype(array.dtype), value.name
            for axis, size in zip(shapes_of([value])[value.name], array.shape, strict=True):
                assert size == (symbols.setdefault(axis, size) if isinstance(axis, str) else axis) or axis is None, (
                    value
                )
    return results


def assert_same(actual, expected):
    assert list(actual) == list(expected)
    for name, array in expected.items():
        np.testing.assert_allclose(actual[name], array, rtol=1e-4, atol=1e-5, err_msg=name, strict=True)


def _noise(*shape, dtype=np.float32):
    return np.random.default_rng(0).random(shape).astype(dtype)


_TOKENS = np.int64([[101, 7592, 2088, 102, 0], [101, 2748, 102, 0, 0]])
EXPORTS = {
    "minilm": {"input_ids": _TOKENS, "attention_mask": np.int64(_TOKENS > 0), "token_type_ids": _TOKENS * 0},
    "silero-vad": {"input": _noise(3, 576), "state": _noise(2, 3, 128), "sr": np.array(16000)},
    "ultraface-rfb-320": {"input": _noise(1, 3, 240, 320)},
    "faster-rcnn-uint8": {"image": _noise(3, 96, 128)},
    "faster-rcnn-uint8-slice": {"image": _noise(3, 96, 128)},
    "jasper-fp16": {"input__0": _noise(2, 64, 51, dtype=np.float16)},
    "ssd-mobilenet-v1": {"normalized_input_image_tensor": np.uint8(_noise(1, 300, 300, 3) * 255)},
    "yolo11n": {"images": _noise(1, 3, 320, 320)},
    "yolo-depth": {"images": _noise(1, 3, 256, 256)},
}
"""Inputs for each real export."""


def export_path(name):
    return minilm_path() if name == "minilm" else corpus(f"models/{name}.onnx")
