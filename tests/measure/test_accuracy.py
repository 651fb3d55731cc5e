import numpy as np
import onnxruntime
import pytest
from PIL import Image

from pipeline.checks.model_file import ModelFile
from pipeline.manifest.model import Accuracy
from pipeline.measure.accuracy import Benchmark, default_session
from pipeline.steps.quantize import quantize
from pipeline.steps.rename import rename
from tests.checks.chains import build
from tests.data.folders import save_image, write_digits
from tests.models import dense_model, parse, with_weights
from tests.real_models import corpus

COLOURS = """
[zoo]
plugins = ["mine.py"]

[data.colours]
images = "colours"
scale = 0.00392156862745098

[models.m]
source = { path = "m.onnx" }
accuracy = { inputs = "data:colours", metric = "top1", max_drop = 0.0 }

[models.m.targets.t]
backend = "onnxruntime"
steps = []
"""
PLUG_IN = """
import numpy as np
import onnx
from onnx import numpy_helper
from pipeline import step

def scale_weight(model, factors):
    (weight,) = model.graph.initializer
    weight.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(weight) * np.float32(factors), weight.name))

@step(changes="results")
def dim_blue(model: onnx.ModelProto):
    scale_weight(model, [1, 1, 0.01])

@step
def double(model: onnx.ModelProto):
    scale_weight(model, 2)

@step(changes="results")
def new_head(model: onnx.ModelProto):
    model.graph.node.append(onnx.helper.make_node("Softmax", ["y"], ["p"]))
    model.graph.output.append(onnx.helper.make_tensor_value_info("p", 1, ["n", 3]))

def from_pixels(before, inputs):
    return before({"x": inputs["pixels"].transpose(0, 3, 1, 2) * np.float32(1 / 255)})

@step(changes="rounding", reference=from_pixels)
def take_pixels(model: onnx.ModelProto):
    front = onnx.parser.parse_graph('''g (uint8[n, 4, 4, 3] pixels) => (x) {
        t = Transpose<perm = [0, 3, 1, 2]>(pixels)
        c = Cast<to = 1>(t)
        k = Constant<value_float = 255.0>()
        x = Div(c, k) }''')
    front.node.extend(model.graph.node)
    del model.graph.node[:]
    model.graph.node.extend(front.node)
    model.graph.input[0].CopyFrom(front.input[0])
"""


def with_steps(zoo, steps):
    zoo.edit("models.toml", "steps = []", f"steps = [{steps}]")
    return zoo


def checks(zoo, target="t"):
    return zoo.json(f"dist/m/{target}/checks.json")


@pytest.fixture
def colours(zoo):
    """A model that names the strongest channel, and nine images, of which one is in the wrong folder."""
    model = parse(
        "g (float[n, 3, 4, 4] x) => (float[n, 3] y) { m = GlobalAveragePool(x) f = Flatten(m) y = MatMul(f, w) }"
    )
    zoo.save("m.onnx", with_weights(model, w=np.eye(3, dtype=np.float32)))
    rng = np.random.default_rng(0)
    for number in range(9):
        pixels = rng.integers(0, 100, (4, 4, 3), np.uint8)
        pixels[..., number % 3] += 150
        save_image(zoo.root / f"colours/{number % 3 if number else 1}/{number}.png", pixels)
    zoo.write("mine.py", PLUG_IN)
    zoo.manifest(COLOURS)
    return zoo


@pytest.mark.slow
def test_the_figures_reach_every_report_and_a_miss_keeps_the_last_good_artifact(colours):
    assert "top1 0.8889 (source 0.8889)" in colours.doit().stdout
    record = checks(colours)["accuracy"]
    assert record | {"metric": "top1", "samples": 9, "source": 8 / 9, "artifact": 8 / 9, "passed": True} == record
    assert record["runtime"] == f"onnxruntime {onnxruntime.__version__} with its default options"
    assert colours.json("dist/index.json")["artifacts"][0]["accuracy"] == record
    assert "Accuracy: top1" in (colours.root / "dist/index.html").read_text()
    assert colours.doit().did_nothing

    good = colours.sums()
    run = with_steps(colours, '"dim_blue"').fails()
    assert run.with_status("failed") == ["check:m:t"] and colours.sums() == good
    assert "the artifact scores 0.5556 and the source 0.8889, and max_drop is 0" in run.stderr
    assert [run.stderr.count(f"2/{number}.png: the artifact gives") for number in (2, 5, 8)] == [1, 1, 1]


