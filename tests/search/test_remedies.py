"""The order in which cures are tried."""

from pipeline.errors import BuildError
from pipeline.search.cures.remedies import general_steps, remedies_for
from tests.backends.shipping import review
from tests.models import parse

MANY = ("Relu", "Tanh", "Exp", "Neg", "Abs", "Sin", "Cos", "Erf", "Sign")


def chain(*operators):
    nodes = " ".join(f"[node_{at}] t{at + 1} = {op}(t{at})" for at, op in enumerate(operators))
    return parse(f"g (float[n] t0) => (float[n] t{len(operators)}) {{ {nodes} }}", domains=["com.microsoft"])


def tried(model, said):
    """The operators of each lowering, and "shapes" for fixed shapes."""
    firsts = [remedy[0] for remedy in remedies_for(model, BuildError("refused", details=[said]))]
    steps = [each for each in firsts if isinstance(each, dict) and each["use"] in ("lower", "set_input_shapes")]
    return [" ".join(each.get("ops", ["shapes"])) for each in steps]


def test_what_the_failure_names_comes_first():
    assert tried(chain(*MANY), "cannot parse [Sin]")[0] == "Sin"
    assert tried(chain(*MANY), "failed at node_7.")[0] == "Erf"
    assert tried(chain("Relu", "Tanh"), "a dynamic axis")[0] == "shapes"


def test_fixed_shapes_wait_only_for_a_few_operators():
    assert tried(chain("Relu", "Tanh"), "it crashed") == ["Relu", "Tanh", "shapes"]
    assert tried(chain(*MANY), "it crashed")[0] == "shapes"


def test_a_vendors_operators_are_lowered_together():
    model = chain("Relu", "com.microsoft.Gelu", "com.microsoft.QuickGelu")
    assert tried(model, "no Gelu")[0] == "com.microsoft.Gelu com.microsoft.QuickGelu"


def test_the_scores_take_the_place_of_a_zipmap():
    text = """g (float[n,2] x) => (seq(map(int64, float[])) y, float[n,2] other) { scores = Softmax(x)  other = Neg(x)
        z = ai.onnx.ml.ZipMap<classlabels_int64s = [0, 1]>(scores)  y = Identity(z) }"""
    model = parse(text, domains=["ai.onnx.ml"])
    step = {"use": "set_outputs", "outputs": ["scores", "other"], "prune": True}
    assert review(model, "triton").steps == [step]
    assert general_steps(model)[0] == step


def test_a_batch_that_only_an_output_fixes_gets_set_batch():
    model = parse("g (float[n,4] x) => (float[1,4] y) { y = Relu(x) }")
    assert review(model, "triton", max_batch_size=8).steps == [{"use": "set_batch", "size": "batch"}]
