"""The rules for Axera's chips, and the files that Pulsar2 builds from."""

import io
import json
import tarfile

import numpy as np
import pytest

from pipeline.errors import BuildError
from pipeline.steps.fold_constants import fold_constants
from pipeline.steps.set_input_shapes import set_input_shapes
from tests.backends.shipping import arguments_of, broken, review, target_model, with_input, written
from tests.models import parse
from tests.real_models import real
from tests.runner import apply_step

CHIPS = ["ax637", "ax650", "ax620e"]
PAIR = parse("g (float[1, 4] a, float[1, 4] b) => (float[1, 4] y) { y = Add(a, b) }")


def calibrated(folder, model, arrays, **options):
    np.savez(folder / "real.npz", **arrays)
    return written(target_model(folder, model, "ax650", calibration=str(folder / "real.npz"), **options))


def samples_by_input(folder):
    """Read as Pulsar2 would: from the config to each archive."""
    found = {}
    for entry in json.loads((folder / "pulsar2.json").read_text())["quant"]["input_configs"]:
        with tarfile.open(folder / entry["calibration_dataset"]) as archive:
            found[entry["tensor_name"]] = [np.load(io.BytesIO(archive.extractfile(each).read())) for each in archive]
        assert (entry["calibration_format"], entry["calibration_size"]) == ("Numpy", len(found[entry["tensor_name"]]))
    return found


@pytest.mark.parametrize("chip", CHIPS)
def test_a_log_points_to_fold_log_exp(chip):
    assert broken(real("depth"), chip) == [("operator", "Log", ["fold_log_exp"])]


@pytest.mark.parametrize("chip", CHIPS)
def test_the_command_names_the_chip(tmp_path, chip):
    assert arguments_of(written(target_model(tmp_path, PAIR, chip)) / "pulsar2.sh", "pulsar2") == [
        *("build", "--target_hardware", chip.upper(), "--input", "model.onnx"),
        *("--output_dir", "out", "--config", "pulsar2.json"),
    ]


def test_the_offered_steps_cure_dynamic_axes_and_shape_arithmetic():
    model = parse("g (float[n, 4] x) => (float[n, 4] y) { s = Shape(x)  r = Relu(x)  y = Reshape(r, s) }")
    assert review(model, "ax637").steps == [{"use": "set_input_shapes", "dims": {"n": 1}}, "fold_constants"]
    assert broken(apply_step(fold_constants, apply_step(set_input_shapes, model, dims={"n": 1})), "ax637") == []


def test_a_missing_calibration_set_is_a_warning():
    assert "there is no calibration set" in review(PAIR, "ax637").warnings[0]
    assert review(PAIR, "ax637", calibration="real.npz").warnings == []


def test_each_input_gets_its_samples_in_its_own_shape_and_type(tmp_path):
    arrays = {"a": np.arange(12.0).reshape(3, 4), "b": -np.arange(12).reshape(3, 1, 4)}
    found = samples_by_input(calibrated(tmp_path, PAIR, arrays))
    for name, array in arrays.items():
        np.testing.assert_array_equal(np.stack(found[name]), array.reshape(3, 1, 4).astype(np.float32), strict=True)


@pytest.mark.parametrize("name", ['a "b": c', "../up/x:0", "it's\\ $(é)"])
def test_an_awkward_name_stays_text_in_the_config(tmp_path, name):
    folder = calibrated(tmp_path, with_input(name), {name: np.ones((1, 4), np.float32)})
    assert list(samples_by_input(folder)) == [name]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"a": np.ones((1, 4))}, 'no array for input "b"'),
        ({"a": np.ones((1, 4)), "b": np.ones((1, 5))}, r"has shape \[1, 5\]"),
        ({"a": np.ones((1, 4)), "b": np.full((1, 4), np.nan)}, "finite"),
    ],
)
def test_a_wrong_calibration_set_is_refused(tmp_path, arrays, message):
    with pytest.raises(BuildError, match=message):
        calibrated(tmp_path, PAIR, arrays)


def test_the_users_config_is_merged_into_ours(tmp_path):
    config = {"npu_mode": "NPU3", "quant": {"calibration_method": "MSE"}, "compiler": {"check": 1}}
    folder = calibrated(tmp_path, PAIR, {"a": np.ones((1, 4)), "b": np.ones((1, 4))}, config=config)
    merged = json.loads((folder / "pulsar2.json").read_text())
    assert (merged["model_type"], merged["npu_mode"], merged["compiler"]) == ("ONNX", "NPU3", {"check": 1})
    assert merged["quant"]["calibration_method"] == "MSE"
    assert list(samples_by_input(folder)) == ["a", "b"]


