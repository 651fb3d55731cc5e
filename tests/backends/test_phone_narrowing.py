"""Narrow files for LiteRT and ncnn, with the real converters and runtimes."""

import shutil
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from pipeline.backends import litert, runner
from pipeline.backends.narrowing import Narrowing
from pipeline.errors import BuildError
from tests.backends.shipping import target_model, written
from tests.models import parse, with_weights
from tests.oracle import run
from tests.real_models import corpus

RNG = np.random.default_rng(0)
IMAGES = RNG.standard_normal((24, 1, 3, 16, 16), np.float32)


def weights(**shapes):
    rng = np.random.default_rng(1)
    return {
        name: rng.standard_normal(shape, np.float32) / float(np.prod(shape[1:])) ** 0.5
        for name, shape in shapes.items()
    }


def detector():
    """A stem, a residual block with uneven channels, and a head whose one output holds pixels beside scores."""
    model = parse("""g (float[1, 3, 16, 16] x) => (float[1, 8, 16] y)
        <int64[3] sizes = {1, 4, 16}, float pixels = {300}> {
        a = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(x, stem)  b = Relu(a)
        c = MaxPool<kernel_shape = [3, 3], pads = [1, 1, 1, 1], strides = [2, 2]>(b)
        [wide] d = Conv<pads = [1, 1, 1, 1]>(c, uneven)  e = Relu(d)
        f = Conv<pads = [1, 1, 1, 1], group = 32>(e, depthwise)  s = Sigmoid(f)  h = Mul(f, s)  i = Add(h, c)
        j = Concat<axis = 1>(i, c)
        k = Conv(j, boxes)  l = Reshape(k, sizes)  m = Mul(l, pixels)
        n = Conv(j, scores)  o = Reshape(n, sizes)  p = Sigmoid(o)
        y = Concat<axis = 1>(m, p) }""")
    head = (4, 64, 1, 1)
    values = weights(stem=(32, 3, 3, 3), uneven=(32, 32, 3, 3), depthwise=(32, 1, 3, 3), boxes=head, scores=head)
    values["uneven"][::2] /= 30
    values["depthwise"][::2] *= 30
    return with_weights(model, **values)


def narrowed(folder, model, backend, step, samples=None, **given):
    if samples is not None:
        np.savez(folder / "seen.npz", **samples)
    defaults = {"calibration": samples and str(folder / "seen.npz"), "method": "minmax", "per_channel": True}
    return replace(target_model(folder, model, backend), narrowing=(Narrowing(step, defaults | given),))


def errors(target, folder, model, feeds, *parts):
    """The root mean square of the error over that of the values, for each of these parts of the output."""
    with runner.open(target, folder) as session:
        actual = np.array([each["y"] for each in session.run_all(feeds)])
    expected = np.array([run(model, feed)["y"] for feed in feeds])
    return [np.linalg.norm((actual - expected)[part]) / np.linalg.norm(expected[part]) for part in parts or [...]]


def kernels(folder):
    """How often the interpreter has each operator with each type of its last two inputs but a bias."""
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(model_path=str(folder / "model.tflite"))
    types = {each["index"]: each["dtype"].__name__ for each in interpreter.get_tensor_details()}
    return Counter(
        (each["op_name"], *(types[at] for at in each["inputs"][:2])) for each in interpreter._get_ops_details()
    )


def size(folder):
    return sum(file.stat().st_size for file in folder.iterdir())


UNSEEN = [{"x": image} for image in IMAGES[16:]]
BOXES, SCORES = np.s_[:, :, :4], np.s_[:, :, 4:]


@pytest.mark.slow
@pytest.mark.parametrize("given", [{}, {"method": "percentile"}])
def test_calibration_gives_int8_layers_and_leaves_the_decoding_in_floats(tmp_path, require, given):
    require("litert")
    model = detector()
    target = narrowed(tmp_path, model, "litert", "quantize", {"x": IMAGES[:16]}, **given)
    folder = written(target)
    found = kernels(folder)
    assert (found["CONV_2D", "int8", "int8"], found["DEPTHWISE_CONV_2D", "int8", "int8"]) == (4, 1)
    assert (found["QUANTIZE", "float32"], found["DEQUANTIZE", "int8"], found["LOGISTIC", "float32"]) == (1, 2, 1)
    assert size(folder) < 0.5 * model.ByteSize()
    assert 0 < max(errors(target, folder, model, UNSEEN, BOXES, SCORES)) < 0.04
    assert [port["type"] for side in runner.deployment(target, folder)["mapping"].values() for port in side] == [
        "float32"
    ] * 2


