"""Proofs: what is called the same expression really is, and a proved artifact still has to be usable."""

import copy
from dataclasses import replace
from unittest import mock

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator

from pipeline import Report, runtimes
from pipeline.checks.equivalence import check_equivalence
from pipeline.errors import BuildError
from pipeline.graph.isomorphism import match
from pipeline.onnx_io.reader import read_skeleton
from pipeline.onnx_io.writer import write_model
from pipeline.steps.duplicate_output import duplicate_output
from pipeline.steps.rename import rename
from pipeline.steps.set_input_shapes import set_input_shapes
from pipeline.steps.set_outputs import set_outputs
from pipeline.util.process import ChildDied
from tests.checks.chains import HARMLESS, PICKY, build, change_weight, check, edit, failure, record_of, replaced_by
from tests.models import dense_model, parse, with_noise

RENAME = rename, {"names": {"x": "in", "y": "out"}}
POSITIONS = """g (float[1, n, 64] x) => (float[1, n, 64] y) <int64 zero = {0}, int64 one = {1}> {
    shape = Shape(x)  length = Gather(shape, one)  places = Range(zero, length, one)
    learnt = Gather(table, places)  y = Add(x, learnt) }"""
NESTED = """g (float[2] x, bool flag) => (float[2] y) <int64 rounds = {3}, bool go = {1}, float[2] w = {1, 2}> {
    a = If(flag) <then_branch = t () => (float[2] p) { p = Sub(x, w) },
        else_branch = e () => (float[2] q) { q = Abs(x) }>
    y = Loop(rounds, go, a) <body = b (int64 i, bool c, float[2] s) => (bool on, float[2] u) {
        on = Identity(c)  v = local.bend<alpha = 0.5>(s)  u = Div(v, w) }>
}
<domain: "local", opset_import: ["": 17]>
bend <alpha> (r) => (z) { z = LeakyRelu<alpha: float = @alpha>(r) }"""


def nested(old="", new=""):
    assert old in NESTED
    return onnx.parser.parse_model('<ir_version: 8, opset_import: ["": 17, "local": 1]>' + NESTED.replace(old, new))


def same(old, new):
    found = match(old, new, {value.name: value.name for value in new.graph.input}, lambda name: name)
    return bool(found) and all(np.array_equal(*map(numpy_helper.to_array, pair)) for pair in found.constants)


def outcome(record):
    return record["verdict"], record["method"]


@pytest.fixture
def no_runtime(monkeypatch):
    monkeypatch.setattr(runtimes, "call_once", lambda *arguments: pytest.fail("a runtime was called"))


@pytest.mark.parametrize(
    "steps",
    [[], [HARMLESS], [RENAME], [(set_outputs, {"outputs": ["h"]})], [RENAME, (duplicate_output, {"output": "out"})]],
)
def test_plain_edits_are_proved_without_a_run(tmp_path, no_runtime, steps):
    assert outcome(check(tmp_path, dense_model(), *steps, proof=True)) == ("identical", "proof")


def test_a_model_that_no_runtime_has_is_proved(tmp_path):
    model = parse("g (float[n] x) => (float[n] y) { a = Relu(x)  y = acme.Magic(a) }")
    model.opset_import.add(domain="acme", version=1)
    fixed = set_input_shapes, {"dims": {"n": 2}}
    assert outcome(check(tmp_path, model, fixed, RENAME, proof=True)) == ("identical", "proof")


def test_a_script_that_renames_all_and_tells_nothing_is_proved(tmp_path):
    old = parse("g (float[2] x) => (float[2] y) <float[2] w = {1, 2}> { a = Mul(x, w)  y = Relu(a) }")
    new = parse("""g (float[2] i) => (float[2] o) {
        k = Constant<value_floats = [1.0, 2.0]>()  b = Mul(i, k)  c = Identity(b)  o = Relu(c) }""")
    assert outcome(check(tmp_path, old, replaced_by(new), proof=True)) == ("identical", "proof")


