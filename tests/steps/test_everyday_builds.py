"""The steps that change precision, opset or structure, in real builds with the checks on."""

import numpy as np
import pytest

from tests.models import dense_model
from tests.real_models import minilm_path, real
from tests.zoo import Zoo

TARGETS = {
    "half": '"to_fp16"',
    "widened": '"to_fp16", "to_fp32"',
    "folded": '{ use = "fold_constants", freeze_inputs = true }',
    "newer": '{ use = "set_opset", version = 21 }',
    "slim": '"slim"',
    "dynamic": '{ use = "fold_constants", freeze_inputs = true }, "quantize"',
    "static": '{ use = "fold_constants", freeze_inputs = true }, { use = "quantize", calibration = "data.npz" }',
}


INT8 = ("dynamic", "static")
ANY_ERROR = [f"targets.{name}.verify.atol = 1e6" for name in INT8]


def declare(zoo, source, targets, *settings):
    lines = [f'targets.{name}.backend = "onnx"\ntargets.{name}.steps = [{TARGETS[name]}]' for name in targets]
    zoo.manifest("\n".join(["[models.m]", f'source = {{ path = "{source}" }}', *settings, *lines]))


def verdicts(zoo, targets):
    return {name: zoo.json(f"dist/m/{name}/checks.json")["equivalence"]["verdict"] for name in targets}


@pytest.mark.parametrize("name", ["dense", "ultraface-rfb-320", "silero-vad"])
@pytest.mark.slow
def test_the_bytes_depend_on_neither_the_folder_nor_the_hash_seed(tmp_path, name):
    source = dense_model().SerializeToString() if name == "dense" else real(name).read_bytes()
    shape = {"dense": (8, 32), "ultraface-rfb-320": (2, 3, 240, 320)}.get(name)
    targets = [target for target in TARGETS if shape or target != "static"]
    sums = set()
    for seed in "12":
        zoo = Zoo(tmp_path / f"zoo {seed}")
        zoo.write("m.onnx", source)
        if shape:
            data = np.random.default_rng(0).standard_normal(shape)
            np.savez(zoo.root / "data.npz", **{"x" if name == "dense" else "input": data})
        # At other sizes than the one it was trained for, Silero's LSTM really amplifies the rounding to FP16.
        size = "verify.shapes.input = [1, 576]" if name == "silero-vad" else ""
        declare(zoo, "m.onnx", targets, size, *(ANY_ERROR if shape else ANY_ERROR[:1]))
        zoo.doit(env={"PYTHONHASHSEED": seed})
        found = verdicts(zoo, targets)
        assert {found[target] for target in targets if target not in INT8} <= {"identical", "close"}
        sums.add(zoo.sums())
    assert len(sums) == 1


@pytest.mark.slow
def test_new_calibration_data_reruns_quantize_and_narrow_data_fails(zoo):
    zoo.save("m.onnx", dense_model())
    declare(zoo, "m.onnx", ["static"])
    np.savez(zoo.root / "data.npz", x=np.random.default_rng(0).standard_normal((64, 32)))
    error = zoo.fails().stderr
    assert "lowest cosine of 0.99" in error and 'add verify = { inputs = "real.npz" }' in error
    np.savez(zoo.root / "data.npz", x=np.random.default_rng(0).standard_normal((64, 32)) / 100)
    run = zoo.fails()
    assert len(run.with_status("ran", "step")) == 1
    assert "may have left the calibrated ranges" in run.stderr


@pytest.mark.slow
def test_minilm_raises_no_false_alarm(zoo):
    zoo.write("m.onnx", minilm_path().read_bytes())
    tokens = np.random.default_rng(0).integers(0, 30522, (4, 32))
    np.savez(zoo.root / "data.npz", input_ids=tokens, attention_mask=tokens * 0 + 1, token_type_ids=tokens % 2)
    declare(zoo, "m.onnx", TARGETS, *ANY_ERROR)  # INT8 really moves this model's results
    zoo.doit()
    found = verdicts(zoo, TARGETS)
    assert {found[target] for target in ("half", "widened", "folded", "newer", "slim")} <= {"identical", "close"}
    assert "onnxslim" in str(zoo.json("dist/m/slim/artifact.json"))
