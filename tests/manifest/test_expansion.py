"""Templates and matrices."""

import json
import textwrap

import jsonschema
import pytest
import tomli

from pipeline.errors import BuildError
from tests.helpers import sha256
from tests.manifest.manifests import load, model_with
from tests.models import dense_model

EDGE = """
[templates.base]
license = "MIT"
tags = ["a"]
verify = { rtol = 0.1, atol = 0.2 }

[templates.edge]
extends = "base"
tags = ["b"]

[templates.edge.targets.ort]
backend = "onnxruntime"
options = { optimize = "{fast}" }
matrix.fast = [false, true]
matrix.more = { plain = [], named = [
    { use = "rename", names = { y = "z" } },
    { use = "set_outputs", outputs = ["z"] },
] }
steps = ["{more}", { use = "set_metadata", values = { note = "not {{fast}}" } }]

[models.m]
extends = "edge"
source = { path = "m.onnx" }
verify.atol = 0.3
"""


def refusal(text):
    with pytest.raises(BuildError) as raised:
        load(textwrap.dedent(text))
    return raised.value


def test_tables_merge_and_anything_else_is_replaced():
    (model,) = load(EDGE).models
    assert (model.license, model.tags) == ("MIT", ("b",))
    assert {(target.verify.rtol, target.verify.atol) for target in model.targets} == {(0.1, 0.3)}


def test_a_later_template_wins_and_the_model_wins_over_all():
    templates = 'templates.a = { license = "A", tags = ["a"] }\ntemplates.b = { license = "B", tags = ["b"] }\n'
    (model,) = load(templates + model_with('extends = ["a", "b"]', 'tags = ["own"]')).models
    assert (model.license, model.tags) == ("B", ("own",))


def test_a_matrix_gives_a_target_for_each_combination():
    (model,) = load(EDGE).models
    found = {t.name: (t.options["optimize"], [step.use for step in t.steps]) for t in model.targets}
    named = ["rename", "set_outputs", "set_metadata"]
    assert found == {
        "ort-false-plain": (False, ["set_metadata"]),
        "ort-false-named": (False, named),
        "ort-true-plain": (True, ["set_metadata"]),
        "ort-true-named": (True, named),
    }
    assert model.targets[0].steps[0].parameters["values"] == {"note": "not {fast}"}


def test_the_backend_is_the_name_before_the_labels_and_a_value_may_use_another_axis():
    matrix = 'matrix = { size = [[4, 6]], edit = { a = { use = "rename", names = { y = "{to}" } } }, to = ["p"] }'
    text = model_with("[models.m.targets.opencv]", matrix, 'steps = ["{edit}"]', 'verify.shapes.x = "{size}"')
    (target,) = load(text).models[0].targets
    assert (target.name, target.backend, target.verify.shapes) == ("opencv-4x6-a-p", "opencv", {"x": [4, 6]})
    assert target.steps[0].parameters["names"] == {"y": "p"}


@pytest.mark.parametrize(
    ("old", "new", "where"),
    [
        ("rtol = 0.1", 'rtol = "x"', 'line 5, template "base", verify.rtol (for model "m")'),
        ("verify.atol = 0.3", "verify.atol = -1", 'line 24, model "m", verify.atol'),
        (
            "[false, true]",
            "[false, 3]",
            'line 13, template "edge", target "ort", options.optimize (for model "m", fast = 3, more = plain)',
        ),
        (
            'outputs = ["z"]',
            'outputs = "z"',
            'line 15, template "edge", target "ort", matrix.more.named (entry 2).outputs '
            '(for model "m", fast = false, more = named)',
        ),
        (
            '"set_metadata"',
            '"set_metadat"',
            'line 19, template "edge", target "ort", step 2 (for model "m", fast = false, more = plain)',
        ),
        ('extends = "base"', 'extends = "bass"', 'line 8, template "edge", extends'),
        ("[false, true]", "[]", 'line 14, template "edge", target "ort", matrix.fast (for model "m")'),
    ],
)
def test_an_error_points_at_the_line_that_was_written_and_names_the_combination(old, new, where):
    assert refusal(EDGE.replace(old, new)).where == f"models.toml, {where}"


@pytest.mark.parametrize(
    ("lines", "words"),
    [
        (["matrix = { a = [1, 1] }", 'verify.rtol = "{a}"'], 'a second target "onnx-1"'),
        (["matrix = { a = [1] }", 'verify.rtol = "{a}"', "[models.m.targets.onnx-1]"], 'a second target "onnx-1"'),
        (["matrix = { batch = [1] }", 'verify.rtol = "{bach}"'], 'it uses "bach", which the matrix lacks'),
        (["matrix = { a = [{ b = 1 }] }", 'verify = "{a}"'], "name each value"),
        (['matrix = { a = ["x/y"] }', 'allow = ["{a}"]'], "unsafe as a folder"),
        (["matrix = { size = [1] }", 'verify = { rtol = "{size}", atol = "{szie}" }'], 'did you mean "size"'),
        (["matrix = 3"], "has no axes"),
        (["matrix.a = 3"], "is no list"),
        ([f"matrix.a{n} = {list(range(10))}" for n in range(40)], "limit of 1,000 combinations"),
    ],
)
def test_a_matrix_that_cannot_be_expanded_is_refused(lines, words):
    assert words in str(refusal(model_with("[models.m.targets.onnx]", *lines)))