def test_what_a_step_says_proves_nothing(tmp_path):
    old = parse("g (float[2] a, float[2] b) => (float[2] y) { y = Sub(a, b) }")
    new = parse("g (float[2] c, float[2] d) => (float[2] y) { y = Sub(d, c) }")
    lying = replaced_by(new, report=Report(renamed={"a": "c", "b": "d"}))
    assert "changed the results" in failure(tmp_path, old, lying, proof=True).what


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("Sub(x, w)", "Sub(w, x)"),
        ("Abs(x)", "Neg(x)"),
        ("alpha = 0.5", "alpha = 0.25"),
        ("LeakyRelu", "Elu"),
        ("Div(v, w)", "Div(s, w)"),
        ("alpha = 0.5>(s)", "alpha = 0.5>(a)"),
        ("{1, 2}", "{1, 3}"),
        ("{3}", "{4}"),
        ('["": 17]', '["": 16]'),
        ("{ q = Abs(x) }", "{ q = Abs(x)  unused = Log(x) }"),
    ],
)
def test_a_change_anywhere_inside_is_seen(old, new):
    assert same(nested(), nested()) and not same(nested(), nested(old, new))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("a = RandomNormalLike(x)  b = RandomNormalLike(x)  y = Sub(a, b)", "a = RandomNormalLike(x)  y = Sub(a, a)"),
        ("a, b = Split(x)  y = Concat<axis = 0>(a, b)", "a, b = Split(x)  y = Concat<axis = 0>(b, a)"),
        ("m = ReduceMin(x)  y = Clip(x, m)", 'm = ReduceMin(x)  y = Clip(x, "", m)'),
        ("y = LeakyRelu<alpha = 0.0>(x)", "y = LeakyRelu<alpha = -0.0>(x)"),
    ],
)
def test_graphs_that_only_look_alike_are_not_the_same(old, new):
    old, new = (parse("g (float[2] x) => (float[2] y) { %s }" % body) for body in (old, new))  # noqa: UP031
    assert same(old, old) and not same(old, new)


@st.composite
def graphs_and_edits(draw):
    """A random graph, and a copy with other inner names in which one operand may be another."""
    names, nodes = ["a", "b"], []
    for index in range(draw(st.integers(2, 6))):
        operands = [draw(st.sampled_from(names)) for _ in range(2)]
        nodes.append(onnx.helper.make_node(draw(st.sampled_from(["Sub", "Div", "Max"])), operands, [f"t{index}"]))
        names.append(f"t{index}")
    old = parse("g (float[8] a, float[8] b) => (float[8] y) { y = Identity(a) }")
    old.graph.node[0].input[0] = names[-1]
    for node in reversed(nodes):
        old.graph.node.insert(0, node)
    new, at = copy.deepcopy(old), draw(st.integers(0, len(nodes) - 1))
    new.graph.node[at].input[draw(st.integers(0, 1))] = draw(st.sampled_from(names[: at + 2]))
    return old, new


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(graphs_and_edits())
def test_whatever_is_proved_gives_the_same_bits(pair):
    feed = dict(zip("ab", np.random.default_rng(0).standard_normal((2, 8), np.float32), strict=True))
    assert same(pair[0], pair[0])
    if same(*pair):
        with np.errstate(all="ignore"):
            np.testing.assert_array_equal(*(ReferenceEvaluator(model).run(None, feed)[0] for model in pair))


