"""Random models with subgraphs, a function, dead nodes and a lazy weight."""

from dataclasses import dataclass

import numpy as np
import onnx
from hypothesis import strategies as st
from onnx import numpy_helper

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