@pytest.mark.slow
def test_a_pass_excuses_no_other_step(colours):
    assert "(double) changed the results" in with_steps(colours, '"double", "to_fp16"').fails().stderr


@pytest.mark.slow
def test_a_pass_does_not_vouch_for_a_step_that_changes_the_results(colours):
    colours.edit("models.toml", "max_drop = 0.0", "min = 0.5")
    with_steps(colours, '"dim_blue"').doit()
    assert (checks(colours)["equivalence"]["verdict"], checks(colours)["accuracy"]["passed"]) == ("unverified", True)


def test_the_source_is_seen_through_a_reference_and_a_filled_batch_counts_no_sample_twice(colours):
    with_steps(
        colours,
        '"take_pixels", { use = "set_input_shapes", dims = { n = 4 } }, { use = "rename", names = { y = "z" } }',
    )
    colours.doit()
    record = checks(colours)["accuracy"]
    assert (record["samples"], record["source"], record["artifact"]) == (9, 8 / 9, 8 / 9)


@pytest.mark.slow
def test_an_npz_may_name_the_sources_inputs(colours):
    np.savez(colours.root / "real.npz", x=np.eye(3)[..., None, None] * np.ones((4, 4)), labels=[0, 1, 0])
    colours.edit("models.toml", "data:colours", "real.npz")
    with_steps(colours, '{ use = "rename", names = { x = "image" } }, { use = "set_input_shapes", dims = { n = 2 } }')
    colours.doit()
    assert checks(colours)["accuracy"]["artifact"] == 2 / 3
    np.savez(colours.root / "real.npz", x=np.ones((3, 3, 4, 4)), labels=[0, 1])
    assert "labels of shape [2] for 3 samples" in colours.fails().stderr


def test_the_source_is_run_once_for_all_targets(tmp_path, monkeypatch):
    model, runs, run = dense_model(), [], ModelFile.run
    width = model.graph.input[0].type.tensor_type.shape.dim[1].dim_value
    np.savez(tmp_path / "real.npz", np.random.default_rng(0).normal(size=(6, width)))
    monkeypatch.setattr(ModelFile, "run", lambda file, feeds, *rest: runs.extend(feeds) or run(file, feeds, *rest))
    accuracy = Accuracy(str(tmp_path / "real.npz"), "cosine")
    for steps in ([quantize], [(rename, {"names": {"x": "a", "y": "b"}})]):
        chain, _ = build(tmp_path, model, *steps)
        with default_session(chain.stages[-1].path) as session:
            assert Benchmark(chain, accuracy, shared=tmp_path).score(session).artifact > 0.99
    assert len(runs) == 6


def rare_overflow(zoo):
    """One sample of 200 overflows in FP16, which the score alone would let through."""
    zoo.save("m.onnx", parse("g (float[1, 2] x) => (float[1, 2] y) { s = Mul(x, x) r = Sqrt(s) y = Neg(r) }"))
    np.savez(zoo.root / "real.npz", np.float32([[1, 2], [500, 3], *[[2, 1]] * 198]))
    zoo.manifest(
        """
        [models.m]
        source = { path = "m.onnx" }
        targets.onnxruntime = { steps = ["to_fp16"], accuracy = { inputs = "real.npz", metric = "cosine", min = 0.99 } }
        """
    )
    return zoo


@pytest.mark.slow
def test_an_overflow_in_real_fp16_fails_whatever_the_score(zoo):
    told = rare_overflow(zoo).fails().stderr
    assert "real.npz[1]" in told and 'keep_nodes = ["s", "r"]' in told


@pytest.mark.slow
def test_tune_cures_an_overflow_that_the_score_hides(zoo):
    assert "overflows" in rare_overflow(zoo).zoomake("tune", "m:onnxruntime").stdout
    zoo.doit()
    assert zoo.json("dist/m/onnxruntime/checks.json")["accuracy"]["artifact"] > 0.99999


