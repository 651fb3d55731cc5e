"""What a valid manifest means."""

import unicodedata
from pathlib import Path

import pytest

from pipeline.errors import BuildError
from pipeline.manifest.model import Verify
from pipeline.manifest.names import check_names, safe_name
from pipeline.sources.command import CommandSource
from pipeline.sources.hub import HubSource
from pipeline.sources.local import PathSource
from pipeline.sources.url import UrlSource
from tests.manifest.manifests import SHA256, load, model_with


def test_all_but_the_source_has_a_default():
    manifest = load(model_with())
    [model] = manifest.models
    [target] = model.targets
    assert (manifest.default, manifest.plugins, manifest.require_verified, manifest.cache) == (None, (), False, "")
    assert (model.license, model.tags, model.steps) == ("", (), ())
    assert (target.name, target.backend, target.verify, target.external_data) == ("onnx", "onnx", Verify(), None)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        (r"{ path = ' .\models\a b.onnx ' }", PathSource("models/a b.onnx")),
        ('{ path = "~/m.onnx" }', PathSource(f"{Path.home()}/m.onnx")),
        (
            f'{{ url = " HTTP://h/M.onnx\\n", sha256 = " SHA256:{SHA256.upper()}" }}',
            UrlSource("http://h/M.onnx", SHA256),
        ),
        (
            r"{ url = 'http://h/a', mirrors = [' http://i/a'], member = '.\~\m.onnx', data = { 'w\0' = '' } }",
            UrlSource("http://h/a", "", ("http://i/a",), "~/m.onnx", {"w/0": ""}),
        ),
        (r"{ hf = ' o/r ', file = 'onnx\m.onnx' }", HubSource("o/r", "onnx/m.onnx", "main")),
        (
            r"{ command = ['x', '\d', '-o={output}'], deps = ['a\b'] }",
            CommandSource(("x", r"\d", "-o={output}"), ("a/b",)),
        ),
    ],
)
def test_a_source_is_tidied(typed, meant):
    assert load(model_with(source=typed)).models[0].source == meant


@pytest.mark.parametrize(("stored", "typed"), [("NFD", "NFC"), ("NFC", "NFD")])
def test_an_accent_finds_its_file_in_either_spelling(tmp_path, stored, typed):
    (tmp_path / unicodedata.normalize(stored, "é.onnx")).write_text("found")
    source = f"{{ path = '{tmp_path}/{unicodedata.normalize(typed, 'é.onnx')}' }}"
    assert Path(load(model_with(source=source)).models[0].source.path).read_text() == "found"


def test_a_step_s_defaults_are_filled_in():
    text = model_with('steps = ["remove_uint8_casts", { use = "set_outputs", outputs = ["y"], keep = true }]')
    first, second = load(text).models[0].steps
    assert (first.use, first.parameters) == ("remove_uint8_casts", {"optional": False})
    assert second.parameters == {"outputs": ["y"], "keep": True, "prune": False}
    assert second.where == 'models.toml, model "m", step 2'


@pytest.mark.parametrize(
    ("of_model", "of_target", "meant"),
    [
        ("{ rtol = 1, dims = { n = 2 } }", "{ dims = { k = 3 } }", Verify(rtol=1.0, dims={"k": 3})),
        ("{ rtol = 1 }", "false", None),
        ("{ rtol = 1 }", "true", Verify(rtol=1.0)),
        ("false", "{ atol = 1 }", Verify(atol=1.0)),
        ("false", "", None),
    ],
)
def test_the_target_s_verify_wins(of_model, of_target, meant):
    text = model_with(f"verify = {of_model}", "[models.m.targets.onnx]", of_target and f"verify = {of_target}")
    assert load(text).models[0].targets[0].verify == meant


def test_a_backend_is_named_by_its_target_or_in_any_case():
    text = model_with("targets.TensorRT = {}", 'targets.t = { backend = " OpenVINO " }')
    targets = load(text).models[0].targets
    assert [(target.name, target.backend) for target in targets] == [("TensorRT", "tensorrt"), ("t", "openvino")]
    assert targets[0].options["version"] == 11


@pytest.mark.parametrize("text", ["", "..", "a/b", "-x", "NUL", "com1", "SHA256SUMS", "index.json", "é" * 200, "a\nb"])
def test_the_suggested_name_is_accepted(text):
    assert load(model_with(name=f'"{safe_name(text)}"')).models[0].name == safe_name(text)
    check_names("target", [safe_name(text)], "")


def test_a_steps_backend_is_its_targets_unless_it_is_given():
    [model] = load(
        model_with(
            'steps = ["adapt"]',
            'targets.opencv.steps = ["adapt", { use = "adapt", backend = " AX650" }]',
            'targets.gpu = { backend = "tensorrt", steps = ["adapt"] }',
        )
    ).models
    given = [[step.parameters.get("backend") for step in owner.steps] for owner in (model, *model.targets)]
    assert given == [[], ["opencv", "opencv", "ax650"], ["tensorrt", "tensorrt"]]


def test_a_steps_backend_must_exist():
    with pytest.raises(BuildError, match="tensorrr") as caught:
        load(model_with('steps = [{ use = "adapt", backend = "tensorrr" }]'))
    assert "tensorrt" in caught.value.fix