@pytest.mark.parametrize("external", [False, True])
def test_one_wrong_byte_in_the_written_weights_fails(tmp_path, external):
    chain, artifact = build(tmp_path, with_noise(parse(POSITIONS), table=(512, 64)), RENAME)
    write_model(read_skeleton(chain.stages[-1].path), chain.source.parent, artifact, external)
    assert outcome(record_of(chain, artifact, proof=True)) == ("identical", "proof")

    file = artifact.with_name("model.onnx.data") if external else artifact
    data = bytearray(file.read_bytes())
    data[len(data) * 3 // 4] ^= 1  # in a row that no short input reads
    file.write_bytes(data)
    with pytest.raises(BuildError, match='the bytes of "table" are not those of its last step'):
        record_of(chain, artifact, proof=True)


def test_a_step_that_changes_a_weight_which_no_sample_reads_is_not_identical(tmp_path):
    def spoil(table):
        table[500] += 1
        return table

    spoiling = edit(lambda model: change_weight(model, "table", spoil))
    model = with_noise(parse(POSITIONS), table=(512, 64))
    assert 'weight "table" differs' in str(failure(tmp_path, model, spoiling, proof=True))


def test_a_fixed_length_must_be_one_that_the_model_takes(tmp_path):
    model = with_noise(parse(POSITIONS), table=(512, 64))
    fits, too_long = ((set_input_shapes, {"dims": {"n": length}}) for length in (512, 513))
    assert outcome(check(tmp_path, model, fits, proof=True)) == ("identical", "proof")
    assert "Gather" in failure(tmp_path, model, too_long, proof=True).what


def test_a_freed_batch_is_proved_and_still_run(tmp_path):
    freed = set_input_shapes, {"shapes": {"x": ["batch", 4]}}
    record = check(tmp_path, parse("g (float[1, 4] x) => (float[1, 4] y) { y = Softmax(x) }"), freed, proof=True)
    assert outcome(record) == ("identical", "proof") and '"x" [3, 4]' in record["inputs"]

    baked = parse("g (float[1, 4] x) => (float[1, 4] y) <int64[2] s = {1, -1}> { f = Reshape(x, s)  y = Softmax(f) }")
    assert "holds the old size" in failure(tmp_path, baked, freed, proof=True).what


def test_node_names_that_a_runtime_refuses_are_found(tmp_path):
    def name_alike(model):
        for node in model.graph.node:
            node.name = "layer"

    assert "cannot load" in failure(tmp_path, dense_model(), edit(name_alike), proof=True).what


def test_wrong_settings_are_refused_though_nothing_runs(tmp_path):
    assert "no range of" in failure(tmp_path, dense_model(), RENAME, proof=True, ranges={"x": [2, 1]}).what


def test_real_samples_on_which_the_model_does_not_run_are_no_proof(tmp_path):
    np.savez(tmp_path / "real.npz", x=np.ones((2, 5), np.float32))
    assert check(tmp_path, PICKY, RENAME, proof=True, inputs=str(tmp_path / "real.npz"))["verdict"] == "unverified"


def test_a_backend_gets_the_sources_results_under_the_artifacts_names(tmp_path):
    model = dense_model()
    result = check_equivalence(*build(tmp_path, model, RENAME))
    [expected] = ReferenceEvaluator(model).run(["y"], {"x": result.trial.feeds[0]["in"]})
    assert result.verdict().method == "proof"
    np.testing.assert_allclose(result.trial.own[0]["out"], expected, rtol=1e-4, atol=1e-5)


def test_a_build_says_how_each_verdict_was_reached(zoo):
    zoo.save("m.onnx", dense_model())
    zoo.manifest("""
        [models.m]
        source.path = "m.onnx"
        targets.onnxruntime.steps = [{ use = "rename", names = { x = "in" } }]
        targets.onnx.steps = ["to_fp16"]
    """)
    zoo.doit()
    proved, ran = (zoo.json(f"dist/m/{target}/checks.json") for target in ("onnxruntime", "onnx"))
    assert (outcome(proved["equivalence"]), proved["backend"]["verdict"]) == (("identical", "proof"), "ran")
    assert outcome(ran["equivalence"]) == ("close", "run")


def test_a_proof_ships_no_model_that_does_not_load(tmp_path):
    broken = parse("g (float[1, 4] x) => (float[1, 1] y) <float[2, 1] w = {1, 2}> { y = MatMul(x, w) }")
    assert "cannot load" in failure(tmp_path, broken, HARMLESS, proof=True).what


def test_a_flawed_source_that_crashes_the_runtime_is_an_error_of_the_model(tmp_path):
    chain, artifact = build(tmp_path, parse("g (float[2] x) => (float[2] y) { y = Relu(x) }"))
    crash = mock.patch("pipeline.checks.model_file.Session", side_effect=ChildDied("was killed by SIGSEGV"))
    with crash, pytest.raises(BuildError, match="cannot load it") as caught:
        check_equivalence(replace(chain, is_flawed=True), artifact, needs_trial=False)
    assert "was killed by SIGSEGV" in caught.value.details