def test_a_templates_mistake_is_not_hidden_by_the_models_own_table():
    text = 'templates.t.files = ["a.txt"]\n' + model_with('extends = "t"', 'files.b = "b.txt"')
    assert refusal(text).what == "expected a table"


def test_a_circle_of_templates_is_refused_even_if_no_model_uses_it():
    error = refusal('templates = { a.extends = "b", b.extends = ["c"], c.extends = "b" }')
    assert error.what.endswith("in a circle: b -> c -> b")


@pytest.mark.parametrize("order", [1, -1])
def test_a_long_line_of_templates_is_refused(order):
    lines = ["templates.t0 = {}", *(f'templates.t{n + 1}.extends = "t{n}"' for n in range(3000))]
    assert "limit of 100 templates" in refusal("\n".join(lines[::order])).what


def test_many_models_of_a_large_matrix_are_refused_before_any_is_expanded():
    template = f'[templates.t.targets.onnx]\nmatrix.a = {list(range(1000))}\nverify.rtol = "{{a}}"\n'
    models = "".join(model_with('extends = "t"', name=f"m{n}") for n in range(2000))
    assert "limit of 50,000 targets" in refusal(template + models).what


@pytest.mark.parametrize(
    ("entry", "words"), [('parts.p{}.source.path = "m.onnx"', "50,000 targets"), ('files.f{} = "f"', "side files")]
)
@pytest.mark.parametrize("matrix", [True, False])
def test_parts_and_side_files_count_once_for_every_target(entry, words, matrix):
    targets = [f'targets.t{number}.backend = "onnx"' for number in range(1000)]
    if matrix:
        targets = [f"targets.onnx.matrix.a = {list(range(1000))}", 'targets.onnx.verify.rtol = "{a}"']
    assert words in refusal(model_with(*map(entry.format, range(1001)), *targets)).what


@pytest.mark.slow
def test_a_build_shares_prefixes_and_the_commands_know_the_variants(zoo):
    zoo.save("m.onnx", dense_model())
    zoo.manifest(EDGE)
    assert "build:m:ort " in zoo.doit("list").stdout and "build:m:ort-true-named" in zoo.doit("list").stdout
    planned = zoo.zoomake("plan", "m:ort").stdout
    run = zoo.doit("build:m:ort")
    assert len(run.with_status("ran", "emit")) == 4 and len(run.with_status("ran", "step")) == 4
    assert all(name in planned for name in run.tasks)
    assert zoo.model("dist/m/ort-true-named/model.onnx").graph.output[0].name == "z"
    zoo.edit("models.toml", 'y = "z"', 'nothing = "z"')
    assert 'matrix.more.named (entry 1) (for model "m", fast = false, more = named)' in zoo.fails().output


def test_the_editors_schema_takes_templates_and_placeholders_and_still_finds_mistakes(zoo):
    validator = jsonschema.Draft202012Validator(json.loads(zoo.zoomake("schema").stdout))
    own = model_with("[models.own.targets.onnxruntime]", "matrix.a = [true]", 'options.optimize = "{a}"', name="own")
    validator.validate(tomli.loads(EDGE + own))
    for old, new in [("license", "licence"), ("set_metadata", "nothing"), ('"{a}"', '"a"'), ("matrix.a = [true]", "")]:
        assert not validator.is_valid(tomli.loads((EDGE + own).replace(old, new))), new


@pytest.mark.slow
def test_pin_writes_into_the_model_whose_source_is_in_a_template(zoo, server):
    data = dense_model().SerializeToString()
    zoo.manifest(f'templates.t.source.url = "{server.serve("/m.onnx", data)}"\n[models.m]\nextends = "t"\n')
    zoo.zoomake("pin", "m")
    assert tomli.loads((zoo.root / "models.toml").read_text())["models"]["m"]["source"] == {"sha256": sha256(data)}
    zoo.doit()


IN_TEXT = """
[models.m]
source = { path = "m.onnx" }
targets.onnx.matrix = { batch = [2], size = [[480, 640]], more = { none = [%s] } }
targets.onnx.steps = [{ use = "set_metadata", values = { "b{batch}" = "%s" } }, "{more}"]
"""


def test_an_axis_is_written_out_in_a_longer_text_and_in_a_key():
    (model,) = load(IN_TEXT % ("", "{batch} of {size}, {{batch}}, ${batch}, {json: 1}")).models
    assert model.targets[0].steps[0].parameters["values"] == {"b2": "2 of 480x640, {batch}, ${batch}, {json: 1}"}


@pytest.mark.parametrize(("text", "message"), [("{size} {more}", "cannot be part of"), ("{size} {bacth}", '"batch"')])
def test_a_text_that_cannot_be_filled_in_is_refused(text, message):
    assert message in str(refusal(IN_TEXT % ('"repair"', text)))