@pytest.mark.slow
def test_a_users_metric_is_part_of_the_key_and_is_measured_without_verify(colours):
    colours.write("limits.py", "BONUS = 1\n")
    colours.write(
        "metrics.py",
        "from limits import BONUS\ndef count(results, sources, labels):\n    return labels.sum() + BONUS\n",
    )
    colours.edit("models.toml", '"top1", max_drop = 0.0 }', '"metrics.py:count", min = 11 }\nverify = false')
    colours.doit()
    assert (checks(colours)["accuracy"]["artifact"], checks(colours)["equivalence"]["verdict"]) == (11, "skipped")
    colours.write("limits.py", "BONUS = 0\n")
    assert "the artifact scores 10.0000" in colours.fails().stderr
    colours.write("limits.py", "BONUS = None\n")
    assert "at metrics.py, line 3" in colours.fails().stderr
    colours.edit("models.toml", "py:count", "py:cont")
    assert 'did you mean "count"' in colours.fails().stderr


@pytest.mark.slow
def test_an_output_that_the_source_lacks_can_be_held_to_a_minimum_only(colours):
    colours.edit("models.toml", "max_drop = 0.0", 'max_drop = 0.0, output = "p"')
    assert "give that step a reference" in with_steps(colours, '"new_head"').fails().stderr
    colours.edit("models.toml", "max_drop = 0.0", "min = 0.8")
    colours.doit()
    assert (checks(colours)["accuracy"]["source"], checks(colours)["accuracy"]["artifact"]) == (None, 8 / 9)


@pytest.mark.slow
def test_a_source_that_only_guesses_makes_no_gate(colours):
    colours.edit("models.toml", "scale =", "mean = [9, 0, 9]\nscale =")
    assert "the accuracy gate proves nothing, since the source is near chance" in colours.fails().stderr


@pytest.mark.slow
def test_two_workers_share_the_sources_results(colours):
    """The source's results are kept as one file a feed until the run ends, when a task of the user's counts them."""
    colours.write(
        "dodo.py",
        """
        import glob
        from pipeline.tasks import *

        def count():
            print("kept", len(glob.glob("build/.state/scratch/source-results/*/" + "?" * 64)))

        def task_count():
            return {"actions": [count], "task_dep": ["build"], "verbosity": 2}
        """,
    )
    colours.edit(
        "models.toml",
        "steps = []",
        'steps = ["take_pixels"]\n[models.m.targets.onnx]\nsteps = ["take_pixels", "to_fp16"]',
    )
    assert "kept 9" in colours.doit("-n", "2", "count").stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "runtime"), [("openvino", "OpenVINO"), ("opencv", "OpenCV"), ("onnx", "onnxruntime")]
)
def test_it_is_measured_in_the_backends_own_runtime(colours, backend, runtime):
    colours.edit("models.toml", '"onnxruntime"', f'"{backend}"')
    colours.doit()
    record = checks(colours)["accuracy"]
    assert record["runtime"].startswith(runtime) and record["artifact"] == 8 / 9


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("max_drop = 0.0", "min = 98", "min = 0.98"),
        ('"top1"', '"top-1"', '"metrics.py:name"'),
        (', metric = "top1"', "", '"metric" is missing'),
        ('"top1"', '"absent.py:f"', "absent.py is missing"),
    ],
)
def test_mistakes_in_the_table_are_explained(colours, old, new, message):
    colours.edit("models.toml", old, new)
    assert message in colours.fails().stderr


@pytest.mark.slow
def test_digits_pass_when_well_calibrated_and_are_stopped_when_not(zoo):
    write_digits(zoo.root / "digits")
    zoo.manifest(
        f"""
        [zoo]
        require_verified = true

        [data]
        digits = {{ images = "digits", scale = {1 / 255}, mean = 0.3, std = 0.4 }}
        few = {{ images = "digits", scale = {1 / 255}, mean = 0.3, std = 0.4, limit = 100 }}
        unscaled = {{ images = "digits", limit = 100 }}

        [models.m]
        source = {{ path = "{corpus("models/digits-cnn.onnx")}" }}
        accuracy = {{ inputs = "data:digits", metric = "top1", max_drop = 0.01 }}
        targets.good = {{ backend = "onnxruntime", steps = [{{ use = "quantize", calibration = "data:few" }}] }}
        targets.bad = {{ backend = "onnxruntime", steps = [{{ use = "quantize", calibration = "data:unscaled" }}] }}
        """
    )
    run = zoo.fails("--continue")
    assert run.with_status("failed") == ["check:m:bad"] and "the accuracy is too low" in run.stderr
    assert not (zoo.root / "dist/m/bad").exists()
    record = checks(zoo, "good")["accuracy"]
    assert (record["source"], checks(zoo, "good")["equivalence"]["verdict"]) == (597 / 600, "close")
    session = onnxruntime.InferenceSession(zoo.root / "dist/m/good/model.onnx")
    with np.load(corpus("models/digits.npz")) as digits:
        images, labels = np.float32((digits["images"] / 255 - 0.3) / 0.4), digits["labels"]
    classes = [session.run(None, {"image": image[None, None]})[0].argmax() for image in images]
    assert record["artifact"] == np.mean(classes == labels) >= 591 / 600


