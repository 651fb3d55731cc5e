"""Models of several graphs, and side files, in real builds."""

import json
import os
import shutil

import numpy as np
import onnx
import pytest

from tests.helpers import sha256
from tests.models import dense_model, parse
from tests.oracle import run
from tests.sources.payloads import pack

EXPORTER = """
import shutil, sys
with open("runs.log", "a") as log:
    log.write("x")
shutil.copytree("export", sys.argv[1], dirs_exist_ok=True)
"""
PARTS = """
[models.t]
source = SOURCE
parts.encoder = { member = "encoder_model.onnx" }
parts.decoder = { member = "sub/decoder.onnx", steps = [{ use = "rename", names = { y = "logits" } }] }
files."tokenizer.json" = { member = "tokenizer.json" }

[models.t.targets.onnxruntime]
steps = [{ use = "set_metadata", values = { every = "part" } }]
parts.decoder.steps = ["to_fp16"]
"""
ARTIFACT = "dist/t/onnxruntime"
FEED = {"x": np.random.default_rng(0).standard_normal((2, 32), np.float32)}


def export(zoo, decoder_seed=1):
    """Two graphs, one with its weights in a file of their own, and a tokenizer."""
    zoo.save("export/encoder_model.onnx", dense_model(0))
    decoder = zoo.write("export/sub/decoder.onnx", b"")
    decoder.with_name("weights").unlink(missing_ok=True)
    onnx.save(dense_model(decoder_seed), decoder, save_as_external_data=True, location="weights")
    zoo.write("export/tokenizer.json", "{}")
    files = (file for file in (zoo.root / "export").rglob("*") if file.is_file())
    return pack("zip", {file.relative_to(zoo.root / "export").as_posix(): file.read_bytes() for file in files})


def declare(zoo, kind="command", server=None, decoder_seed=1):
    packed = export(zoo, decoder_seed)
    zoo.write("export.py", EXPORTER)
    zoo.write("export.zip", packed)
    source = {
        "command": '{ command = ["python", "export.py", "{output_dir}"], deps = ["export"] }',
        "folder": '{ path = "export" }',
        "archive": '{ path = "export.zip" }',
        "url": server and f'{{ url = "{server.serve("/t.zip", packed)}", sha256 = "{sha256(packed)}" }}',
    }[kind]
    zoo.manifest(PARTS.replace("SOURCE", source))
    return zoo


def contents(folder):
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.mark.parametrize("kind", ["command", "folder", "archive", "url"])
@pytest.mark.slow
def test_parts_ship_together_and_a_change_to_one_reruns_nothing_of_the_other(zoo, server, kind):
    declare(zoo, kind, server).doit("-n", "2")
    folder = zoo.root / ARTIFACT
    assert set(contents(folder)) == {"artifact.json", "checks.json", "decoder.onnx", "encoder.onnx", "tokenizer.json"}
    np.testing.assert_array_equal(run(folder / "encoder.onnx", FEED)["y"], run(dense_model(0), FEED)["y"])
    np.testing.assert_allclose(run(folder / "decoder.onnx", FEED)["logits"], run(dense_model(1), FEED)["y"], atol=0.05)
    assert all(zoo.model(f"{ARTIFACT}/{part}.onnx").metadata_props[0].key == "every" for part in ("encoder", "decoder"))
    checks = zoo.json(f"{ARTIFACT}/checks.json")
    verdicts = {part: own["equivalence"]["verdict"] for part, own in checks["parts"].items()}
    assert verdicts == {"encoder": "identical", "decoder": "close"}
    (entry,) = zoo.json("dist/index.json")["artifacts"]
    assert entry["verdicts"] == {"equivalence": "close", "backend": "ran"}
    assert entry["parts"]["encoder"]["verdicts"]["equivalence"] == "identical"
    assert "decoder.onnx" in entry["parts"]["decoder"]["deploy"] and "tokenizer.json" in zoo.sums()
    assert "decoder" in (zoo.root / "dist/index.html").read_text()
    assert zoo.doit().did_nothing
    assert kind != "command" or (zoo.root / "runs.log").read_text() == "x"

    again = declare(zoo, kind, server, decoder_seed=2).doit()
    assert {row["status"] for name, row in again.tasks.items() if "encoder" in name} == {"fresh"}
    np.testing.assert_allclose(run(folder / "decoder.onnx", FEED)["logits"], run(dense_model(2), FEED)["y"], atol=0.05)


