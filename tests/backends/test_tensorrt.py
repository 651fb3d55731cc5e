"""TensorRT's rules, held against TensorRT-RTX's real parser, and the trtexec command."""

import subprocess
import sys

import numpy as np
import onnx
import pytest

from pipeline.backends.tensorrt.profile import shape_tensors
from pipeline.errors import BuildError
from pipeline.steps.append_nms import append_nms
from pipeline.steps.quantize import quantize
from pipeline.steps.remove_uint8_casts import remove_uint8_casts
from tests.backends.shipping import arguments_of, broken, loaded, review, target_model, with_input, written
from tests.models import parse
from tests.real_models import real
from tests.runner import apply_step

PARSER = """
import sys, tensorrt_rtx_bindings as trt
logger = trt.Logger(trt.Logger.INTERNAL_ERROR)
builder = trt.Builder(logger)
network = builder.create_network(0)
parser = trt.OnnxParser(network, logger)
if parser.parse_from_file(sys.argv[1]):
    inputs = map(network.get_input, range(network.num_inputs))
    print("parsed", *(tensor.name for tensor in inputs if tensor.is_shape_tensor))
else:
    print(parser.get_error(0).node_name(), parser.get_error(0).desc())
"""


def parser_says(model, folder):
    """TensorRT-RTX alone, with none of our code."""
    onnx.save(model, folder / "parsed.onnx")
    command = [sys.executable, "-c", PARSER, folder / "parsed.onnx"]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()[-1]


def command(folder, model, **options):
    return arguments_of(written(target_model(folder, model, "tensorrt", **options)) / "trtexec.sh", "trtexec")


def test_the_real_parser_agrees_on_the_mask_before_and_after(tmp_path):
    before = real("mask")
    after = apply_step(remove_uint8_casts, before)
    assert broken(before, "tensorrt") == [("uint8", "Cast", ["remove_uint8_casts"])]
    assert parser_says(before, tmp_path).startswith("to_bytes Assertion failed: legalUINT8")
    assert broken(after, "tensorrt") == []
    assert parser_says(after, tmp_path) == "parsed"


def test_the_real_parser_refuses_the_cast_of_the_real_detector(tmp_path):
    with pytest.raises(BuildError, match=r'Cast "/model/roi_heads/Cast_1".*legalUINT8'):
        loaded(target_model(tmp_path, real("faster-rcnn-uint8"), "tensorrt"))


@pytest.mark.parametrize(
    ("graph", "rule"),
    [
        ("(uint8[2] x) => (float[2] y) { y = Cast<to = 1>(x) }", None),
        ("(float[2] x) => (uint8[2] y) { y = Cast<to = 2>(x) }", None),
        ("(uint8[2, 2] x) => (float[2, 2] y) { t = Transpose(x)  y = Cast<to = 1>(t) }", "uint8"),
        ("(float[2] x) => (float[2] y) { b = Cast<to = 2>(x)  y = Cast<to = 1>(b) }", "uint8"),
        ("(int16[2] x) => (float[2] y) { y = Cast<to = 1>(x) }", "type"),
        ("(int64[2] x) => (int64[2] y) { y = Add(x, x) }", None),
        ("(float[1,1,8] x) => (float[1,1,6] y) { y = MaxPool<kernel_shape=[2], dilations=[2]>(x) }", "restriction"),
        ("(float[2, 2] x, int64[1] axes) => (float[?, ?] y) { y = ReduceSum(x, axes) }", "restriction"),
    ],
)
def test_the_rules_and_the_real_builder_agree(tmp_path, graph, rule):
    model = parse(f"g {graph}")
    assert [each[0] for each in broken(model, "tensorrt")] == ([rule] if rule else [])
    if rule:
        with pytest.raises(BuildError, match="cannot parse the model"):
            loaded(target_model(tmp_path, model, "tensorrt"))
    else:
        assert loaded(target_model(tmp_path, model, "tensorrt"))["verdict"] == "built"


def test_the_real_parser_lacks_an_operator_that_the_table_lacks(tmp_path):
    model = parse("g (float[2, 2] x) => (float y) { [det] y = Det(x) }")
    assert broken(model, "tensorrt") == [("operator", "Det", [])]
    assert parser_says(model, tmp_path).startswith("det ")


@pytest.mark.parametrize("entry", ["Cast", "uint8", "load"])
def test_allow_turns_the_parsers_refusal_into_a_warning(tmp_path, entry):
    result = loaded(target_model(tmp_path, real("mask"), "tensorrt", [entry]))
    assert result["verdict"] == "rules-only"
    assert f'accepted by allow = ["{entry}"]' in result["warnings"][0]