def test_settings_for_one_input_leave_the_others_calibrated(tmp_path):
    config = {"quant": {"input_configs": [{"tensor_name": "b", "calibration_mean": [0]}]}}
    folder = calibrated(tmp_path, PAIR, {"a": np.ones((1, 4)), "b": np.ones((1, 4))}, config=config)
    assert sorted(samples_by_input(folder)) == ["a", "b"]
    assert "calibration_mean" in (folder / "pulsar2.json").read_text()


def test_settings_for_the_default_input_keep_its_archive(tmp_path):
    config = {"quant": {"input_configs": [{"tensor_name": "DEFAULT", "calibration_mean": [0]}]}}
    folder = calibrated(tmp_path, with_input("x"), {"x": np.ones((1, 4))}, config=config)
    assert list(samples_by_input(folder)) == ["DEFAULT"]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"npu_mode": "NPU3"}, 'AX637 has no npu_mode "NPU3"'),
        ({"input_processors": [{"tensor_name": "c"}]}, 'unknown input "c"'),
        ({"quant": 3}, "not a list of tables"),
        ({"compiler": {"check": float("nan")}}, "JSON has no way"),
    ],
)
def test_a_wrong_config_is_refused(config, message):
    with pytest.raises(BuildError, match=message):
        review(PAIR, "ax637", config=config)


def test_fold_log_exp_is_offered_for_none_of_many_logs_that_it_declines():
    model = real("depth")
    for number in range(150):
        model.graph.node.add(op_type="Log", input=[model.graph.input[0].name], output=[f"log{number}"])
    cured, declined = review(model, "ax650").broken
    assert (cured.steps, len(cured.nodes), declined.steps, len(declined.nodes)) == (["fold_log_exp"], 1, [], 150)


@pytest.mark.parametrize("operator", ["Tile", "Pad", "Unsqueeze", "ReduceSum"])
def test_folding_is_not_offered_for_a_shape_that_the_data_decides(operator):
    model = parse(f"g (float[2, 3] x, int64[n] p) => (int64[?] y) {{ a = {operator}(x, p)  y = Shape(a) }}")
    assert "fold_constants" not in review(model, "ax650").steps


def input_configs(folder):
    return json.loads((folder / "pulsar2.json").read_text())["quant"]["input_configs"]


@pytest.mark.parametrize("tensor", ["x", "DEFAULT"])
@pytest.mark.parametrize("archive", ["./dataset/imagenet-32-images.tar", "calibration.tar"])
def test_the_vendors_entry_for_photos_stays_as_it_is(tmp_path, tensor, archive):
    entry = {"tensor_name": tensor, "calibration_dataset": archive, "calibration_mean": [104], "calibration_std": [58]}
    config = {"quant": {"input_configs": [entry]}}
    model = apply_step(set_input_shapes, with_input("x"), dims={"batch": 1})
    assert input_configs(written(target_model(tmp_path, model, "ax650", config=config))) == [entry]
    assert review(model, "ax650", config=config).warnings == []


def test_settings_for_the_default_input_reach_both_inputs_and_keep_their_archives(tmp_path):
    entries = [{"tensor_name": "DEFAULT", "calibration_mean": [3]}]
    arrays = {"a": np.ones((1, 4)), "b": np.zeros((1, 4))}
    folder = calibrated(tmp_path, PAIR, arrays, config={"quant": {"input_configs": entries}})
    assert {name: samples[0].sum() for name, samples in samples_by_input(folder).items()} == {"a": 4, "b": 0}
    assert [entry["calibration_mean"] for entry in input_configs(folder)] == [[3], [3]]


def test_an_archive_of_ours_that_the_config_leaves_unread_gets_a_warning():
    config = {"quant": {"input_configs": [{"tensor_name": "b", "calibration_dataset": "photos.tar"}]}}
    [warning] = review(PAIR, "ax650", calibration="real.npz", config=config).warnings
    assert warning.endswith("will not read calibration-2.tar")


def test_our_archive_cannot_be_read_as_images():
    config = {"quant": {"input_configs": [{"tensor_name": "a", "calibration_format": "Image"}]}}
    with pytest.raises(BuildError, match=r"holds \.npy files"):
        review(PAIR, "ax650", calibration="real.npz", config=config)


@pytest.mark.parametrize("chip", CHIPS)
def test_a_quantized_model_is_documented_for_the_ax650_only(chip):
    model = parse(
        "g (float[1, 4] x) => (float[1, 4] y) <float s = {0.1}> { q = QuantizeLinear(x, s) y = DequantizeLinear(q, s) }"
    )
    assert {"QuantONNX" in each.cure for each in review(model, chip).broken} == {chip == "ax650"}
    found = review(model, chip, calibration="real.npz", config={"model_type": "QuantONNX"})
    assert not found.broken
    assert any("not for the" in warning for warning in found.warnings) == (chip != "ax650")