@pytest.mark.slow
def test_a_kept_layer_stays_in_floats_and_one_scale_serves_each_other(tmp_path, require):
    require("litert")
    model, given = detector(), {"keep_nodes": ["wide", "f"], "per_channel": False}
    target = narrowed(tmp_path, model, "litert", "quantize", {"x": IMAGES[:16]}, **given)
    folder = written(target)
    found = kernels(folder)
    assert (found["CONV_2D", "int8", "int8"], found["CONV_2D", "float32", "float32"]) == (3, 1)
    assert found["DEPTHWISE_CONV_2D", "float32", "float32"] == 1
    assert max(errors(target, folder, model, UNSEEN, BOXES, SCORES)) < 0.04


@pytest.mark.slow
def test_the_full_integer_form_has_no_float(tmp_path, require):
    require("litert")
    model, folder = detector(), tmp_path / "artifact"
    target = narrowed(tmp_path, model, "litert", "quantize", {"x": IMAGES[:16]})
    folder.mkdir()
    litert.convert(target, folder / "model.tflite", full_integer=True)
    assert not [kernel for kernel in kernels(folder) if "float32" in kernel]
    assert errors(target, folder, model, UNSEEN, BOXES)[0] < 0.05


@pytest.mark.slow
def test_a_last_layer_that_mixes_scales_gives_floats(tmp_path, require):
    require("litert")
    model = parse(
        "g (float[1, 3, 16, 16] x) => (float[1, 2, 16, 16] y) { a = Conv(x, u)  b = Relu(a)  y = Conv(b, v) }"
    )
    values = weights(u=(16, 3, 1, 1), v=(2, 16, 1, 1))
    values["v"][0] *= 500
    target = narrowed(tmp_path, with_weights(model, **values), "litert", "quantize", {"x": IMAGES[:16]})
    assert max(errors(target, written(target), model, UNSEEN, np.s_[:, :, 0], np.s_[:, :, 1])) < 0.04


@pytest.mark.slow
@pytest.mark.parametrize("samples", [None, {"ids": RNG.integers(0, 900, (32, 1, 6))}])
def test_a_text_models_products_and_its_tied_table_are_int8(tmp_path, require, samples):
    require("litert")
    model = parse("""g (int64[1, 6] ids) => (float[1, 6, 900] y) {
        e = Gather(table, ids)  a = MatMul(e, u)  b = Add(a, bias)  r = Relu(b)
        h = MatMul(r, v)  y = MatMul(h, head) }""")
    values = weights(table=(900, 64), u=(64, 96), v=(96, 64))
    with_weights(model, **values, bias=np.full(96, 0.01, np.float32), head=values["table"].T.copy())
    target = narrowed(tmp_path, model, "litert", "quantize", samples)
    folder = written(target)
    assert sum(count for kernel, count in kernels(folder).items() if kernel[::2] == ("FULLY_CONNECTED", "int8")) == 3
    assert size(folder) < 0.2 * model.ByteSize()
    assert 0 < errors(target, folder, model, [{"ids": np.int64([[0, 5, 899, -1, 7, 300]])}])[0] < 0.04


@pytest.mark.slow
def test_grouped_and_transposed_convolutions_stay_in_int8_from_one_to_the_next(tmp_path, require):
    require("litert")
    model = parse("""g (float[1, 3, 16, 16] x) => (float[1, 32, 16, 16] y) {
        a = Conv(x, stem)  b = Relu(a)  c = Conv<group = 4, pads = [1, 1, 1, 1], strides = [2, 2]>(b, grouped)
        d = Relu(c)  e = ConvTranspose<strides = [2, 2], kernel_shape = [2, 2]>(d, up, bias)  f = Relu(e)
        h = Conv(f, mixing)  y = Conv<group = 16, pads = [1, 1, 1, 1]>(h, doubling) }""")
    shapes = {"stem": (16, 3, 1, 1), "grouped": (32, 4, 3, 3), "up": (32, 16, 2, 2), "mixing": (16, 16, 1, 1)}
    values = weights(**shapes, doubling=(32, 1, 3, 3), bias=(16,))
    values["stem"][:5] /= 10
    target = narrowed(tmp_path, with_weights(model, **values), "litert", "quantize", {"x": IMAGES[:16]})
    folder = written(target)
    found = kernels(folder)
    assert (found["QUANTIZE", "float32"], found["TRANSPOSE_CONV", "int32", "int8"]) == (1, 1)
    assert found["DEPTHWISE_CONV_2D", "float32", "float32"] == 1
    assert errors(target, folder, model, UNSEEN)[0] < 0.04


