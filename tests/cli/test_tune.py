"""`zoomake tune`, on a chain of layers of which one cannot bear INT8."""

import numpy as np
import onnxruntime
import pytest
import tomli

from tests.cli import test_optimize
from tests.cli.commands import refusal, reported
from tests.data.folders import write_digits
from tests.models import parse, with_weights
from tests.real_models import corpus

GATE = 'accuracy = { inputs = "x.npz", metric = "cosine", min = 0.995 }'
MODEL = f'[models.m]  # mine\nsource = {{ path = "m.onnx" }}\n{GATE}\n'
PLAIN = MODEL + 'targets.onnxruntime.steps = ["quantize"]\n'
X = np.random.default_rng(1).standard_normal((12, 32), np.float32)


def chain(factor=1):
    """A weight of "frail" in each channel is huge and has no effect, so its scale rounds the others to 0."""
    model = parse("""g (float[n, 32] x) => (float[n, 32] y) {
        [first] a = MatMul(x, w0)  [frail] b = MatMul(a, w1)  [third] c = MatMul(b, w2)  [last] y = MatMul(c, w3) }""")
    weights = np.float32(np.linalg.qr(np.random.default_rng(0).standard_normal((4, 32, 32)))[0])
    weights[0, :, 0], weights[1, 0] = 0, 40
    weights[2:] *= np.float32([factor, 1 / factor])[:, None, None]
    return with_weights(model, **{f"w{at}": weight for at, weight in enumerate(weights)})


@pytest.fixture
def frail(zoo):
    zoo.save("m.onnx", chain())
    np.savez(zoo.root / "x.npz", x=X)
    zoo.manifest(PLAIN)
    return zoo


def manifest_of(zoo):
    return (zoo.root / "models.toml").read_text()


@pytest.mark.slow
def test_the_frail_layer_is_found_and_the_build_then_passes(frail):
    assert "zoomake tune" in frail.fails().stderr
    found = reported(frail, "tune", "m:onnxruntime")
    assert (found["outcome"], found["keep_nodes"], found["written"]) == ("found", ["frail"], True)
    assert (found["ranking"][0]["node"], found["best"]["narrowed_share"]) == ("frail", 0.75)
    assert manifest_of(frail) == PLAIN.replace('"quantize"', '{ use = "quantize", keep_nodes = ["frail"] }')

    frail.doit()
    shipped = frail.root / "dist/m/onnxruntime/model.onnx"
    assert found["best"]["bytes"] == shipped.stat().st_size
    sessions = [onnxruntime.InferenceSession(path) for path in (shipped, frail.root / "m.onnx")]
    ours, theirs = (np.concatenate([each.run(None, {"x": row[None]})[0] for row in X]) for each in sessions)
    cosines = (ours * theirs).sum(1) / np.linalg.norm(ours, axis=1) / np.linalg.norm(theirs, axis=1)
    assert found["best"]["score"] == pytest.approx(cosines.mean(), abs=1e-6)


@pytest.mark.slow
def test_a_dry_run_prints_the_list_and_its_cost(frail):
    told = frail.zoomake("tune", "m", "--dry-run").stdout
    assert 'keep_nodes = ["frail"]' in told and "keeping 1 layer costs" in told and "75% of the weights" in told
    assert manifest_of(frail) == PLAIN and not (frail.root / "dist").exists()


@pytest.mark.slow
def test_the_users_own_entries_stay_unless_it_is_told_to_reset(frail):
    frail.edit("models.toml", '"quantize"', '{ use = "quantize", keep_nodes = ["l*"] }')
    assert reported(frail, "tune", "m")["keep_nodes"] == ["l*", "frail"]
    again = reported(frail, "tune", "m")
    assert (again["outcome"], again["written"]) == ("passes already", False)
    frail.zoomake("tune", "m", "--reset")
    assert 'keep_nodes = ["frail"]' in manifest_of(frail)


