"""A mistake is refused with what it is, where it is and how to mend it, before any work starts."""

import json

import pytest
import tomlkit
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.errors import BuildError
from pipeline.manifest.document import MAX_BYTES
from pipeline.manifest.schema import MAX_STEPS
from pipeline.manifest.validation import MAX_DEPTH
from tests.manifest.manifests import SHA256, load, model_with
from tests.server import Server

SECRET_URL = "https://me:s3cr3t@127.0.0.1/m.onnx?key=s3cr3t"

CHIEF_MISTAKES = {
    "key": (model_with('licence = "MIT"'), 'unknown key "licence"', 'model "m"', 'did you mean "license"'),
    "step": (model_with('steps = ["remove_uint8_cast"]'), "unknown step", 'model "m", step 1', '"remove_uint8_casts"'),
    "parameter": (
        model_with('targets.onnx.steps = [{ use = "set_outputs", outputs = ["y"], prun = true }]'),
        'unknown set_outputs parameter "prun"',
        'model "m", target "onnx", step 1',
        'did you mean "prune"',
    ),
    "backend": (model_with("targets.tensort = {}"), "unknown backend", 'target "tensort"', 'did you mean "tensorrt"'),
    "type": (model_with('tags = "vision"'), 'expected a list, found "vision"', 'model "m", tags', "square brackets"),
    "name": (model_with(name='"../up"'), "'../up' is unsafe as a folder", "models.toml", 'such as "up"'),
    "syntax": (model_with(source=r'{ path = "models\m.onnx" }'), "not valid TOML", "line", "forward slashes"),
    "nesting": (model_with(f"verify.values.x = {'[' * 5000}{']' * 5000}"), "limit of 32", "models.toml", "flatten"),
    "secret": (model_with(source=f'"{SECRET_URL}"'), 'found "https://..."', 'model "m", source', '"url", "hf"'),
}
OTHER_MISTAKES = [
    ("[model.m]", 'unknown key "model"', "models.toml", 'did you mean "models"'),
    ("[zoo]\nplugin = []", 'unknown key "plugin"', "zoo", 'did you mean "plugins"'),
    ("[zoo]\nformat = 2\nnews = 1", "later format", "zoo.format", "upgrade"),
    ("[zoo]\nformat = true", "expected 1, found true", "zoo.format", "give 1"),
    ("[[models]]", "expected a table, found a list", "models", "give a table"),
    ("[models.m]", '"source" is missing', 'model "m"', "add source"),
    (model_with(name="yolo-v8.1"), '"yolo-v8.1" has a dot', 'model "yolo-v8"', '[models."yolo-v8.1"]'),
    (model_with(name="modèle"), "not valid TOML", "line 1", "in quotes"),
    (model_with() + model_with(), "twice", "line 3", "syntax"),
    (f"```toml\n{model_with()}```", "not valid TOML", "line 1", "code fence"),
    (model_with("<<<<<<< HEAD"), "not valid TOML", "line 3", "merge conflict"),
    (model_with("license = \u201cMIT\u201d"), "not valid TOML", "line 3, column 11", "curly quotes"),
    (model_with('license\u00a0= "MIT"'), "not valid TOML", "line 3", "no-break"),
    (model_with("verify = False"), "not valid TOML", "line 3", "lower case"),
    (model_with(source="{}"), "no kind", "source", '"url", "hf", "path", "command"'),
    (model_with(source='{ uri = "" }'), 'unknown key "uri"', "source", 'did you mean "url"'),
    (model_with(source='{ url = "", path = "" }'), '"url" and "path"', "source", "exactly one"),
    (model_with(source='{ url = "http://h/m", sha = "" }'), 'unknown key "sha"', "source", '"sha256"'),
    (model_with(source='{ url = "http://h/m", sha256 = "abc" }'), "64 hexadecimal", "source.sha256", "leave it empty"),
    (model_with(source='{ url = "ftp://h/m" }'), "no http://", "source.url", "`path`"),
    (model_with(source='{ url = "http://h/m", mirrors = ["h/m"] }'), "no http://", "mirrors (entry 1)", "whole"),
    (model_with(source='{ url = "http://h/m", member = "../m" }'), "leaves its folder", "source.member", ".."),
    (model_with(source='{ url = "http://h/m", data = { "/w" = "" } }'), "leaves its folder", "source.data", ".."),
    (model_with(source='{ hf = "o/r" }'), '"file" is missing', "source", "add file"),
    (model_with(source='{ hf = "o/../r", file = "m" }'), "no repository", "source.hf", "owner/name"),
    (model_with(source='{ path = " " }'), "is empty", "source.path", "name a file"),
    (model_with(source=r'{ path = "a\net.onnx" }'), "control character", "source.path", "forward slashes"),
    (model_with(source=r'{ path = "\tmp.onnx" }'), "control character", "source.path", "forward slashes"),
    (model_with(source='{ command = ["x"] }'), "where to write", "source.command", "{output}"),
    (model_with(source="{ command = [] }"), "0 entries", "source.command", "at least 1"),
    (model_with(source=r'{ command = ["\u0000{output}"] }'), "NUL", "source.command", "remove"),
    (model_with("steps = [{ names = {} }]"), "no name", "step 1", "add use"),
    (model_with("steps = [3]"), "found 3", "step 1", "or a table"),
    (model_with('steps = ["rename"]'), '"names" is missing', "step 1", "add names"),
    (model_with('steps = [{ use = "rename", names.a = 1 }]'), "found 1", "step 1, names.a", "in quotes"),
    (
        model_with('steps = [{ use = "command", run = ["{output}"], changes = "round" }]'),
        'unknown value "round"',
        "step 1, changes",
        '"rounding"',
    ),
    (model_with(f"steps = {['rename'] * (MAX_STEPS + 1)}"), "101 entries", "steps", "at most 100"),
    (model_with("targets.openvino.options.fp61 = true"), "unknown openvino option", "options", '"fp16"'),
    (model_with("targets.tensorrt.options.version = 8"), "expected 10 or 11", "options.version", "give"),
    (model_with("targets.onnx.external_data = 1"), "expected true or false", "external_data", "give"),
    (model_with("verify.shape.x = [1]"), 'unknown key "shape"', "verify", '"shapes"'),
    (model_with("verify.shapes.x = [1, -1]"), "-1 is out of range", "verify.shapes.x (entry 2)", "0 or more"),
    (model_with("verify.ranges.x = [1]"), "1 entries", "verify.ranges.x", "give 2"),
    (model_with("verify.ranges.x = [1, 0]"), "holds no values", "verify.ranges", "lower first"),
    (model_with("verify.rtol = inf"), "out of range", "verify.rtol", "finite"),
    (model_with("verify.rtol = nan"), "out of range", "verify.rtol", "finite"),
    (model_with(f"verify.rtol = {'9' * 400}"), "64 bits", "verify.rtol", "smaller"),
    (model_with(f"verify.rtol = {'9' * 5000}"), "64 bits", "models.toml", "smaller"),
    (model_with(f"tags = [0x{'f' * 5000}]"), "64 bits", "tags (entry 1)", "smaller"),
    (model_with(f"verify.values.x = {'[' * 40}{']' * 40}"), f"limit of {MAX_DEPTH}", "verify.values", "flatten"),
    ("a." * 100_000 + "a = 1", f"limit of {MAX_DEPTH}", "models.toml", "flatten"),
    ("a = { " + "a." * 100_000 + "a = 1 }", f"limit of {MAX_DEPTH}", "models.toml", "flatten"),
    (model_with(name="Net") + model_with(name="net"), "one folder on macOS", "models", "rename"),
    (model_with(name='"index.json"'), "zoomake's own files", "models", "choose"),
]


