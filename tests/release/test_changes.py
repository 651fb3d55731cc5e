import copy
import json

import pytest

from pipeline.artifact.index import by_name, parse_index
from pipeline.cli.changes import markdown
from pipeline.errors import BuildError
from pipeline.release.changes import compare_indexes
from pipeline.release.index_reader import read_index
from tests.models import dense_model
from tests.small_zoos import BREAK_SECOND, write_pair

A, B = "a" * 64, "b" * 64
ENTRY = {
    "model": "m",
    "target": "t",
    "files": {"artifact.json": A, "model.onnx": A},
    "source": {"path": "m.onnx", "sha256": A},
    "steps": [{"use": use, "parameters": {}, "sha256": A} for use in ("to_fp32", "mine", "slim")],
    "libraries": {"onnx": "1.0"},
    "inputs": [{"name": "x", "type": "float32", "shape": ["batch", None]}, {"name": "k", "type": "int64", "shape": []}],
    "verdicts": {"backend": "ran"},
}


def index_of(*entries, **rest):
    return parse_index(json.dumps({"format": 1, "artifacts": entries, **rest}).encode(), "index.json")


def change(edit, files=("artifact.json", "model.onnx")):
    new = copy.deepcopy(ENTRY)
    new["files"] |= dict.fromkeys(files, B)
    edit(new)
    (row,) = compare_indexes(index_of(ENTRY), index_of(new)).changed
    return row


@pytest.mark.slow
def test_two_real_builds_are_told_apart(zoo):
    third = '[models.%s]\nsource = { path = "first.onnx" }\nverify = false\n[models.second]'
    write_pair(zoo).edit("models.toml", "[models.second]", third % "old")
    zoo.doit()
    zoo.write("monday.json", (zoo.root / "dist/index.json").read_text().encode("utf-16"))  # as PowerShell saves it
    size = (zoo.root / "dist/first/onnx/model.onnx").stat().st_size
    zoo.edit("models.toml", "models.old", "models.new")
    zoo.edit("models.toml", '"out" } }', '"out" } }, { use = "duplicate_output", output = "out" }')
    zoo.edit(*BREAK_SECOND)
    zoo.zoomake("gc")
    zoo.fails("--continue")
    grown = (zoo.root / "dist/first/onnx/model.onnx").stat().st_size - size
    lines = list(filter(None, zoo.zoomake("changes", "monday.json").stdout.splitlines()))
    assert lines.pop(3).startswith("- **second/onnx**: in `step:second:1-duplicate_output`: unknown ")
    assert lines.pop(6).endswith(f"(+{grown} bytes)")
    assert lines == [
        "## Artifacts",
        "1 failed, 1 stale, 1 changed, 1 added, 1 removed; 0 unchanged.",
        "### Failed",
        "### Stale",
        "- **second/onnx**: step:second:1-duplicate_output failed",
        "### Changed",
        "  - why: step 2 (duplicate_output) was added",
        '  - output "out_identity" was added: float32[batch, 32]',
        "  - operators: Identity 0 to 1",
        "### Added",
        "- **new/onnx**: onnx, 4.2 kB",
        "### Removed",
        "- **old/onnx**: onnx, 4.2 kB",
    ]
    zoo.write("tuesday/index.json", (zoo.root / "dist/index.json").read_bytes())
    zoo.save("first.onnx", dense_model(3))
    zoo.doit("build:first")
    (row,) = json.loads(zoo.zoomake("changes", "tuesday", "dist", "--json").stdout)["changed"]
    assert len(row["why"]) == 1 and row["why"][0].startswith("the source's sha256 changed from ")


@pytest.mark.parametrize(
    ("edit", "why"),
    [
        (lambda new: new["steps"].pop(0), "step 1 (to_fp32) was removed"),
        (lambda new: new["steps"][1]["parameters"].update(n=2), "parameter n of step 2 (mine) was added: 2"),
        (lambda new: new["steps"][1].update(sha256=B), "step 2 (mine) gave other bytes from the same input"),
        (lambda new: new["libraries"].update(onnx="2.0"), "library onnx changed from 1.0 to 2.0"),
        (lambda new: new.update(options={"fp16": True}), "option fp16 was added: true"),
        (lambda new: None, "artifact.json, model.onnx came out otherwise from the same steps"),
    ],
)
def test_each_cause_is_named_alone(edit, why):
    (found,) = change(edit)["why"]
    assert found.startswith(why)


