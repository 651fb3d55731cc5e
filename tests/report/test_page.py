"""dist/index.html, from real builds, as a browser shows it."""

import json

import numpy as np
import pytest

from pipeline.artifact.checks import Checks
from pipeline.report.overview import arrange
from pipeline.report.page import render_page
from tests.models import dense_model
from tests.real_models import SAMPLES
from tests.report.browser import probe
from tests.zoo import Zoo

HOSTILE = "<script>document.title = 'taken'</script><img src=x onerror=\"document.title = 'taken'\">"
GATE = '{ inputs = "samples.npz", metric = "cosine", min = 0.99 }'
MEASURED = {"metric": "cosine", "samples": 9, "source": 1.0, "artifact": 0.9, "passed": True, "runtime": "onnxruntime"}
NEGATE = """
    import onnx
    from pipeline import step

    @step(changes="results")
    def negate(model: onnx.ModelProto):
        model.graph.node[-1].output[0] = "positive"
        model.graph.node.append(onnx.helper.make_node("Neg", ["positive"], ["y"]))
"""
MANIFEST = f"""
zoo.plugins = ["steps.py"]

[models.aardvark]
source = {{ path = "m.onnx" }}
license = {json.dumps(HOSTILE)}
steps = [{{ use = "rename", names = {{ y = {json.dumps(HOSTILE)} }} }}]
targets.onnxruntime = {{}}
targets.fixed = {{ backend = "onnx", steps = [{{ use = "set_input_shapes", dims = {{ batch = 3 }} }}] }}

[models.depth]
source = {{ path = "depth.onnxtxt" }}
targets.ax637.steps = ["fold_log_exp"]

[models.scores]
source = {{ path = "m.onnx" }}
targets.half = {{ backend = "onnx", steps = ["to_fp16"], accuracy = {GATE} }}
targets.rounded = {{ backend = "onnx", steps = ["to_fp16"] }}
targets.trusted = {{ backend = "onnx", verify = false }}
targets.wrecked = {{ backend = "onnx", steps = ["negate"], accuracy = {GATE} }}

[models.zebra]
source = {{ path = "m.onnx" }}
steps = [{{ use = "set_outputs", outputs = ["h"] }}]
"""


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """One model misses its gate, and the last one broke after its first build."""
    zoo = Zoo(tmp_path_factory.mktemp("zoo"))
    zoo.save("m.onnx", dense_model())
    zoo.write("depth.onnxtxt", (SAMPLES / "depth.onnxtxt").read_bytes())
    zoo.write("steps.py", NEGATE)
    width = dense_model().graph.input[0].type.tensor_type.shape.dim[1].dim_value
    np.savez(zoo.root / "samples.npz", np.random.default_rng(0).random((16, width), np.float32))
    zoo.manifest(MANIFEST)
    zoo.fails("--continue")
    zoo.edit("models.toml", '["h"]', '["<b>missing"]')
    zoo.fails("--continue")
    return zoo


@pytest.mark.slow
def test_the_page_opens_with_what_needs_attention_and_folds_the_rest(built):
    seen = probe(
        built.root / "dist/index.html",
        """const lines = texts(".attention .line"), folded = texts(".attention .fold");
        all(".attention details").forEach((e) => e.open = true);
        return {
          headings: texts("h2"), lines, folded, unfolded: texts(".attention .fold").join(" "),
          totals: texts(".totals")[0], models: texts(".model h3"),
        };""",
    )
    assert seen["headings"][:2] == ["Needs attention", "Models"]
    assert [line.split()[0] for line in seen["lines"]] == ["zebra/onnx", "scores/wrecked", "depth/ax637"]
    assert "calibration" in seen["lines"][2]
    assert '"<b>missing"' in seen["lines"][0] and "must reach 0.99" in seen["lines"][1]
    assert not seen["folded"] and "step:zebra:1-set_outputs" in seen["unfolded"]
    assert "1 not checked 5 verified (2 by proof, 2 by a run, 1 by accuracy)" in seen["totals"]
    assert "1 of them also ran in the backend's own runtime" in seen["totals"]
    assert seen["models"] == ["scores", "zebra", "aardvark", "depth"]