@pytest.mark.parametrize(("text", "what", "where", "fix"), OTHER_MISTAKES, ids=[row[1] for row in OTHER_MISTAKES])
def test_a_mistake_has_its_cause_place_and_cure(text, what, where, fix):
    with pytest.raises(BuildError) as caught:
        load(text)
    error = caught.value
    assert (what in error.what, where in error.where, fix in error.fix) == (True, True, True), str(error)


@pytest.mark.parametrize(("text", "what", "where", "fix"), CHIEF_MISTAKES.values(), ids=CHIEF_MISTAKES)
@pytest.mark.slow
def test_doit_refuses_before_any_work(zoo, text, what, where, fix):
    with Server() as server:
        first = model_with(name="first", source=f'{{ url = "{server.address}/m.onnx", sha256 = "{SHA256}" }}')
        zoo.manifest(first + text)
        run = zoo.fails()
    lines = run.stderr.splitlines()
    assert (what in lines[0], where in lines[-2], fix in lines[-1]) == (True, True, True), run.stderr
    assert server.requests == []
    assert not (zoo.root / "dist").exists()
    assert not (zoo.root / "build/first").exists()
    assert "s3cr3t" not in run.output + (zoo.root / "build/last-run.json").read_text()


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("models.toml", b"#" * (MAX_BYTES + 1), "larger than the limit of 16 MiB"),
        ("models.toml", "\n# café".encode("cp1252"), "line 2\n  fix: save the file as UTF-8"),
        ("models.toml.txt", b"", 'rename "models.toml.txt"'),
    ],
    ids=["too large", "code page", "misnamed"],
)
def test_doit_names_a_file_that_it_cannot_read(zoo, name, content, cause):
    zoo.write(name, content)
    assert cause in zoo.fails().stderr


