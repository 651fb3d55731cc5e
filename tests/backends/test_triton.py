"""Triton's model folder, with its config read by the protobuf schema of Triton's own client."""

import importlib.metadata
import importlib.util
from contextlib import nullcontext
from dataclasses import replace
from functools import cache

import numpy as np
import onnxruntime
import pytest
from google.protobuf import text_format

from pipeline.backends import runner
from pipeline.errors import BuildError
from tests.backends.shipping import broken, loaded, review, target_model, trial_of, with_input, written
from tests.backends.triton_server import MISLEADING, deploy, misleading
from tests.models import dense_model, parse
from tests.real_models import real


@cache
def schema():
    """The module alone, since its package wants gRPC."""
    file = importlib.metadata.distribution("tritonclient").locate_file("tritonclient/grpc/model_config_pb2.py")
    spec = importlib.util.spec_from_file_location("model_config_pb2", file)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def config_in(folder):
    return text_format.Parse((folder / "config.pbtxt").read_text("ascii"), schema().ModelConfig())


def config_of(folder, model, **options):
    assert broken(model, "triton", **options) == []
    return config_in(written(target_model(folder, model, "triton", **options)))


def rows(tensors):
    return [
        (each.name, schema().DataType.Name(each.data_type), list(each.dims), each.HasField("reshape"))
        for each in tensors
    ]


def test_without_batching_the_dims_are_the_whole_shape(tmp_path):
    config = config_of(tmp_path, dense_model())
    assert (config.name, config.backend, config.max_batch_size) == ("", "onnxruntime", 0)
    assert rows(config.input) == [("x", "TYPE_FP32", [-1, 32], False)]


def test_with_batching_the_dims_omit_the_batch_and_are_never_empty(tmp_path):
    model = parse("g (float[n, t, 4] x, int64[n] k) => (float[n, t, 4] y, bool[n] z) { y = Relu(x)  z = Equal(k, k) }")
    config = config_of(tmp_path, model, max_batch_size=8, name="text")
    assert (config.name, config.max_batch_size) == ("text", 8)
    assert rows(config.input) == [("x", "TYPE_FP32", [-1, 4], False), ("k", "TYPE_INT64", [1], True)]
    assert rows(config.output) == [("y", "TYPE_FP32", [-1, 4], False), ("z", "TYPE_BOOL", [1], True)]
    assert list(config.input[1].reshape.shape) == []


def test_a_scalar_has_dims_of_1_and_no_reshape_which_triton_refuses_without_batching(tmp_path):
    config = config_of(tmp_path, parse("g (double x) => (double y) { y = Neg(x) }"))
    assert rows([*config.input, *config.output]) == [("x", "TYPE_FP64", [1], False), ("y", "TYPE_FP64", [1], False)]


@pytest.mark.parametrize(
    ("element", "name"),
    [("float16", "FP16"), ("bfloat16", "BF16"), ("string", "STRING"), ("uint8", "UINT8"), ("int16", "INT16")],
)
def test_the_types_have_tritons_names(tmp_path, element, name):
    model = parse(f"g ({element}[2] x) => ({element}[2] y) {{ y = Identity(x) }}")
    assert rows(config_of(tmp_path, model).output) == [("y", f"TYPE_{name}", [2], False)]


@pytest.mark.parametrize("name", ['a" } ] max_batch_size: 9 #', "back\\slash\nline", "é日本", "input:0"])
def test_an_awkward_name_stays_text(tmp_path, name):
    config = config_of(tmp_path, with_input(name), name='it\'s "é"')
    assert (config.name, config.input[0].name, config.max_batch_size) == ('it\'s "é"', name, 0)


def shapes_in(session):
    return {each.name: [size if isinstance(size, int) else -1 for size in each.shape] for each in session.get_outputs()}


@pytest.mark.parametrize(
    "name", [*MISLEADING, "silero-vad", "ultraface-rfb-320", pytest.param("faster-rcnn-uint8", marks=pytest.mark.slow)]
)
def test_the_config_has_the_inputs_and_the_output_dims_that_a_session_has(tmp_path, name):
    folder = written(target_model(tmp_path, misleading(name) if name in MISLEADING else real(name), "triton"))
    session, config = onnxruntime.InferenceSession(folder / "1/model.onnx"), config_in(folder)
    assert [each.name for each in config.input] == [each.name for each in session.get_inputs()]
    assert {each.name: list(each.dims) for each in config.output} == shapes_in(session)


def test_a_model_that_loads_only_on_the_server_keeps_its_declared_dims(tmp_path):
    model = parse("g (float[n, 4] x) => (float[n, 2] y) { y = acme.Pool(x) }", domains=["acme"])
    folder = written(target_model(tmp_path, model, "triton", allow=["operator"]))
    assert rows(config_in(folder).output) == [("y", "TYPE_FP32", [-1, 2], False)]


@pytest.mark.parametrize(
    ("interface", "message"),
    [("(float[n, 8] x) => (float[n, 2, 4] y)", "another rank"), ("(float[n, 8] x) => (float[m, 8] y)", "no batch")],
)
def test_a_shape_that_only_the_session_shows_to_be_unfit_is_refused(tmp_path, interface, message):
    model = parse(
        f"g {interface} {{ a = ReduceMax<axes = [0]>(x)  y = com.microsoft.Gelu(a) }}", domains=["com.microsoft"]
    )
    with pytest.raises(BuildError, match=message):
        written(target_model(tmp_path, model, "triton", max_batch_size=4))