@pytest.mark.slow
@pytest.mark.parametrize(
    "steps",
    [
        '{ use = "quantize", calibration = "x.npz" }',
        '{ use = "quantize_weights", bits = 8 }',
        '"quantize", { use = "rename", names = { y = "z" } }',
    ],
)
def test_other_steps(frail, steps):
    """Evening out the channels cures the usual chain, so this takes one that it cannot."""
    frail.save("m.onnx", test_optimize.chain())
    np.savez(frail.root / "x.npz", x=test_optimize.X[:12])
    frail.manifest(PLAIN.replace('"quantize"', steps))
    assert reported(frail, "tune", "m")["keep_nodes"] == ["frail"]
    frail.doit()


@pytest.mark.slow
def test_an_overflow_in_fp16_is_cured(frail):
    frail.save("m.onnx", chain(factor=60_000))
    frail.edit("models.toml", "quantize", "to_fp16")
    frail.fails()
    assert reported(frail, "tune", "m")["keep_nodes"] == ["third"]  # the step itself keeps "last", for its tiny weights
    frail.doit()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("bound", "arguments", "words"),
    [("0.995", ["--time-limit", "0"], "nothing passed within 0"), ("0.9999999", [], "nothing passes unless")],
)
def test_it_says_when_nothing_passes(frail, bound, arguments, words):
    frail.manifest(before := PLAIN.replace("0.995", bound))
    run = frail.zoomake("tune", "m", *arguments, check=False)
    assert run.returncode == 1 and words in run.stdout and "the best was 0." in run.stdout
    assert manifest_of(frail) == before


@pytest.mark.slow
@pytest.mark.parametrize(
    "target",
    [
        'steps = ["quantize"]',
        'matrix = { precision = { int8 = ["quantize"], fp32 = [] } }\nsteps = ["{precision}"]',
    ],
)
def test_a_template_stays_as_it_is_for_its_other_models(frail, target):
    template = f"[templates.edge]\n{GATE}\n[templates.edge.targets.onnxruntime]\n{target}\n"
    models = "".join(f'\n[models.{name}]\nextends = "edge"\nsource = {{ path = "m.onnx" }}\n' for name in "mn")
    frail.manifest(template + models)
    name = "onnxruntime" + "-int8" * ("matrix" in target)
    assert "its own copy" in frail.zoomake("tune", f"m:{name}").stdout
    assert manifest_of(frail).startswith(template)
    assert frail.fails("--continue").with_status("failed") == [f"check:n:{name}"]


MATRIX = MODEL + '[models.m.targets.t]\nbackend = "onnxruntime"\n'


@pytest.mark.slow
def test_a_matrix_gets_one_list_for_the_targets_that_share_the_step(frail):
    frail.manifest(MATRIX + 'matrix = { n = [1, 4] }\nsteps = [{ use = "set_batch", size = "{n}" }, "quantize"]')
    assert "also serves m:t-1" in frail.zoomake("tune", "m:t-4").stdout
    assert len(frail.doit().with_status("ran", "emit")) == 2


@pytest.mark.slow
def test_a_list_that_would_break_another_target_is_not_written(frail):
    cut = '{ use = "set_outputs", outputs = ["a"], prune = true }'
    frail.manifest(before := MATRIX + f'matrix.cut = {{ no = [], yes = [{cut}] }}\nsteps = ["{{cut}}", "quantize"]')
    told = refusal(frail, "tune", "m:t-no")
    assert "does not suit m:t-yes" in told and 'keep_nodes = ["frail"]' in told and manifest_of(frail) == before


PARTS = f"""
[models.m]
{GATE}
parts.encoder.source = {{ path = "m.onnx" }}
parts.decoder.source = {{ path = "m.onnx" }}

[models.m.targets.onnxruntime]
"""


@pytest.mark.slow
def test_a_part_gets_its_own_list(frail):
    frail.manifest(PARTS + 'parts.decoder.steps = ["quantize"]\n')
    frail.zoomake("tune", "m:onnxruntime")
    parts = tomli.loads(manifest_of(frail))["models"]["m"]["targets"]["onnxruntime"]["parts"]
    assert parts == {"decoder": {"steps": [{"use": "quantize", "keep_nodes": ["frail"]}]}}
    frail.doit()