@pytest.mark.slow
def test_a_quantized_detector_is_gated_by_its_boxes(zoo):
    for photo in corpus("photos").glob("*.jpg"):
        image = Image.open(photo).convert("RGB")
        for margin in (0, 40):
            crop = image.crop((margin, 0, image.width - margin, image.height - margin))
            save_image(zoo.root / f"photos/{photo.stem}-{margin}.png", np.asarray(crop))
    zoo.manifest(
        f"""
        [data.photos]
        images = "photos"

        [models.m]
        source = {{ path = "{corpus("models/ssd-mobilenet-v1.onnx")}" }}
        accuracy = {{ inputs = "data:photos", metric = "boxes", min = 0.6 }}
        targets.onnxruntime.steps = [{{ use = "append_nms" }}, {{ use = "quantize", calibration = "data:photos" }}]
        """
    )
    zoo.doit()
    record = checks(zoo, "onnxruntime")["accuracy"]
    assert record["samples"] == 10 and 0.6 <= record["artifact"] <= 1


PREPROCESS = '{ use = "preprocess", scale = 0.00392156862745098'


@pytest.mark.slow
@pytest.mark.parametrize(
    ("data", "steps"),
    [
        (
            "",
            f'{PREPROCESS}, dtype = "float32", layout = "nchw" }}, '
            '{ use = "quantize", calibration = "data:colours" }',
        ),
        ('frame_color = "bgr"', f"{PREPROCESS}, swap_channels = true }}"),
        ("", f'{PREPROCESS}, size = [8, 6] }}, {{ use = "set_input_shapes", dims = {{ n = 4 }} }}'),
    ],
)
def test_one_data_set_serves_before_and_after_preprocess(colours, data, steps):
    colours.edit("models.toml", "scale =", f"{data}\nscale =")
    colours.edit("models.toml", "accuracy =", 'verify.inputs = "data:colours"\naccuracy =')
    with_steps(colours, steps).doit()
    assert (checks(colours)["accuracy"]["source"], checks(colours)["accuracy"]["artifact"]) == (8 / 9, 8 / 9)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("steps", "message"),
    [
        (f"{PREPROCESS}, swap_channels = true }}", "preprocess swaps the channels"),
        (f"{PREPROCESS}, std = 255 }}", "preprocess gives the model other numbers"),
        ('{ use = "preprocess", dtype = "float32" }', "preprocess gives the model other numbers"),
        ('"take_pixels"', "the artifact scores 0.2222 and the source 0.8889"),
    ],
)
def test_the_source_does_not_share_a_mistake_in_the_preprocessing(colours, steps, message):
    colours.edit("mine.py", "np.float32(1 / 255)", "np.float32(1 / 255) * np.float32([9, 1, 1])[:, None, None] ** 3")
    colours.edit("mine.py", "value_float = 255.0", "value = float[3, 1, 1] {0.34979424, 255, 255}")
    assert message in with_steps(colours, steps).fails().stderr


@pytest.mark.slow
def test_labels_that_may_be_wrong_fail_the_gate_unless_they_are_switched_off(colours):
    colours.doit()
    for number, name in enumerate(["red", "green", "blue"]):
        (colours.root / f"colours/{number}").rename(colours.root / f"colours/{number}{name}")
    colours.doit()
    (colours.root / "colours/0spare").mkdir()
    assert 'the folder "0spare" in colours has no samples' in colours.fails().stderr
    (colours.root / "colours/0spare").rmdir()
    (colours.root / "colours/1green").rename(colours.root / "colours/2blue/green")
    assert "has 2 class folders" in colours.fails().stderr
    colours.edit("models.toml", "scale =", "labels = false\nscale =")
    colours.doit()
    assert checks(colours)["accuracy"]["labelled"] is False