def test_a_graph_is_built_up_to_an_operator_that_only_rtx_lacks(tmp_path):
    result = loaded(target_model(tmp_path, apply_step(remove_uint8_casts, real("mask")), "tensorrt"))
    assert result["verdict"] == "parsed"
    assert 0 < result["nodes_built"] < result["nodes_parsed"] == result["nodes"]
    assert "cannot build NonZero (2), which is no verdict on full TensorRT" in result["notes"][0]


def test_without_a_profile_there_is_a_warning_and_no_engine(tmp_path):
    model = with_input("x")
    [warning] = review(model, "tensorrt").warnings
    assert "opt_shapes = { x = [1, 4] }" in warning
    assert loaded(target_model(tmp_path, model, "tensorrt"))["verdict"] == "parsed"
    assert loaded(target_model(tmp_path, model, "tensorrt", opt_shapes={"x": [1, 4]}))["verdict"] == "built"


def test_the_command_holds_the_profile_and_the_plug_ins(tmp_path):
    libraries = ["/opt/my libs/$HOME's.so", 'b"; false; "']
    shapes = {"min_shapes": {"x": [1, 4]}, "max_shapes": {"x": [8, 4]}}
    assert command(tmp_path, with_input("x"), plugins=libraries, **shapes) == [
        *("--onnx=model.onnx", "--saveEngine=model.plan", "--skipInference", "--noTF32"),
        *("--minShapes=x:1x4", "--optShapes=x:1x4", "--maxShapes=x:8x4"),
        *(f"--staticPlugins={library}" for library in libraries),
    ]


@pytest.mark.parametrize(
    ("name", "spelt"),
    [("input:0", "'input:0'"), ("a b", "a b"), ('"$(echo a)`echo b`', '"$(echo a)`echo b`'), ("a\n*", "a\n*")],
)
def test_an_awkward_name_reaches_trtexec_as_text(tmp_path, name, spelt):
    assert f"--optShapes={spelt}:2x4" in command(tmp_path, with_input(name), opt_shapes={name: [2, 4]})


def test_a_name_that_trtexec_cannot_read_gets_a_warning():
    [warning] = review(with_input("it's"), "tensorrt", opt_shapes={"it's": [2, 4]}).warnings
    assert "rename" in warning


@pytest.mark.parametrize(("version", "flags"), [(10, ["--stronglyTyped"]), (11, [])])
def test_version_10_is_told_to_keep_the_models_types(tmp_path, version, flags):
    assert command(tmp_path, real("speech"), version=version)[4:] == flags


def test_tf32_is_off_unless_the_target_asks_for_it(tmp_path):
    assert "--noTF32" in command(tmp_path, with_input("x"))
    assert "--noTF32" not in command(tmp_path, with_input("x"), tf32=True)


def test_an_operator_of_version_11_is_refused_for_10():
    model = parse("g (int64 n) => (float[?] y) { y = HannWindow(n) }")
    assert broken(model, "tensorrt") == []
    assert broken(model, "tensorrt", version=10) == [("operator", "HannWindow", [])]


def test_an_unknown_operator_may_come_from_a_plug_in():
    model = parse("g (float[2] x) => (float[2] y) { y = mine.Odd(x) }", domains=["mine"])
    found = review(model, "tensorrt", plugins=["libodd.so"])
    assert not found.broken
    assert "was not checked" in found.warnings[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"opt_shapes": {"image": [1, 4]}}, 'unknown input "image"'),
        ({"opt_shapes": {"x": [1]}}, "has 2 axes"),
        ({"opt_shapes": {"x": [1, 5]}}, "keep the sizes of the fixed axes"),
        ({"opt_shapes": {"x": [2**40, 4]}}, "give sizes from 0"),
        ({"min_shapes": {"x": [9, 4]}, "max_shapes": {"x": [8, 4]}}, "does not lie within"),
    ],
)
def test_a_wrong_profile_is_refused(options, message):
    with pytest.raises(BuildError, match=message):
        review(with_input("x"), "tensorrt", **options)


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        ("Conv(x, w)", (8, 8, 3, 3)),
        ("Conv<group = 8>(x, w)", (8, 1, 3, 3)),
        ("ConvTranspose(x, w)", (8, 8, 2, 2)),
        ("MatMul(x, w)", (16, 16)),
    ],
)
def test_a_layer_in_int8_is_parsed_even_where_rtx_has_no_kernel(tmp_path, layer, shape):
    model = parse(f"g (float[1, 8, 16, 16] x) => (float[1, 8, ?, ?] y) {{ c = {layer}  y = Relu(c) }}")
    noise = np.random.default_rng(0)
    model.graph.initializer.append(onnx.numpy_helper.from_array(noise.normal(size=shape).astype(np.float32), "w"))
    np.savez(tmp_path / "real.npz", x=noise.normal(size=(2, 8, 16, 16)).astype(np.float32))
    model = apply_step(quantize, model, calibration=tmp_path / "real.npz")
    assert broken(model, "tensorrt") == []
    result = loaded(target_model(tmp_path, model, "tensorrt"))
    assert result["nodes_parsed"] == result["nodes"]
    assert result["verdict"] == "built" or "RTX has no kernel" in result["notes"][0]
    assert result["verdict"] == "parsed" or not layer.startswith("Conv(")


