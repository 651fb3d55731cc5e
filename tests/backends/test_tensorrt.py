"""TensorRT's rules, held against TensorRT-RTX's real parser, and the trtexec command."""

import subprocess
import sys

import onnx
import pytest

from pipeline.errors import BuildError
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
    print("parsed")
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
        *("--onnx=model.onnx", "--saveEngine=model.plan", "--skipInference"),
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
    assert command(tmp_path, real("speech"), version=version)[3:] == flags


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