def test_a_change_that_spares_the_model_says_so():
    assert (
        "the model's files are the same" in change(lambda new: new.update(license="MIT"), ["artifact.json"])["why"][1]
    )
    row = change(lambda new: new["verdicts"].update(backend="rules-only"), [])
    assert row["differences"] == ["the backend verdict changed from ran to rules-only"]


def test_types_shapes_and_order_are_differences():
    assert change(lambda new: new["inputs"][0].update(type="float16", shape=[1, 2]))["differences"] == [
        'input "x" changed from float32[batch, ?] to float16[1, 2]'
    ]
    assert change(lambda new: new["inputs"].reverse())["differences"] == [
        "the order of the inputs changed from x, k to k, x"
    ]


def test_names_stay_text():
    reason = "<img src=x> [a](https://b) `c` *d* _e_ f_g\n# h\x1b[0m &lt;"
    failure = {"model": "**m", "target": "t", "task": "`<b>", "reason": reason}
    assert markdown(compare_indexes(index_of(), index_of(failures=[failure]))).splitlines()[-1] == (
        r"- **\*\*m/t**: in \`&lt;b&gt;: &lt;img src=x&gt; [a]\(https\://b) \`c\` \*d\* \_e\_ f_g # h [0m &amp;lt;"
    )


@pytest.mark.parametrize("junk", [None, 5, -1, 1.5, 10**400, "text", [], [5], [None], {}, {"a": [{}]}], ids=type)
def test_junk_in_any_field_is_refused_by_name_or_survived(junk):
    for key in [*ENTRY, "bytes", "operators", "opsets", "stale", "stale_reason", "backend", "outputs"]:
        try:
            odd = index_of(ENTRY | {"files": {"model.onnx": B}} | {key: junk})
        except BuildError as error:
            assert f"artifacts[0].{key}" in error.what
        else:
            assert "**m/t**" in markdown(compare_indexes(index_of(ENTRY), odd))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "no index of zoomake's"),
        (b"<html>\xff", "no index of zoomake's"),
        (b"[" * 100_000, "no index of zoomake's"),
        (b'{"format": 1, "tasks": []}', 'no "artifacts"'),
        (b'{"format": 2, "artifacts": 0}', "upgrade zoomake"),
        (b'{"format": 1, "artifacts": [{"model": "..", "target": "t"}]}', "model is malformed"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_is_no_index_is_refused(content, message):
    with pytest.raises(BuildError, match=message):
        parse_index(content, "index.json")


def test_an_index_is_read_from_the_web(server):
    url = server.serve("/zoo/monday.json", json.dumps({"format": 1, "artifacts": [ENTRY]}).encode())
    assert list(by_name(read_index(f"{url}?token=hunter2")["artifacts"])) == ["m/t"]
    with pytest.raises(BuildError, match="there is no index") as refusal:
        read_index(f"{server.address}/zoo?token=hunter2")
    assert "hunter2" not in str(refusal.value)


def test_a_change_of_accuracy_is_told_even_if_the_files_are_the_same():
    record = {"metric": "top1", "samples": 600, "source": 0.995, "artifact": 0.99, "passed": True, "runtime": "r"}
    old, new = (ENTRY | {"accuracy": record | {"artifact": score}} for score in (0.995, 0.99))
    (row,) = compare_indexes(index_of(old), index_of(new)).changed
    assert [each["artifact"] for each in row["accuracy"]] == [0.995, 0.99]
    (difference,) = row["differences"]
    assert "top1 0.9950 (source 0.9950) on 600 samples" in difference and "top1 0.9900" in difference
    assert "0.9900" in markdown(compare_indexes(index_of(), index_of(new)))
    assert not compare_indexes(index_of(ENTRY | {"accuracy": {"metric": 3}}), index_of(ENTRY)).changed


def test_a_change_in_a_gate_across_parts_is_told():
    record = {"metric": "wer", "samples": 40, "source": 0.1, "artifact": 0.1, "passed": True, "runtime": "r"}
    old, new = (ENTRY | {"parts": {"a": {}, "b": {}}, "accuracy": record | {"artifact": wer}} for wer in (0.1, 0.12))
    (row,) = compare_indexes(index_of(old), index_of(new)).changed
    (difference,) = row["differences"]
    assert difference.startswith("the accuracy changed from wer 0.1000") and "to wer 0.1200" in difference
