"""A hash is renewed in place, however the source is laid out."""

import difflib
import re

import pytest
import tomli

from pipeline.manifest.editing import set_source_keys, set_step_list

OLD, NEW = "a" * 64, "b" * 64
TWIN = f'# twin\n[models.twin]\nsource = {{ url = "http://h/m.onnx", sha256 = "{OLD}" }}\n'
LAYOUTS = {
    "inline": '[models.m]\nsource = { url = "http://h/m.onnx"<, sha256 = "OLD"> }  # why\n',
    "table": '[models.m.source]  # why\nurl = "http://h/m.onnx"\n<sha256   = "OLD"\n>\n# next\n[models.m.verify]\n',
    "dotted": '[models.m]\nsource.url = "http://h/m.onnx"  # why\nlicense = "MIT"\n<source.sha256 = "OLD"\n>',
    "lines": '[models.m]\nsource = {\n  # why\n  url = "http://h/m.onnx",  # here\n<  sha256 = "OLD",\n>}\n',
    "apart": '[models.m]\ntags = []\n[zoo]  # why\n[models.m.source]\nurl = "http://h/m.onnx"\n<sha256 = "OLD"\n>',
    "nested": '[models]\nm = { source = { url = "http://h/m.onnx"<, sha256 = "OLD"> } }  # why\n',
    "all dotted": '[models]\nm.source.url = "http://h/m.onnx"\n<m.source.sha256 = "OLD"\n># why\nm.tags = []\n',
    "mixed ends": '[models.m.source]\r\nurl = "http://h/m.onnx"\n<sha256 = "OLD"\r\n># why\n',
}


@pytest.fixture
def edit(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def edited(text, keys):
        (tmp_path / "models.toml").write_bytes(text.encode())
        set_source_keys("m", keys)
        return (tmp_path / "models.toml").read_bytes().decode()

    return edited


@pytest.mark.parametrize("layout", LAYOUTS)
def test_only_the_hash_changes(edit, layout):
    text = re.sub("[<>]", "", LAYOUTS[layout]) + TWIN
    assert edit(text.replace("OLD", OLD), {"sha256": NEW}) == text.replace("OLD", NEW)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_missing_keys_are_only_inserted(edit, layout):
    before = re.sub("(?s)<.*>", "", LAYOUTS[layout]) + TWIN
    keys = {"sha256": NEW, "data": {"m.onnx_data": OLD}}
    after = edit(before, keys)
    assert tomli.loads(after)["models"]["m"]["source"] == {"url": "http://h/m.onnx", **keys}
    changes = difflib.SequenceMatcher(None, before.replace(" ", ""), after.replace(" ", ""), autojunk=False)
    assert {kind for kind, *_ in changes.get_opcodes()} == {"equal", "insert"}


def test_weight_files_follow_the_model(edit):
    before = f'[models.m.source]\nurl = "http://h/m"\n[models.m.source.data]\nkept = "{OLD}"  # why\ngone = "{OLD}"\n'
    after = edit(before, {"data": {"kept": NEW, "new": NEW}})
    assert tomli.loads(after)["models"]["m"]["source"]["data"] == {"kept": NEW, "new": NEW}
    assert f'kept = "{NEW}"  # why' in after


STEP_LAYOUTS = {
    "a name": ('steps = ["slim", "quantize"]  # why\n', '"quantize"', '{ use = "quantize", keep_nodes = ["a", "b"] }'),
    "a name on its own line": (
        'steps = [\n  "slim",  # first\n  "quantize",  # why\n]\n',
        '"quantize"',
        '{ use = "quantize", keep_nodes = ["a", "b"] }',
    ),
    "inline": ('steps = ["slim", {use="quantize"}]\n', '"quantize"}', '"quantize", keep_nodes = ["a", "b"] }'),
    "another list": ('steps = ["slim", { use = "quantize", keep_nodes = ["z"] }]\n', '["z"]', '["a", "b"]'),
    "a shorter list": (
        'steps = ["slim", { use = "quantize", keep_nodes = [\n  "a",  # why\n] }]\n',
        "# why\n",
        '# why\n  "b",\n',
    ),
    "tables": (
        '[[models.m.steps]]\nuse = "slim"\n[[models.m.steps]]  # why\nuse = "quantize"\n',
        '"quantize"\n',
        '"quantize"\nkeep_nodes = ["a", "b"]\n',
    ),
    "no last comma": ('steps = ["slim", {\n  use = "quantize"  # why\n}]\n', "{", '{ keep_nodes = ["a", "b"],'),
    "a table over lines": (
        'steps = ["slim", {\n  use = "quantize",  # why\n}]\n',
        "# why\n",
        '# why\n  keep_nodes = ["a", "b"],\n',
    ),
}


@pytest.mark.parametrize("layout", STEP_LAYOUTS)
def test_a_steps_list_is_written_and_nothing_else_changes(tmp_path, monkeypatch, layout):
    monkeypatch.chdir(tmp_path)
    steps, old, new = STEP_LAYOUTS[layout]
    (path := tmp_path / "models.toml").write_text(f"{TWIN}[models.m]\n{steps}")
    set_step_list(["models", "m", "steps", 1], "keep_nodes", ["a", "b"])
    assert path.read_text() == f"{TWIN}[models.m]\n{steps.replace(old, new)}"


def test_a_long_list_of_odd_names_gets_a_line_for_each(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = ['say "hi"', "back\\slash", "two\nlines", "/encoder/layer.0/attention/self/query/MatMul"]
    (path := tmp_path / "models.toml").write_bytes(b'[models.m]\r\ntargets.t.steps = ["quantize"]\r\n')
    set_step_list(["models", "m", "targets", "t", "steps", 0], "keep_nodes", names)
    assert tomli.loads(path.read_text())["models"]["m"]["targets"]["t"]["steps"][0]["keep_nodes"] == names
    assert path.read_bytes().count(b"\r\n") == path.read_bytes().count(b"\n") == 7


@pytest.mark.parametrize(
    "model",
    [
        '[models.m]\nextends = "edge"  # why\n',
        '[models.m]\nextends = "edge"  # why\n\n[models.m.targets.other]\nsteps = []\n',
        '[models.m]\nextends = "edge"  # why\n\n[models.m.targets.t]\nverify = false\n',
        '[models.m]\nextends = "edge"  # why\ntargets.t.verify = false\ntargets.other.verify = false\n',
        '[models.m]\nextends = "edge"  # why\ntargets.other.verify = false\n',
        '[models.m]\nextends = "edge"  # why\ntargets = { t = { verify = false } }\n',
        '[models]\nm = { extends = "edge" }  # why\n',
        '[models]\nm.extends = "edge"  # why\n',
        '[models.m]\nextends = "edge"  # why\n[models.n]\n[models.m.targets.other]\n',
    ],
)
def test_a_templates_steps_are_copied_into_the_model(tmp_path, monkeypatch, model):
    monkeypatch.chdir(tmp_path)
    template = '[templates.edge.targets.t]\nsteps = ["slim", { use = "quantize", keep_nodes = ["a"] }]\n'
    (path := tmp_path / "models.toml").write_text(f"{template}{model}\n[models.z]\n")
    names = ["a", "/a/name/that/is/too/long/for/one/line/of/the/list/of/nodes/MatMul"]
    set_step_list(["templates", "edge", "targets", "t", "steps", 1], "keep_nodes", names, "m")
    assert path.read_text().startswith(template) and "# why" in path.read_text()
    steps = tomli.loads(path.read_text())["models"]["m"]["targets"]["t"]["steps"]
    assert steps == ["slim", {"use": "quantize", "keep_nodes": names}]