@pytest.mark.parametrize(
    ("size", "allow", "joins"), [(0, [], False), (1, [], False), (2, [], True), (2, ["batch"], False)]
)
def test_triton_is_told_to_join_requests_only_where_the_batch_is_checked(tmp_path, size, allow, joins):
    folder = written(target_model(tmp_path, dense_model(), "triton", allow=allow, max_batch_size=size))
    assert config_in(folder).HasField("dynamic_batching") == joins


@pytest.mark.parametrize(
    ("opset", "ir_version", "cure"),
    [
        (26, 13, {}),
        (17, 14, {"version": 17, "ir_version": 13}),
        (27, 13, {"version": 26}),
        (28, 14, {"version": 26, "ir_version": 13}),
    ],
)
def test_what_is_too_new_for_the_containers_onnxruntime_points_to_set_opset(opset, ir_version, cure):
    model = dense_model()
    model.opset_import[0].version, model.ir_version = opset, ir_version
    assert review(model, "triton").steps == ([{"use": "set_opset", **cure}] if cure else [])


@pytest.mark.parametrize(
    ("part", "side_files", "mistaken_for"),
    [
        ("", ["labels.txt", "tokenizer/vocab.txt", "2.txt", "1/notes.txt", "01/a", "2/model.onnx"], ""),
        ("", ["2/notes.txt"], "version 2"),
        ("", ["2024-notes/a.txt"], "version 2024"),
        ("a", ["vocab.txt", "a/tokenizer/vocab.txt", "split/config.pbtxt", "split/1/model.py"], ""),
        ("a", ["tokenizer/vocab.txt"], "a model"),
        ("a", [".hidden/deep/vocab.txt"], "a model"),
        ("a", ["ensemble/config.pbtxt"], "a model"),
        ("a", ["a/3/notes.txt"], "version 3"),
    ],
)
def test_a_side_folder_that_triton_would_load_must_hold_a_model(tmp_path, part, side_files, mistaken_for):
    target = replace(target_model(tmp_path, dense_model(), "triton"), part=part)
    paths = [target.file("config.pbtxt"), target.file("1/model.onnx"), *side_files]
    with pytest.raises(BuildError, match=f"for {mistaken_for}") if mistaken_for else nullcontext():
        runner.check_paths(target, paths)


@pytest.mark.parametrize(
    ("graph", "rule"),
    [
        ("(float[1, 4] x) => (float[1, 4] y) { y = Relu(x) }", "batch"),
        ("(float[n, 4] x) => (float y) { y = ReduceSum<keepdims = 0>(x) }", "batch"),
        ("(float[n, 0] x) => (float[n, 0] y) { y = Relu(x) }", "shape"),
        ("(float[n, 4] x) => (seq(float[n, 4]) y) { y = SequenceConstruct(x) }", "type"),
    ],
)
def test_what_triton_would_not_load_breaks_a_rule(graph, rule):
    assert [each[0] for each in broken(parse(f"g {graph}"), "triton", max_batch_size=4)] == [rule]


@pytest.mark.parametrize(
    ("body", "rows", "message"),
    [
        ("y = Softmax(x)", 2, ""),
        ("y = Transpose(x)", 3, 'the first axis of "y" is no batch'),
        ("y = Softmax<axis = 0>(x)", 2, "would change each other's results"),
        ("t = Transpose(x)  s = MatMul(x, t)  y = MatMul(s, x)", 2, "would change each other's results"),
        ("s = Shape(x)  f = Flatten<axis = 0>(x)  a = Add(f, c)  y = Reshape(a, s)", 1, "does not run on a batch of 2"),
    ],
)
def test_requests_that_triton_joins_must_get_the_answers_that_they_get_alone(tmp_path, body, rows, message):
    model = parse(f"g (float[n, t] x) => (float[a, b] y) <float[3] c = {{1, 2, 3}}> {{ {body} }}")
    trial = trial_of(model, {"x": np.random.default_rng(0).random((rows, 3), np.float32)}, folder=tmp_path)
    with pytest.raises(BuildError, match=message) if message else nullcontext():
        assert loaded(target_model(tmp_path, model, "triton", max_batch_size=4), trial)["verdict"] == "ran"
    assert loaded(target_model(tmp_path, model, "triton"), trial)["verdict"] == "ran"


def test_a_fixed_batch_points_to_set_batch():
    model = parse("g (float[1, 4] x) => (float[1, 4] y) { y = Relu(x) }")
    assert broken(model, "triton", max_batch_size=4) == [("batch", "", [{"use": "set_batch", "size": "batch"}])]


@pytest.mark.parametrize("options", [{"name": "a/b"}, {"name": ".."}, {"max_batch_size": 2**31}])
def test_a_wrong_option_is_refused(options):
    with pytest.raises(BuildError, match=next(iter(options))):
        review(dense_model(), "triton", **options)


def test_external_data_lies_beside_the_model_and_runs(tmp_path):
    model = dense_model()
    target = target_model(tmp_path, model, "triton", external_data=True)
    assert list(runner.write_artifact(target, tmp_path)) == ["1/model.onnx", "1/model.onnx.data", "config.pbtxt"]
    result = loaded(target, trial_of(model, {"x": np.ones((2, 32), np.float32)}))
    assert result["verdict"] == "ran"
    assert "no Triton server was run" in result["notes"][-1]


def test_the_deploy_lines_copy_the_model_to_a_folder_of_its_name(tmp_path):
    target = target_model(tmp_path, dense_model(), "triton", name="it's $mine")
    folder = written(target)
    deploy(runner.deployment(target, folder)["deploy"], folder, tmp_path / "served")
    assert config_in(tmp_path / "served/it's $mine").name == "it's $mine"
    assert (tmp_path / "served/it's $mine/1/model.onnx").is_file()