@pytest.mark.parametrize("role", ['[models."{}"]\nsource.path = "m"', model_with('targets."{}".backend = "onnx"')])
@pytest.mark.parametrize(
    "name",
    ["", ".", "..", ".x", "x.", " x", "-x", "a/b", r"a\\b", "a:b", "a*", "a=b", r"a\nb", "CON", "nul.x", "é" * 51],
)
def test_a_name_that_is_unsafe_as_a_folder_is_refused(role, name):
    with pytest.raises(BuildError, match="unsafe as a folder"):
        load(role.replace("{}", name))


@pytest.mark.parametrize("location", ["../w", "a/../../w", "/w", "..\\w", "C:w", "//host/w"])
def test_a_data_name_cannot_leave_the_folder(location):
    with pytest.raises(BuildError, match="leaves its folder"):
        load(model_with(source=f"{{ url = 'http://h/m', data = {{ '{location}' = '' }} }}"))


@pytest.mark.parametrize(
    "source",
    [
        '{ path = "URL" }',
        '{ hf = "URL", file = "m" }',
        '{ hf = "o/r", file = "URL" }',
        '{ url = ["URL"] }',
        '{ url = "<URL>" }',
        '{ url = "http://h/m", sha256 = "URL" }',
        '{ url = "http://h/m", mirrors = "URL" }',
        '{ url = "http://h/m", data = { "URL" = "" } }',
        '{ url = "http://h/m", data = { "URL" = 1 } }',
        '{ "URL" = "" }',
        '{ command = "fetch URL {output}" }',
        "{ url = URL }",
    ],
)
def test_a_misplaced_address_is_not_repeated(source):
    with pytest.raises(BuildError) as caught:
        load(model_with(source=source.replace("URL", SECRET_URL)))
    assert "s3cr3t" not in str(caught.value)


_FULL = {
    "zoo": {"format": 1, "default": ["m"], "plugins": ["p.py"], "require_verified": True, "cache": "c"},
    "models": {
        "m": {
            "source": {
                "url": "http://h/m",
                "sha256": SHA256,
                "mirrors": ["http://i"],
                "member": "m",
                "data": {"w": ""},
            },
            "tags": ["t"],
            "steps": [{"use": "command", "run": ["{output}"]}, {"use": "rename", "names": {"a": "b"}}],
            "verify": {"shapes": {"x": [1]}, "ranges": {"x": [0, 1]}, "values": {"x": 1}, "rtol": 0.1},
            "targets": {"t": {"backend": "tensorrt", "allow": ["Op"], "options": {"min_shapes": {"x": [1]}}}},
        }
    },
}
_ANY_VALUE = st.recursive(
    st.booleans() | st.integers() | st.floats() | st.text(max_size=3) | st.dates(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["use", "url", "x"]), inner),
    max_leaves=3,
)


def _slots(holder):
    for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
        yield holder, key
        if isinstance(value, dict | list):
            yield from _slots(value)


@settings(max_examples=300)
@given(st.integers(0, len(list(_slots(_FULL))) - 1), _ANY_VALUE)
def test_any_value_anywhere_is_taken_or_refused_with_a_place(slot, value):
    document = json.loads(json.dumps(_FULL))
    holder, key = list(_slots(document))[slot]
    holder[key] = value
    try:
        assert len(load(tomlkit.dumps(document)).models) == len(document["models"])
    except BuildError as error:
        assert error.where.startswith("models.toml")
        assert error.fix