@pytest.mark.slow
def test_a_model_has_a_table_and_a_chart_and_a_row_opens(built):
    seen = probe(
        built.root / "dist/index.html",
        """page.location.hash = "depth/ax637";
        await new Promise((resolve) => setTimeout(resolve, 100));
        const content = (selector) => all(selector).map((e) => e.textContent.trim());
        return {
          rows: all("#scores .variant").map((e) => [...e.rows[0].cells].map((cell) => cell.textContent.trim())),
          points: all("#scores figure:nth-child(-n + 2) svg g").map((e) => [e.classList[0], e.firstChild.textContent]),
          opened: all(".variant:has([open])").map((e) => e.id), details: content("#depth .more")[0],
          links: all(".more .names a").map((a) => a.getAttribute("href")),
        };""",
    )
    assert [(row[0], row[-2].split("  ")[0]) for row in seen["rows"]] == [
        ("half", "verified by accuracy close"),
        ("rounded", "verified by a run close"),
        ("trusted", "not checked"),
        ("wrecked", "missed accuracy"),
    ]
    assert [(state, text.split(":")[0]) for state, text in seen["points"]] == [
        ("verified", "half"),  # by time, which a target that failed does not have
        ("verified", "half"),
        ("missed", "wrecked"),
    ]
    assert seen["opened"] == ["depth/ax637"]
    (output,) = built.json("dist/depth/ax637/checks.json")["equivalence"]["outputs"]
    for fact in ("-1 Log", "rewrote Log", "float32 [1, 3, 8, 8]", f"{output['tolerance']:.3g}", "pulsar2 build"):
        assert fact in seen["details"]
    assert seen["links"] and all((built.root / "dist" / link).is_file() for link in seen["links"])


@pytest.mark.slow
def test_names_stay_text_and_nothing_is_fetched(built):
    seen = probe(
        built.root / "dist/index.html",
        """return {
          title: page.title, scripts: all("script").length, fetching: all("[src], link").length,
          names: all("#aardvark td code").map((e) => e.textContent),
        };""",
    )
    assert seen | {"names": None} == {"title": "Model zoo", "scripts": 1, "fetching": 0, "names": None}
    assert HOSTILE in seen["names"]


@pytest.mark.slow
def test_a_thousand_models_take_a_line_each_and_can_be_filtered(built, tmp_path):
    entry, checks = built.json("dist/index.json")["artifacts"][0], built.json("dist/aardvark/fixed/checks.json")
    entries = [entry | {"model": f"m{number}", "target": f"t{number % 50}"} for number in range(1000)]
    (tmp_path / "index.html").write_bytes(render_page(arrange(entries, {entry["path"]: Checks.of(checks)}, [])))
    seen = probe(
        tmp_path / "index.html",
        """const before = [all(".model").length, all(".model[open]").length], filter = all("header input")[0];
        filter.value = "M777 identical";
        filter.dispatchEvent(new Event("input"));
        return [...before, all(".model:not([hidden])").map((e) => [e.id, e.open])];""",
    )
    assert seen == [1000, 0, [["m777", True]]]


def test_the_index_says_how_each_artifact_was_verified(built):
    entries = built.json("dist/index.json")["artifacts"]
    assert {entry["path"]: entry.get("verified_by") for entry in entries if not entry["stale"]} == {
        "aardvark/fixed": "proof",
        "aardvark/onnxruntime": "proof",
        "depth/ax637": "run",
        "scores/half": "accuracy",
        "scores/rounded": "run",
        "scores/trusted": None,
    }


@pytest.mark.parametrize(
    "checks",
    [
        {"equivalence": {"verdict": "unverified"}, "accuracy": MEASURED | {"min": 0.5}},
        {"equivalence": {"verdict": "skipped"}, "accuracy": MEASURED},
        {"equivalence": {"verdict": "identical", "not_run": ['EfficientNMS_TRT "nms"']}},
        {"parts": {"a": {"equivalence": {"verdict": "identical"}}, "b": {"equivalence": {"verdict": "skipped"}}}},
        {},
    ],
)
def test_only_what_was_verified_in_full_counts_as_verified(checks):
    assert not Checks.of(checks).verified_by


@pytest.mark.parametrize("content", ["", "[]", '{"files": {}, "steps": 3}', '{"files": {"model.onnx": NaN}}'])
@pytest.mark.slow
def test_a_spoilt_document_of_another_model_does_not_stop_a_build(zoo, content):
    zoo.save("m.onnx", dense_model())
    zoo.manifest("".join(f'[models.{name}]\nsource = {{ path = "m.onnx" }}\nverify = false\n' for name in "abc"))
    zoo.doit()
    zoo.write("dist/b/onnx/artifact.json", content)
    zoo.write("dist/c/onnx/checks.json", content)
    zoo.doit("build:a")
    assert {a["model"]: a["stale"] for a in zoo.json("dist/index.json")["artifacts"]} == {"a": False, "c": True}
