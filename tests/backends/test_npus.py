"""The NPU backends, with the vendors' real compilers."""

import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from pipeline.backends import runner
from pipeline.backends.narrowing import Narrowing
from pipeline.errors import BuildError
from pipeline.release.index_reader import read_index
from pipeline.release.reproduce import _compare
from pipeline.runtimes.tools import ENVIRONMENTS
from tests.backends.shipping import target_model, trial_of, written
from tests.models import parse, with_weights
from tests.oracle import run

OPTIONS = {"qnn": {"soc": "sm8650"}, "ethos_u": {"accelerator": "ethos-u55-128"}, "rknn": {"chip": "rk3588"}}
IMAGES = np.random.default_rng(0).standard_normal((24, 1, 3, 8, 8), np.float32)


def installed(*backends):
    for backend in backends:
        if not all(each.is_installed for each in ENVIRONMENTS.values() if backend in each.serves):
            pytest.skip(f"needs `zoomake install {backend}`")


def network(middle="b = Relu(a)", end="y = Conv(b, v)", channels=4):
    model = parse(f"""g (float[1, 3, 8, 8] x) => (float[1, {channels}, 8, 8] y) <float pixels = {{300}}> {{
        a = Conv<pads = [1, 1, 1, 1]>(x, u)  {middle}  {end} }}""")
    rng = np.random.default_rng(1)
    u, v = rng.standard_normal((16, 3, 3, 3), np.float32) / 5, rng.standard_normal((4, 16, 1, 1), np.float32) / 4
    return with_weights(model, u=u, v=v)


def detector():
    return network(
        end="c = Conv(b, v)  m = Mul(c, pixels)  s = Sigmoid(c)  [join] y = Concat<axis = 1>(m, s)", channels=8
    )


def quantized(folder, model, backend, allow=(), step="quantize", options=None, **given):
    np.savez(folder / "seen.npz", x=IMAGES)
    defaults = {"calibration": str(folder / "seen.npz"), "method": "minmax", "per_channel": True, "keep_nodes": ()}
    target = target_model(folder, model, backend, allow, **(options or OPTIONS[backend]))
    return replace(target, narrowing=(Narrowing(step, defaults | given),))


def refusal(call, *arguments):
    with pytest.raises(BuildError) as caught:
        call(*arguments)
    return "\n".join([caught.value.what, *caught.value.details, caught.value.fix])


@pytest.mark.parametrize(
    ("backend", "given", "words"),
    [
        ("qnn", {"calibration": None}, "give quantize a calibration"),
        ("qnn", {"method": "mse"}, 'no method "mse"'),
        ("qnn", {"step": "quantize_weights"}, "use quantize instead"),
        ("rknn", {"method": "percentile"}, 'no method "percentile"'),
        ("rknn", {"keep_nodes": ("a",)}, "cannot heed keep_nodes"),
        ("ethos_u", {"keep_nodes": ("a",)}, "cannot heed keep_nodes"),
    ],
)
def test_what_a_quantizer_cannot_heed_is_refused(tmp_path, backend, given, words):
    assert words in refusal(runner.review, quantized(tmp_path, network(), backend, **given))


def test_a_float_model_would_stay_on_the_cpu_of_an_ethos_u(tmp_path):
    review = runner.review(target_model(tmp_path, network(), "ethos_u", **OPTIONS["ethos_u"]))
    assert [each.rule for each in review.broken] == ["cpu-fallback"]


@pytest.mark.parametrize("backend", OPTIONS)
def test_a_missing_environment_is_an_error_with_the_command(tmp_path, monkeypatch, backend):
    monkeypatch.setenv("ZOOMAKE_TOOLS", str(tmp_path / "none"))
    assert f"zoomake install {backend}" in refusal(written, quantized(tmp_path, network(), backend))


@pytest.mark.slow
def test_int8_ships_with_a_gate_and_a_record_and_is_made_again(zoo):
    installed(*OPTIONS)
    # Without help, onnx2tf, Vela and RKNN each stumble over a block of squeeze and excitation.
    zoo.save("m.onnx", network("h = HardSwish(a)  p = GlobalAveragePool(h)  g = HardSigmoid(p)  b = Mul(h, g)"))
    np.savez(zoo.root / "seen.npz", x=IMAGES)
    zoo.manifest("""
        [models.m]
        source = { path = "m.onnx" }
        steps = [{ use = "quantize", calibration = "seen.npz" }]
        verify = { inputs = "seen.npz" }
        accuracy = { inputs = "seen.npz", metric = "cosine", min = 0.995 }
        targets.qnn.options.soc = "sm8650"
        targets.ethos_u.options.accelerator = "ethos-u55-128"
        targets.rknn.options.chip = "rk3588"
    """)
    zoo.doit("-n", "2")
    for backend, runtime in {"qnn": "emulator", "ethos_u": "LiteRT", "rknn": "simulator"}.items():
        checks, told = zoo.json(f"dist/m/{backend}/checks.json"), zoo.json(f"dist/m/{backend}/artifact.json")["npu"]
        assert checks["backend"]["verdict"] == "ran"
        assert runtime in checks["backend"]["runtime"]
        assert runtime in checks["accuracy"]["runtime"]
        assert checks["backend"]["max_abs_error"] > 0.01  # FP16 would be nearer
        assert all(row["max_abs_error"] for row in checks["equivalence"]["outputs"])
        assert f"nothing ran on the NPU: {told['checked_by']}" in checks["backend"]["notes"]
        assert told["placement"]["cpu_operators"] == 0
        assert backend == "qnn" or told["estimates"]["npu_cycles"] > 0
    assert [node.op_type for node in zoo.model("dist/m/qnn/model.onnx").graph.node] == ["EPContext"]
    assert b"ethos-u" in (zoo.root / "dist/m/ethos_u/model.tflite").read_bytes()

    rows = {row["artifact"]: row for row in json.loads(zoo.zoomake("reproduce", "--json").stdout)["artifacts"]}
    assert (rows["m/qnn"]["status"], rows["m/ethos_u"]["status"]) == ("same", "same")
    assert (rows["m/rknn"]["status"], rows["m/rknn"]["files"]) == ("varies", ["artifact.json", "model.rknn"])

    (entry,) = (each for each in read_index(str(zoo.root / "dist/index.json"))["artifacts"] if each["target"] == "rknn")
    again = entry | {"files": entry["files"] | {"model.rknn": "0" * 64}}
    other_samples = again | {"unrepeatable": entry["unrepeatable"] | {"made_from": "0" * 64}}
    other_placement = again | {"files": again["files"] | {"compiler.json": "0" * 64}}
    emit = SimpleNamespace(name="build:m:rknn", checks=[])
    found = [_compare("m/rknn", entry, None, each, emit).status for each in (again, other_samples, other_placement)]
    assert found == ["varies", "differs", "differs"]


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "operator"), [("qnn", "Sinh"), ("ethos_u", "Sin"), ("rknn", "Sin")])
def test_a_node_that_leaves_the_npu_is_named(tmp_path, backend, operator):
    installed(backend)
    said = refusal(written, quantized(tmp_path, network(f"[odd] b = {operator}(a)"), backend))
    assert f'leaves {operator} on the CPU: {operator} "odd"' in said
    assert said.count("[cpu-fallback]") == 1
    assert "zoomakenode" not in said


