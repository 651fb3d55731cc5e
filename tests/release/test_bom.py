"""A release's bill of materials."""

import json

import numpy as np
import pytest

from tests.helpers import sha256
from tests.keys import bom_errors
from tests.models import dense_model
from tests.small_zoos import checkout, contents

MANIFEST = """
[models.scored]
source = {{ hf = "owner/name", file = "m.onnx", revision = "{revision}", sha256 = "{sha256}" }}
license = "apache-2.0"
steps = [{{ use = "rename", names = {{ y = "out" }} }}]
targets.onnxruntime.accuracy = {{ inputs = "samples.npz", metric = "cosine", min = 0.99 }}

[models.pair]
license = "Our own <terms>"
parts.near = {{ source = {{ path = "m.onnx" }} }}
parts.far = {{ source = {{ url = "{url}", sha256 = "{sha256}" }}, steps = ["to_fp16"] }}
"""


@pytest.mark.slow
def test_it_is_valid_true_and_the_same_from_any_build(zoo, server, tmp_path):
    model, revision = dense_model(1), "a" * 40
    data, width = model.SerializeToString(), model.graph.input[0].type.tensor_type.shape.dim[-1].dim_value
    zoo.save("m.onnx", model)
    np.savez(zoo.root / "samples.npz", x=np.random.default_rng(0).standard_normal((16, width), np.float32))
    server.serve(f"/owner/name/resolve/{revision}/m.onnx", data)
    zoo.manifest(MANIFEST.format(revision=revision, sha256=sha256(data), url=server.serve("/far.onnx", data)))
    for each, release in ((zoo, "release"), (checkout(zoo, "other"), "again")):
        each.doit(env={"HF_ENDPOINT": server.address})
        each.zoomake("publish", tmp_path / release, env={"HF_ENDPOINT": server.address})
    written = (tmp_path / "release/bom.cdx.json").read_bytes()
    assert written == (tmp_path / "again/bom.cdx.json").read_bytes() and bom_errors(tmp_path / "release") is None
    assert json.loads((tmp_path / "release/index.json").read_bytes())["bom_sha256"] == sha256(written)

    bom = json.loads(written)
    components = {component["bom-ref"]: component for component in bom["components"]}
    scored, pair = components["scored/onnxruntime"], components["pair/onnx"]
    files = {
        name: sha256(data) for name, data in contents(zoo.root / "dist/pair/onnx").items() if name != "checks.json"
    }
    assert {file["name"]: file["hashes"][0]["content"] for file in pair["components"]} == files
    assert scored["licenses"] == [{"expression": "Apache-2.0"}]
    assert pair["licenses"] == [{"license": {"name": "Our own <terms>"}}]
    [source] = scored["pedigree"]["ancestors"]
    assert (source["purl"], source["hashes"][0]["content"]) == (f"pkg:huggingface/owner/name@{revision}", sha256(data))
    assert [source["name"] for source in pair["pedigree"]["ancestors"]] == ["near", "far"]
    assert (
        json.loads({fact["name"]: fact["value"] for fact in pair["properties"]}["zoomake:step:far:1"])["use"]
        == "to_fp16"
    )
    metric = scored["modelCard"]["quantitativeAnalysis"]["performanceMetrics"][0]
    assert (metric["type"], float(metric["value"])) == ("cosine", pytest.approx(1))
    tools = {components[name]["name"]: components[name]["version"] for name in bom["dependencies"][0]["dependsOn"]}
    assert tools["numpy"] == np.__version__