@pytest.mark.slow
def test_with_one_part_broken_the_whole_old_artifact_stays(zoo):
    declare(zoo, "folder").doit()
    old = contents(zoo.root / ARTIFACT)
    zoo.save("export/encoder_model.onnx", dense_model(5))
    zoo.write("export/tokenizer.json", "[]")
    zoo.edit("models.toml", "y =", "nothing =")
    failed = zoo.fails("--continue")
    assert 'model "t", part "decoder", step 1' in failed.output
    assert contents(zoo.root / ARTIFACT) == old
    index = zoo.json("dist/index.json")
    assert index["artifacts"][0]["stale"] and index["failures"][0]["part"] == "decoder"


@pytest.mark.slow
def test_after_a_kill_in_mid_emit_the_whole_old_artifact_stays(zoo):
    declare(zoo, "folder").doit()
    old = contents(zoo.root / ARTIFACT)
    # The worker kills the build once the new parts are staged, as it begins to copy the side file.
    hook = """
        import os, sys
        def kill(event, arguments):
            if event == "open" and str(arguments[0]).endswith("tokenizer.json") and "scratch" in str(arguments[0]):
                os.kill(os.getppid(), 9)
                os._exit(9)
        sys.addaudithook(kill)
    """
    zoo.write("hooks/sitecustomize.py", hook)
    export(zoo, decoder_seed=2)
    assert zoo.fails(env={"PYTHONPATH": str(zoo.root / "hooks")}).returncode == -9
    assert contents(zoo.root / ARTIFACT) == old
    assert zoo.doit().with_status("ran") == ["build:t:onnxruntime"]
    assert contents(zoo.root / ARTIFACT)["decoder.onnx"] != old["decoder.onnx"]


@pytest.mark.parametrize(
    ("backend", "files"),
    [
        ("tensorrt", {"a.onnx", "a.trtexec.sh"}),
        pytest.param("openvino", {"a.xml", "a.bin"}, marks=pytest.mark.slow),
        ("ax650", {"a.onnx", "a.pulsar2.json", "a.pulsar2.sh"}),
    ],
)
def test_a_backends_own_files_carry_the_parts_name(zoo, backend, files):
    zoo.save("m.onnx", parse("g (float[1, 4] x) => (float[1, 4] y) { y = Relu(x) }"))
    zoo.manifest(f"""
        [models.m]
        parts = {{ a.source.path = "m.onnx", b.source.path = "m.onnx" }}
        targets.{backend} = {{}}
    """)
    zoo.doit()
    written = contents(zoo.root / "dist/m" / backend)
    assert written.keys() == files | {f"b{name[1:]}" for name in files} | {"artifact.json", "checks.json"}
    assert all(b"model.onnx" not in content for content in written.values())