RESHAPE = parse("g (float[2, 6] x, int64[2] s) => (float[?, ?] y) { y = Reshape(x, s) }")


@pytest.mark.parametrize(
    "graph",
    [
        "(float[2, 6] x, int64[2] s) => (float[?, ?] y) { y = Reshape(x, s) }",
        "(float[1] x, int32[1] s) => (float[?] y) { c = Cast<to = 7>(s)  t = Add(c, c)  y = Expand(x, t) }",
        "(int64 s) => (int64[?] y) <int64 one = {1}> { y = Range(one, s, one) }",
        "(float[8] x, int64[2] ids) => (float[2] y) { y = Gather(x, ids) }",
        "(float[2] x, int64[2] ids) => (float[2] y) { n = Shape(ids)  y = Reshape(x, n) }",
    ],
)
def test_the_real_parser_agrees_on_which_inputs_are_shape_tensors(tmp_path, graph):
    model = parse(f"g {graph}")
    assert parser_says(model, tmp_path).split() == ["parsed", *shape_tensors(model)]


def test_a_shape_tensor_gets_its_values_from_the_profile(tmp_path):
    model = parse("g (float[1, 1] x, int64[2] s) => (float[?, ?] y) { y = Expand(x, s) }")
    values = {"min_shapes": {"s": [2, 3]}, "max_shapes": {"s": [8, 9]}}
    assert review(model, "tensorrt", **values).warnings == []
    assert command(tmp_path, model, **values)[4:] == ["--minShapes=s:2x3", "--optShapes=s:2x3", "--maxShapes=s:8x9"]
    assert loaded(target_model(tmp_path, model, "tensorrt", **values))["verdict"] == "built"


@pytest.mark.parametrize("options", [{}, {"opt_shapes": {"s": [2]}}])
def test_a_shape_tensor_without_values_gets_a_warning(options):
    [warning] = review(RESHAPE, "tensorrt", **options).warnings
    assert 'the values of input "s" decide a shape' in warning


def test_a_shape_tensor_needs_all_its_values():
    with pytest.raises(BuildError, match="give its 2 values"):
        review(RESHAPE, "tensorrt", opt_shapes={"s": [3, 2, 2]})


@pytest.mark.parametrize("operator", ["InstanceNormalization_TRT", "ModulatedDeformConv2d", "TRT_FP8QuantizeLinear"])
def test_what_comes_with_tensorrt_passes_with_a_note(operator):
    found = review(parse(f"g (float[2] x) => (float[2] y) {{ y = trt.{operator}(x) }}", domains=["trt"]), "tensorrt")
    assert not found.broken
    assert operator in found.notes[0]


def test_the_real_parser_reads_the_operators_of_its_own(tmp_path):
    model = parse(
        "g (float[4, 4] x) => (float[4, 4] y) <float s = {0.1}> "
        "{ q = trt.TRT_FP8QuantizeLinear(x, s)  y = trt.TRT_FP8DequantizeLinear(q, s) }",
        domains=["trt"],
    )
    result = loaded(target_model(tmp_path, model, "tensorrt"))
    assert (result["verdict"], result["nodes_parsed"]) == ("parsed", 2)


def test_the_script_for_the_tflite_plug_in_has_only_flags_that_version_8_knows(tmp_path):
    model = apply_step(append_nms, real("ssd"), kind="tflite_trt", max_detections=4)
    assert command(tmp_path, model, plugins=["libnms.so"], version=10) == [
        *("--onnx=model.onnx", "--saveEngine=model.plan", "--noTF32", "--plugins=libnms.so")
    ]


@pytest.mark.parametrize(("threshold", "refused"), [(0.0, True), (0.0069, True), (0.007, False)])
def test_a_threshold_at_which_efficient_nms_keeps_rejected_boxes_is_refused(threshold, refused):
    model = apply_step(append_nms, real("ssd"), kind="efficient_trt", score_threshold=threshold)
    assert any(each.rule == "runtime-fault" for each in review(model, "tensorrt").broken) == refused