@pytest.mark.slow
def test_convolutions_need_calibration(tmp_path, require):
    require("litert")
    with pytest.raises(BuildError, match="give it calibration"):
        written(narrowed(tmp_path, detector(), "litert", "quantize"))


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["litert", "ncnn", "openvino"])
def test_to_fp16_halves_the_files_and_they_run(zoo, require, backend):
    require(*[backend] * (backend != "openvino"))
    model = parse("g (float[1, 64, 4, 4] x) => (float[1, 64, 2, 2] y) { a = Conv(x, w, b)  y = Relu(a) }")
    zoo.save("m.onnx", with_weights(model, **weights(w=(64, 64, 3, 3), b=(64,))))
    zoo.manifest(f'[models.m]\nsource.path = "m.onnx"\ntargets.{backend}.steps = ["to_fp16"]')
    zoo.doit()
    assert sum(file.stat().st_size for file in zoo.root.glob("dist/m/*/model.*")) < 0.56 * model.ByteSize()
    assert zoo.json(f"dist/m/{backend}/checks.json")["backend"]["verdict"] == "ran"


@pytest.mark.parametrize(
    ("backend", "step", "given", "message"),
    [
        ("ncnn", "quantize", {}, "use to_fp16 instead"),
        ("ncnn", "quantize_weights", {}, "use to_fp16 instead"),
        ("ncnn", "to_fp16", {"keep_nodes": ["wide"]}, "cannot heed keep_nodes"),
        ("litert", "quantize_weights", {}, "use quantize or to_fp16 instead"),
        ("litert", "to_fp16", {"keep_io": False}, "cannot heed keep_io = false"),
    ],
)
def test_what_cannot_be_narrow_is_refused_before_the_conversion(tmp_path, backend, step, given, message):
    with pytest.raises(BuildError, match=message):
        runner.review(narrowed(tmp_path, detector(), backend, step, **given))


@pytest.mark.slow
def test_a_trained_model_keeps_its_accuracy_in_int8_and_is_reproduced(zoo, require):
    require("litert")
    digits = np.load(corpus("models/digits.npz"))
    images = (digits["images"][:, None].astype(np.float32) / 255 - 0.3) / 0.4
    np.savez(zoo.root / "seen.npz", image=images[:100])
    np.savez(zoo.root / "unseen.npz", image=images[100:], labels=digits["labels"][100:])
    shutil.copy(corpus("models/digits-cnn.onnx"), zoo.root)
    zoo.manifest("""
        [models.digits]
        source.path = "digits-cnn.onnx"
        verify.inputs = "unseen.npz"
        accuracy = { inputs = "unseen.npz", metric = "top1", max_drop = 0.005 }
        targets.litert.steps = [{ use = "quantize", calibration = "seen.npz" }]
    """)
    zoo.doit()
    assert kernels(zoo.root / "dist/digits/litert")["CONV_2D", "int8", "int8"] == 3
    assert zoo.json("dist/digits/litert/checks.json")["equivalence"]["verdict"] != "identical"
    zoo.zoomake("reproduce")


@pytest.mark.slow
def test_a_step_that_narrows_the_onnx_model_fails_since_the_converter_widens_it(zoo, require):
    require("litert")
    zoo.save(
        "m.onnx",
        with_weights(parse("g (float[1, 64] x) => (float[1, 64] y) { y = MatMul(x, w) }"), **weights(w=(64, 64))),
    )
    zoo.manifest('[models.m]\nsource.path = "m.onnx"\ntargets.litert.steps = [{ use = "to_fp16", backend = "onnx" }]')
    assert "the converter of litert widens the weights that step 1 (to_fp16) narrowed" in zoo.fails().output