@pytest.mark.slow
def test_the_mapping_of_an_ethos_u_gives_the_types_that_firmware_feeds_and_reads(tmp_path):
    installed("ethos_u")
    target, feed = quantized(tmp_path, network(), "ethos_u"), {"x": IMAGES[0]}
    folder = written(target)
    told = runner.deployment(target, folder)
    for record in (told["mapping"], told["npu"]["tensors"]):
        assert [port["type"] for side in record.values() for port in side] == ["int8", "int8"]
    with runner.open(target, folder) as session:
        np.testing.assert_allclose(session.run(feed)["y"], run(network(), feed)["y"], atol=0.1)


@pytest.mark.slow
def test_allow_accepts_the_cpu_and_records_it(tmp_path):
    installed("qnn")
    target = quantized(tmp_path, network("[odd] b = Sinh(a)"), "qnn", ["cpu-fallback"])
    result = runner.load(target, written(target), None)
    assert result.warnings == ['accepted by allow: [cpu-fallback] QNN leaves Sinh on the CPU: Sinh "odd"']


@pytest.mark.slow
def test_a_qualcomm_chip_without_floats_asks_for_quantize(tmp_path):
    installed("qnn")
    said = refusal(written, target_model(tmp_path, network(), "qnn", soc="qcs6490"))
    assert "[cpu-fallback] QNN cannot put Conv on the NPU" in said
    assert 'Conv writing "a"' in said
    assert "quantize it, since qcs6490 has no floats" in said


@pytest.mark.slow
def test_no_rule_in_allow_accepts_what_a_rockchip_board_cannot_run(tmp_path):
    installed("rknn")
    target = target_model(tmp_path, network("[odd] b = Atan(a)"), "rknn", ["cpu-fallback"], chip="rk3588")
    assert 'no kernel for Atan, on the NPU or on its CPU: Atan "odd"' in refusal(written, target)


@pytest.mark.slow
def test_lower_brings_a_node_onto_the_npu(zoo):
    installed("qnn")
    zoo.save("m.onnx", network("[odd] b = Softsign(a)"))
    zoo.manifest("""
        [models.m]
        source = { path = "m.onnx" }
        targets.qnn = { options.soc = "sm8650", steps = ["lower"] }
    """)
    zoo.doit()
    assert zoo.json("dist/m/qnn/artifact.json")["npu"]["placement"] == {"npu_partitions": 1, "cpu_operators": 0}


@pytest.mark.parametrize("backend", ["ethos_u", "rknn"])
def test_scores_beside_pixels_are_refused_where_they_would_share_a_scale(tmp_path, backend):
    installed(backend)
    said = refusal(written, quantized(tmp_path, detector(), backend))
    assert "[mixed-scales]" in said
    assert 'Concat "join"' in said
    assert 'set_outputs: "m", "s"' in said


@pytest.mark.slow
def test_the_fused_silu_of_qnn_is_not_taken_for_rounding(tmp_path):
    installed("qnn")
    model = parse("""g (float[1, 32, 8, 8] x) => (float[1, 32, 8, 8] y) {
        a = Conv(x, w)  [gate] s = Sigmoid(a)  y = Mul(a, s) }""")
    model = with_weights(model, w=np.eye(32, dtype=np.float32)[..., None, None])
    feed = {"x": np.linspace(-7, -3, 2048, dtype=np.float32).reshape(1, 32, 8, 8)}
    target = target_model(tmp_path, model, "qnn", soc="sm8650")
    said = refusal(runner.load, target, written(target), trial_of(model, feed, folder=tmp_path))
    assert 'more than rounding and may add up: Sigmoid "gate"' in said


@pytest.mark.slow
def test_qnn_keeps_the_scores_beside_pixels(tmp_path):
    installed("qnn")
    target, feed = quantized(tmp_path, detector(), "qnn"), {"x": IMAGES[0]}
    with runner.open(target, written(target)) as session:
        error = session.run(feed)["y"] - run(detector(), feed)["y"]
    assert np.abs(error[:, 4:]).max() < 0.03