@pytest.mark.slow
def test_parts_go_through_the_cache_reproduce_publish_changes_and_gc(zoo, server, tmp_path):
    cache = {"ZOOMAKE_CACHE": str(tmp_path / "cache")}
    declare(zoo, "url", server).doit(env=cache)
    sums = zoo.sums()
    for folder in ("build", "dist"):
        shutil.rmtree(zoo.root / folder)
    assert zoo.doit(env=cache | {"ZOOMAKE_OFFLINE": "1"}).with_status("ran") == [] and zoo.sums() == sums
    zoo.zoomake("reproduce", env=cache | {"ZOOMAKE_OFFLINE": "1"})
    zoo.zoomake("publish", tmp_path / "release")
    assert json.loads(zoo.zoomake("gc", "--json").stdout)["removed"] == {} and zoo.doit().did_nothing

    zoo.edit("models.toml", '["to_fp16"]', "[]")
    zoo.doit()
    assert 'part "decoder": step 3 (to_fp16) was removed' in zoo.zoomake("changes", tmp_path / "release").stdout
    zoo.edit("models.toml", "parts.encoder", "# parts.encoder")
    zoo.doit()
    zoo.zoomake("gc")
    assert not (zoo.root / "build/t/encoder").exists() and not (zoo.root / ARTIFACT / "encoder.onnx").exists()
    assert zoo.doit().did_nothing


@pytest.mark.slow
def test_side_files_of_every_kind_ship_and_a_changed_one_reruns_only_the_emit(zoo, server):
    zoo.save("m.onnx", dense_model())
    zoo.write("imagenet.txt", "cat")
    zoo.write("vocabulary/deep/a.txt", "a")
    zoo.write("write.py", "import sys; open(sys.argv[1], 'w').write('made')")
    packed = pack("gz", {"inner/config.json": b"{}"})
    url = f'url = "{server.serve("/c.tgz", packed)}", sha256 = "{sha256(packed)}"'
    zoo.manifest(f"""
        [models.m]
        source = {{ path = "m.onnx" }}
        files = {{ "labels.txt" = "imagenet.txt", words = "vocabulary", "made.txt" = "overridden" }}

        [models.m.targets.onnx.files]
        "made.txt" = {{ command = ["python", "write.py", "{{output}}"] }}
        "sub/config.json" = {{ {url}, member = "inner/config.json" }}
        "as-it-came.tgz" = {{ {url} }}
    """)
    zoo.doit("fetch:m")
    zoo.doit(env={"ZOOMAKE_OFFLINE": "1"})
    expected = {"labels.txt": b"cat", "words/deep/a.txt": b"a", "made.txt": b"made", "sub/config.json": b"{}"}
    assert contents(zoo.root / "dist/m/onnx").items() > (expected | {"as-it-came.tgz": packed}).items()
    assert all(f"{sha256(content)}  m/onnx/{name}\n" in zoo.sums() for name, content in expected.items())

    zoo.write("imagenet.txt", "dog")
    again = zoo.doit()
    assert [name for name, row in again.tasks.items() if row["status"] != "fresh"] == ["build:m:onnx"]
    assert (zoo.root / "dist/m/onnx/labels.txt").read_text() == "dog"
    zoo.edit("models.toml", 'words = "vocabulary", ', "")
    zoo.doit()
    assert not (zoo.root / "dist/m/onnx/words").exists()
    zoo.doit("clean")
    assert not (zoo.root / "dist/m").exists()


def test_targets_that_share_a_downloaded_side_file_are_all_built(zoo, server):
    zoo.save("m.onnx", dense_model())
    zoo.manifest(f"""
        [models.m]
        source = {{ path = "m.onnx" }}
        files."labels.txt" = {{ url = "{server.serve("/labels.txt", b"cat")}", sha256 = "{sha256(b"cat")}" }}
        targets = {{ one = {{ backend = "onnx" }}, two = {{ backend = "onnx" }} }}
    """)
    zoo.doit("build:m")
    assert [(zoo.root / "dist/m" / name / "labels.txt").read_text() for name in ("one", "two")] == ["cat", "cat"]


