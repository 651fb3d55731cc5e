"""dist/index.html, from real builds, as a browser shows it."""

import json

import pytest

from pipeline.report.overview import arrange
from pipeline.report.page import render_page
from tests.models import dense_model
from tests.real_models import SAMPLES
from tests.report.browser import probe
from tests.zoo import Zoo

HOSTILE = "<script>document.title = 'taken'</script><img src=x onerror=\"document.title = 'taken'\">"
MANIFEST = f"""
[models.aardvark]
source = {{ path = "m.onnx" }}
license = {json.dumps(HOSTILE)}
steps = [{{ use = "rename", names = {{ y = {json.dumps(HOSTILE)} }} }}]
targets.onnxruntime = {{}}
targets.fixed = {{ backend = "onnx", steps = [{{ use = "set_input_shapes", dims = {{ batch = 3 }} }}] }}

[models.depth]
source = {{ path = "depth.onnxtxt" }}
targets.ax637.steps = ["fold_log_exp"]

[models.zebra]
source = {{ path = "m.onnx" }}
steps = [{{ use = "set_outputs", outputs = ["h"] }}]
"""


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """Three models, of which the last broke after its first build."""
    zoo = Zoo(tmp_path_factory.mktemp("zoo"))
    zoo.save("m.onnx", dense_model())
    zoo.write("depth.onnxtxt", (SAMPLES / "depth.onnxtxt").read_bytes())
    zoo.manifest(MANIFEST)
    zoo.doit()
    zoo.edit("models.toml", '["h"]', '["<b>missing"]')
    zoo.fails("--continue")
    return zoo


@pytest.mark.slow
def test_the_page_shows_failures_first_then_verdicts_chains_and_details(built):
    seen = probe(
        built.root / "dist/index.html",
        """all('#grid a[href="#depth/ax637"]')[0].click();
        await new Promise((resolve) => setTimeout(resolve, 100));
        return {
          headings: texts("h2"), failure: texts(".failure")[0], columns: texts("#grid thead th"),
          grid: all("#grid tbody tr").map((row) => [...row.cells].map((cell) => cell.textContent.trim())),
          chain: texts("#aardvark .box > b"), step: texts("#depth .step")[0],
          opened: all(".product[open]").map((e) => e.id), details: texts(".product[open]")[0],
          links: all(".product a").map((a) => a.getAttribute("href")),
        };""",
    )
    assert seen["headings"] == ["Failures", "Verdicts", "Models"]
    assert "step:zebra:1-set_outputs" in seen["failure"] and '"<b>missing"' in seen["failure"]
    assert seen["columns"] == ["Model", "ax637", "fixed", "onnx", "onnxruntime"]
    assert seen["grid"] == [
        ["zebra", "", "", "failed", ""],
        ["aardvark", "", "identical · rules-only", "", "identical · ran"],
        ["depth", "close · rules-only", "", "", ""],
    ]
    assert seen["chain"] == ["source", "rename", "onnxruntime", "set_input_shapes", "fixed"]
    assert "-1 Log" in seen["step"] and "rewrote Log" in seen["step"]
    assert seen["opened"] == ["depth/ax637"]
    (output,) = built.json("dist/depth/ax637/checks.json")["equivalence"]["outputs"]
    for fact in ("float32 [1, 3, 8, 8]", f"{output['tolerance']:.3g}", "pulsar2 build"):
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
def test_a_thousand_models_keep_a_narrow_grid_and_can_be_filtered(built, tmp_path):
    entry, checks = built.json("dist/index.json")["artifacts"][0], built.json("dist/aardvark/fixed/checks.json")
    entries = [entry | {"model": f"m{number}", "target": f"t{number % 50}"} for number in range(1000)]
    (tmp_path / "index.html").write_bytes(render_page(arrange(entries, {entry["path"]: checks}, [])))
    seen = probe(
        tmp_path / "index.html",
        """const rows = texts("#grid tbody th").length, filter = all("#filter")[0];
        filter.value = "M777 identical";
        filter.dispatchEvent(new Event("input"));
        const columns = all("#grid thead th").length;
        return [rows, columns, texts("#grid tbody th"), texts("#grid .chip"), texts(".model h3")];""",
    )
    assert seen == [1000, 9, ["m777"], ["t27: identical · rules-only"], ["m777"]]


@pytest.mark.parametrize("content", ["", "[]", '{"files": {}, "steps": 3}', '{"files": {"model.onnx": NaN}}'])
def test_a_spoilt_document_of_another_model_does_not_stop_a_build(zoo, content):
    zoo.save("m.onnx", dense_model())
    zoo.manifest("".join(f'[models.{name}]\nsource = {{ path = "m.onnx" }}\nverify = false\n' for name in "abc"))
    zoo.doit()
    zoo.write("dist/b/onnx/artifact.json", content)
    zoo.write("dist/c/onnx/checks.json", content)
    zoo.doit("build:a")
    assert {a["model"]: a["stale"] for a in zoo.json("dist/index.json")["artifacts"]} == {"a": False, "c": True}
