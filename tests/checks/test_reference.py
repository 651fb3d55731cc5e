"""A step that changes the interface is compared with its reference."""

import numpy as np
import onnx
import onnx_graphsurgeon as gs
import pytest

import pipeline
from pipeline import BuildError, Effects, NearTie, Report, step
from pipeline.checks.ends import ChainEnds, NotComparable
from pipeline.steps.extract import extract
from pipeline.steps.quantize import quantize
from pipeline.steps.rename import rename
from pipeline.steps.set_input_shapes import set_input_shapes
from pipeline.steps.set_outputs import set_outputs
from pipeline.steps.to_fp16 import to_fp16
from tests.checks.chains import HARMLESS, build, check, edit, failure, replaced_by, scale
from tests.models import dense_model, parse
from tests.oracle import run, values_of

MODEL = dense_model()
FEED = np.random.default_rng(0).uniform(0, 255, (3, 32)).astype(np.float32)


def scaled(before, inputs, *, factor):
    return before({"x": inputs["pixels"] * np.float32(factor)})


def scaling(operator="Mul", reference=scaled):
    @step(changes="rounding", reference=reference)
    def scale_input(graph: gs.Graph, *, factor: float = 1 / 255):
        [old] = graph.inputs
        graph.inputs = [gs.Variable("pixels", old.dtype, old.shape)]
        graph.layer(op=operator, inputs=[*graph.inputs, gs.Constant("k", np.array(factor, old.dtype))], outputs=[old])

    return scale_input


def transposing(perm=(1, 0), changes="nothing"):
    @step(changes=changes, reference=lambda before, inputs: {"y": before(inputs)["y"].T})
    def transpose_output(graph: gs.Graph):
        [old] = graph.outputs
        old.name = "untransposed"
        graph.outputs = [gs.Variable("y", old.dtype, [old.shape[axis] for axis in perm])]
        graph.layer(op="Transpose", inputs=[old], outputs=graph.outputs, attrs={"perm": list(perm)})

    return transpose_output


def test_multiplying_is_told_from_dividing(tmp_path):
    assert check(tmp_path, MODEL, scaling())["verdict"] == "identical"
    assert check(tmp_path, MODEL, (scaling(), {"factor": 3}))["verdict"] == "identical"
    error = failure(tmp_path, MODEL, HARMLESS, scaling("Div"), HARMLESS)
    assert error.what.startswith('step 2 (scale_input) disagrees with its reference: "y" differs')


def test_a_fault_that_faint_inputs_would_hide_is_found(tmp_path):
    biased = parse("g (float[1, 3, 32, 32] x) => (float[1, 3, 32, 32] y) <float b = {9}> { y = Add(x, b) }")
    other_factor = scaling(reference=lambda before, inputs: scaled(before, inputs, factor=1 / 250))
    assert "disagrees with its reference" in failure(tmp_path, biased, other_factor).what


@pytest.mark.parametrize("changes", ["nothing", "results"])
def test_a_new_layout_of_an_output_is_verified(tmp_path, changes):
    assert check(tmp_path, MODEL, transposing(changes=changes))["verdict"] == "identical"
    assert "has shape" in failure(tmp_path, MODEL, transposing((0, 1), changes)).what


CHAIN = [(rename, {"names": {"h": "inner"}}), scaling(), (set_input_shapes, {"dims": {"batch": 3}}), transposing()]


@pytest.mark.parametrize("place", range(len(CHAIN) + 1))
def test_references_compose_and_a_fault_between_them_is_blamed(tmp_path, place):
    assert check(tmp_path, MODEL, *CHAIN[:place], HARMLESS, *CHAIN[place:])["verdict"] in ("identical", "close")
    error = failure(tmp_path, MODEL, *CHAIN[:place], scale("w"), *CHAIN[place:])
    assert error.what.startswith(f"step {place + 1} (planted) changed the results")


def test_a_step_that_breaks_the_model_is_blamed_and_not_the_reference_after_it(tmp_path):
    def add_broken_reshape(model):
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.int64([7, -1, 32, 11]), "sizes"))
        model.graph.node.append(onnx.helper.make_node("Reshape", ["y", "sizes"], ["dead"]))

    error = failure(tmp_path, MODEL, edit(add_broken_reshape, cleanup=False), scaling())
    assert error.what == "step 1 (planted) left a model that onnxruntime cannot run"