def test_an_exporter_that_writes_a_model_and_a_side_file_runs_once(zoo):
    zoo.save("export/model.onnx", dense_model())
    zoo.write("export/labels.txt", "cat")
    zoo.write("export.py", EXPORTER)
    zoo.manifest("""
        [models.m]
        source = { command = ["python", "export.py", "{output_dir}"] }
        files."labels.txt".member = "labels.txt"
    """)
    zoo.doit()
    assert (zoo.root / "runs.log").read_text() == "x"
    assert contents(zoo.root / "dist/m/onnx").items() > contents(zoo.root / "export").items()
    zoo.edit("models.toml", 'member = "labels.txt"', 'member = "label.txt"')
    assert 'did you mean "labels.txt"' in zoo.fails().output and (zoo.root / "runs.log").read_text() == "x"


def test_a_data_entry_that_holds_no_weights_is_a_warning_that_points_to_files(zoo, server):
    model = dense_model().SerializeToString()
    server.serve("/m.onnx.json", b"{}")
    source = f'url = "{server.serve("/m.onnx", model)}", sha256 = "{sha256(model)}"'
    zoo.manifest(f'[models.m]\nsource = {{ {source}, data = {{ "m.onnx.json" = "{sha256(b"{}")}" }} }}')
    assert '`data` lists "m.onnx.json", which holds no weights' in (output := zoo.doit().output)
    assert "under `files`" in output


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ('files."../x" = "a"', "leaves its folder"),
        ('files."/x" = "a"', "leaves its folder"),
        ('files."Model.onnx" = "a"', 'clashes with the artifact\'s own file "model.onnx"'),
        ('files."model.onnx.data" = "a"', "clashes"),
        ('files."checks.json/x" = "a"', "clashes"),
        ('files = { "a/b" = "a", a = "a" }', "clashes"),
        ('files."nul.txt" = "a"', "a device on Windows"),
        ('files.labels.txt = "a"', 'put the name in quotes: "labels.txt"'),
        ('parts.a = { steps = ["slim"] }', "either `source` or `member`"),
        ('parts.a.source.path = "a.onnx"', "nothing uses the model's source"),
        ('parts.a.member = "a.onnx"\ntargets.onnx.parts.b = {}', 'unknown part "b"'),
        ('parts."a/b".member = "a.onnx"', "unsafe as a folder"),
    ],
)
@pytest.mark.slow
def test_bad_names_are_refused_before_any_work(zoo, line, words):
    zoo.manifest(f'[models.m]\nsource = {{ path = "m.onnx" }}\n{line}')
    refused = zoo.fails()
    assert refused.returncode == 3 and words in refused.output


@pytest.mark.parametrize("kind", ["folder", "archive", "url"])
@pytest.mark.slow
def test_add_writes_the_parts_of_an_archive_or_a_folder(zoo, server, kind):
    zoo.write("export/tokenizer.json:Zone.Identifier", "[ZoneTransfer]")
    packed = export(zoo)
    zoo.write("export.zip", packed)
    zoo.manifest("")
    word = {"folder": "export", "archive": "export.zip", "url": server.serve("/export.zip", packed)}[kind]
    added = zoo.zoomake("add", word, "--backend", "ax650")
    assert 'files = { "tokenizer.json" = { member = "tokenizer.json" } }' in added.stdout
    zoo.doit(env={"ZOOMAKE_OFFLINE": "1"})
    assert {"decoder.onnx", "encoder_model.onnx"} < set(os.listdir(zoo.root / "dist/export/ax650"))


@pytest.mark.slow
def test_pin_pins_the_parts_and_the_side_files(zoo, server):
    zoo.manifest(f"""
        [models.m]
        parts.a.source = {{ url = "{server.serve("/a.onnx", dense_model().SerializeToString())}" }}
        files."a.json" = {{ url = "{server.serve("/a.json", b"{}")}" }}  # kept
    """)
    zoo.zoomake("pin", "m")
    assert "# kept" in (zoo.root / "models.toml").read_text()
    assert "warning" not in zoo.doit(env={"ZOOMAKE_OFFLINE": "1"}).output
    assert (zoo.root / "dist/m/onnx/a.json").read_bytes() == b"{}"