@pytest.mark.parametrize(
    ("manifest", "arguments", "words"),
    [
        (PLAIN, "m:onnxruntim", 'did you mean "m:onnxruntime"'),
        (PLAIN, "m --time-limit soon", "90s, 10m or 2h"),
        (PLAIN.replace(", min = 0.995", ""), "m", "no accuracy gate"),
        (PLAIN.replace("quantize", "slim"), "m", "no step that narrows"),
        (PLAIN.replace('"quantize"', '"quantize", "to_fp16"'), "m", "--step 1 for quantize or --step 2 for to_fp16"),
        (PARTS + 'steps = ["quantize"]', "m:onnxruntime", '"m/encoder:onnxruntime", "m/decoder:onnxruntime"'),
        (PARTS + 'steps = ["quantize"]', "m/decoder:onnxruntime", 'parts.decoder.steps = ["quantize"]'),
        (MATRIX + 'matrix.how = ["quantize", "to_fp16"]\nsteps = ["{how}"]', "m:t-quantize", "lists of whole steps"),
        (MATRIX + 'matrix.b = [4, 8]\nsteps = [{ use = "quantize_weights", bits = "{b}" }]', "m:t-4", "they are m:t-8"),
    ],
    ids=range(9),
)
@pytest.mark.slow
def test_it_says_what_to_do_before_any_search(frail, manifest, arguments, words):
    frail.manifest(manifest)
    assert words in refusal(frail, "tune", *arguments.split())
    assert manifest_of(frail) == manifest and not (frail.root / "build/m").exists()


@pytest.mark.slow
def test_a_trained_classifier_reaches_a_bound_that_it_missed(zoo):
    write_digits(zoo.root / "digits")
    zoo.manifest(
        f"""
        [data]
        digits = {{ images = "digits", scale = {1 / 255}, mean = 0.3, std = 0.4, limit = 100 }}

        [models.m]
        source = {{ path = "{corpus("models/digits-cnn.onnx")}" }}
        accuracy = {{ inputs = "data:digits", metric = "cosine", min = 0.9999 }}
        targets.onnxruntime.steps = [{{ use = "quantize", calibration = "data:digits" }}]
        """
    )
    found = reported(zoo, "tune", "m")
    assert found["trials"][0]["score"] < 0.9999 <= found["best"]["score"]
    zoo.doit()
    assert zoo.json("dist/m/onnxruntime/checks.json")["accuracy"]["artifact"] == found["best"]["score"]


@pytest.mark.slow
def test_a_target_that_breaks_a_rule_is_not_tuned(frail):
    frail.manifest(before := PLAIN.replace("targets.onnxruntime", "targets.ax650"))
    assert "of the ax650 backend" in refusal(frail, "tune", "m")
    assert manifest_of(frail) == before


SCALE = """
import onnx
from pipeline import step

@step
def halve(model: onnx.ModelProto) -> None:
    weight = model.graph.initializer[-1]
    weight.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(weight) / 2, weight.name))
"""


@pytest.mark.slow
def test_a_list_that_passes_the_gate_and_fails_the_equivalence_check_is_not_written(frail):
    """A cosine does not see a step that halves the results."""
    frail.write("steps.py", SCALE)
    frail.manifest(before := 'zoo.plugins = ["steps.py"]\n' + PLAIN.replace('"quantize"', '"halve", "quantize"'))
    told = refusal(frail, "tune", "m")
    assert "(halve)" in told and 'keep_nodes = ["frail"], which passes the gate' in told
    assert manifest_of(frail) == before


@pytest.mark.slow
def test_the_users_own_steps_may_follow(frail):
    frail.write(
        "steps.py", SCALE.split("@step")[0] + "@step\ndef label(model: onnx.ModelProto): model.doc_string = 'a'"
    )
    copy = '{ use = "command", run = ["cp", "{input}", "{output}"] }'
    frail.manifest('zoo.plugins = ["steps.py"]\n' + PLAIN.replace('"quantize"', f'"quantize", "label", {copy}'))
    assert reported(frail, "tune", "m")["keep_nodes"] == ["frail"]
    frail.doit()