@pytest.mark.parametrize("name", ["x", "pixels"])
def test_real_samples_name_either_end(tmp_path, name):
    text = "g (float[n, 32] x) => (float[n, 32] y) <int64 w = {%d}> { f = Cast<to = 1>(w)  y = Min(x, f) }"
    limit = parse(text % 300)
    np.savez(tmp_path / "real.npz", **{name: FEED * (2 if name == "x" else 510)})
    steps = replaced_by(parse(text % 306)), scaling()
    assert "where the samples did not reach" in failure(tmp_path, limit, *steps).what
    error = failure(tmp_path, limit, *steps, inputs=str(tmp_path / "real.npz"))
    assert error.what.startswith("step 1") and "from real.npz" in str(error)


@pytest.mark.parametrize("steps", [[(rename, {"names": {"x": "in"}})], [(extract, {"inputs": ("h",)})]])
def test_real_samples_may_name_the_artifacts_inputs_without_a_reference(tmp_path, steps):
    name = "in" if steps[0][0] is rename else "h"
    np.savez(tmp_path / "real.npz", **{name: FEED})
    record = check(tmp_path, MODEL, *steps, HARMLESS, inputs=str(tmp_path / "real.npz"))
    assert (record["verdict"], record["inputs"]) == ("identical", f'3 samples from real.npz; and at "{name}" [1, 32]')


def test_samples_that_fit_neither_end_say_so_of_both(tmp_path):
    np.savez(tmp_path / "real.npz", pixels=FEED[:, :5])
    assert "does not fit the artifact either" in str(
        failure(tmp_path, MODEL, scaling(), inputs=str(tmp_path / "real.npz"))
    )


def test_verify_may_steer_an_input_that_a_step_brought_in(tmp_path):
    assert "from 7 to 9" in check(tmp_path, MODEL, scaling(), ranges={"pixels": [7, 9], "x": [0, 1]})["inputs"]


@pytest.mark.parametrize("lossy", [to_fp16, quantize])
def test_a_lossy_trunk_does_not_hide_a_wrong_step_after_it(tmp_path, lossy):
    two_percent_off = scaling(reference=lambda before, inputs: scaled(before, inputs, factor=1.02 / 255))
    record = check(tmp_path, MODEL, lossy, scaling())
    assert "agrees with its reference" in str(record["notes"]) and record["outputs"][0]["max_abs_error"] > 0
    assert failure(tmp_path, MODEL, lossy, two_percent_off).what.startswith("step 2 (scale_input) disagrees")


def test_rounding_that_the_trunk_amplifies_is_no_fault_of_the_step(tmp_path):
    touchy = parse("g (float[99] x) => (float[99] y) <float k = {1e7}> { h = Mul(x, k)  y = Sin(h) }")
    dividing = scaling(reference=lambda before, inputs: before({"x": inputs["pixels"] / np.float32(255)}))
    assert check(tmp_path, touchy, dividing)["verdict"] == "close"


def test_an_inner_tensor_can_be_exposed_after_a_reference(tmp_path):
    exposing = set_outputs, {"outputs": ("h",), "prune": True}
    assert check(tmp_path, MODEL, scaling(), exposing)["verdict"] == "identical"


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        (lambda before, inputs: 1 / 0, 'the reference of step "scale_input" raised ZeroDivisionError'),
        (lambda before, inputs: None, "returned nothing"),
        (lambda before, inputs: before(inputs), 'feeds "pixels" to the model before the step, which takes "x"'),
        (lambda before, inputs: before(inputs["pixels"]), "feeds a ndarray"),
        (lambda before, inputs: before({"x": inputs["pixels"][0]}), 'feeds "x" float32 [32], and the model before'),
        (lambda before, inputs: before({"x": inputs["pixels"]}, tensors=["hh"]), 'names the unknown tensor "hh"'),
        (lambda before, inputs: {"z": 1}, 'gives "z", and the step\'s model gives "y"'),
        (lambda before, inputs: {"y": None}, "no array of numbers"),
        (lambda before, inputs: {"y": np.zeros(3)}, "instead of [3]"),
        (lambda before, inputs, *, fator: {}, 'did you mean "factor"'),
        (lambda inputs: {}, "raised TypeError"),
    ],
)
def test_a_mistake_in_a_reference_is_a_clear_error(tmp_path, reference, message):
    assert message in str(failure(tmp_path, MODEL, scaling(reference=reference)))


def test_a_near_tie_excuses_a_sample_and_proves_nothing(tmp_path):
    undecided = scaling("Div", lambda before, inputs: NearTie(scaled(before, inputs, factor=1 / 255)))
    assert "near-ties left no sample" in check(tmp_path, MODEL, undecided)["reason"]


def test_an_optional_step_that_was_skipped_is_not_held_to_its_reference(tmp_path):
    skipped = edit(lambda model: Report(), must_match=True, reference=scaled)
    assert check(tmp_path, MODEL, (skipped, {"optional": True}))["verdict"] == "identical"


def test_a_plug_in_can_declare_what_a_built_in_step_declares(tmp_path):
    two = parse("g (float[4] x) => (float[4] a, float[4] b) { a = Neg(x)  b = Abs(x) }")

    def dropping(effects):
        return edit(lambda model: model.graph.output.pop() and Report(effects=effects))

    assert "dropped the output" in failure(tmp_path, two, dropping(Effects())).what
    assert check(tmp_path, two, dropping(Effects(selects_outputs=True)))["verdict"] == "identical"
    assert "dropped the output" in failure(tmp_path, two, dropping(Effects(plugin_inputs=["x"]))).what
    assert "no built-in step with a reference" in failure(tmp_path, two, dropping(Effects(same_as="nothing"))).what
    assert "no Effects" in failure(tmp_path, two, dropping({"selects_outputs": True})).what


def test_the_source_is_seen_through_all_references(tmp_path):
    chain, artifact = build(tmp_path, MODEL, *CHAIN, to_fp16)
    ends, expected = ChainEnds.of(chain, artifact), run(MODEL, {"x": FEED * np.float32(1 / 255)})["y"].T
    np.testing.assert_allclose(ends.run_source({"pixels": FEED})["y"], expected, atol=1e-5)
    error = np.abs(ends.run_artifact({"pixels": FEED})["y"] - expected).max()
    assert 1e-4 < error < 0.05


def test_the_source_is_seen_through_a_cut_and_not_through_an_opaque_step(tmp_path):
    ends = ChainEnds.of(*build(tmp_path, MODEL, scaling(), (extract, {"outputs": ("h",)})))
    inner = values_of(MODEL, {"x": FEED * np.float32(1 / 255)}, ["h"])["h"]
    np.testing.assert_allclose(ends.run_source({"pixels": FEED})["h"], inner, atol=1e-5)
    ends = ChainEnds.of(*build(tmp_path, MODEL, (extract, {"inputs": ("h",)})))
    assert not ends.run_source({"h": -FEED})["y"].any()
    with pytest.raises(NotComparable, match="step 1"):
        ChainEnds.of(*build(tmp_path, MODEL, scale("w", 2, "results"))).run_source({"x": FEED})


PLUGIN = """
    import numpy as np
    import onnx_graphsurgeon as gs
    from pipeline import step

    def expected(before, inputs, *, factor):
        return before({"x": inputs["pixels"] * factor})

    @step(changes="rounding", reference=expected)
    def scale_input(graph: gs.Graph, *, factor: float = 0.5):
        [old] = graph.inputs
        graph.inputs = [gs.Variable("pixels", old.dtype, old.shape)]
        graph.layer(op="Mul", inputs=[*graph.inputs, gs.Constant("k", np.array(factor, old.dtype))], outputs=[old])
"""


@pytest.mark.slow
def test_a_build_and_apply_agree_and_an_edit_of_the_reference_reruns_the_check(zoo):
    zoo.save("m.onnx", MODEL)
    zoo.write("steps.py", PLUGIN)
    zoo.manifest('zoo.plugins = ["steps.py"]\nmodels.m = { source.path = "m.onnx", steps = ["scale_input"] }')
    applying = "apply", "scale_input", "-i", "m.onnx", "-o", "out.onnx"
    zoo.doit()
    assert zoo.json("dist/m/onnx/checks.json")["equivalence"]["verdict"] == "identical"
    assert "identical" in zoo.zoomake(*applying).output
    assert zoo.doit().did_nothing

    zoo.edit("steps.py", "* factor", "/ factor")
    assert "disagrees with its reference" in zoo.fails().tasks["check:m:onnx"]["reason"]
    assert "disagrees with its reference" in zoo.zoomake(*applying, check=False).output
    zoo.edit("steps.py", '["pixels"] /', '["pixel"] /')
    assert "at steps.py, line 7" in zoo.fails().output


def test_apply_checks_a_function_against_its_reference(tmp_path):
    onnx.save(MODEL, tmp_path / "m.onnx")
    assert pipeline.apply(scaling(), tmp_path / "m.onnx", tmp_path / "out.onnx", factor=2).verdict == "identical"
    with pytest.raises(BuildError, match="disagrees with its reference"):
        pipeline.apply(scaling("Div"), tmp_path / "m.onnx", tmp_path / "wrong.onnx")
    assert not (tmp_path / "wrong.onnx").exists()
