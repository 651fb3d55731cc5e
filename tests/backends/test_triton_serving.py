"""Artifacts that a build made, deployed by their own lines, and loaded and queried in a real Triton server."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.backends.triton_server import MISLEADING, deploy, misleading, serving
from tests.models import parse
from tests.oracle import run
from tests.zoo import Zoo

pytestmark = pytest.mark.slow

MANIFEST = """
    [models.newest]
    source.path = "newest.onnx"
    steps = [{ use = "set_opset", version = 26, ir_version = 13 }]
    targets.triton.options.max_batch_size = 8
    targets.named = { backend = "triton", options.name = "chosen" }
    targets.plain.backend = "triton"

    [models.pair]
    parts = { encoder.source.path = "vague.onnx", decoder.source.path = "view.onnx" }
    files = { "vocab.txt" = "vocab.txt", "encoder/tokenizer/vocab.txt" = "vocab.txt" }
    targets.triton.parts.decoder.options.max_batch_size = 8
"""
X = np.random.default_rng(0).standard_normal((3, 8), np.float32)


def newest():
    body = 'y = Neg(x)  top = Einsum<equation = "nk->n">(x)'
    return parse(f"g (float[n, 8] x) => (float[n, 8] y, float[n] top) {{ {body} }}", opset=28, ir=14)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    zoo = Zoo(tmp_path_factory.mktemp("triton") / "zoo")
    zoo.save("newest.onnx", newest())
    for name in MISLEADING:
        zoo.save(f"{name}.onnx", misleading(name))
    (zoo.root / "vocab.txt").write_text("a\n")
    single = [f'[models.{name}]\nsource.path = "{name}.onnx"\ntargets.triton = {{}}\n' for name in MISLEADING]
    zoo.manifest(MANIFEST + "".join(single))
    zoo.doit()
    return zoo


@pytest.fixture(scope="module")
def repository(built):
    repository = built.root.parent / "served"
    for path in built.root.glob("dist/*/*/artifact.json"):
        record = built.json(path)
        for each in record.get("parts", {"": record}).values():
            deploy(each["deploy"], path.parent, repository)
    return repository


@pytest.fixture(scope="module")
def triton(repository):
    with serving(repository, repository.with_suffix(".log")) as running:
        yield running


def test_every_target_and_part_is_deployed_to_a_folder_of_its_own(repository):
    names = {"newest", "chosen", "newest-plain", "pair-encoder", "pair-decoder", *MISLEADING}
    assert {folder.name for folder in repository.iterdir()} == names


@pytest.mark.parametrize("name", MISLEADING)
def test_a_model_whose_declared_outputs_mislead_is_served(triton, name):
    np.testing.assert_allclose(triton.infer(name, X)["y"], run(misleading(name), {"x": X})["y"], atol=1e-6)


@pytest.mark.parametrize("name", ["newest", "chosen", "newest-plain"])
def test_the_cure_for_a_model_that_is_too_new_makes_it_load(triton, name):
    answer = triton.infer(name, X)
    np.testing.assert_allclose(answer["y"], -X)
    np.testing.assert_allclose(answer["top"].ravel(), X.sum(axis=1), atol=1e-6)


def test_requests_pass_through_the_batcher_and_each_gets_its_own_answer(triton):
    assert "dynamic_batching" in triton.get("models/newest/config").json()
    rows = [X[:1] + number for number in range(32)]
    with ThreadPoolExecutor(8) as clients:
        answers = list(clients.map(lambda row: triton.infer("newest", row)["y"], rows))
    np.testing.assert_allclose(answers, np.negative(rows))
    with pytest.raises(ValueError, match="batch-size must be <= 8"):
        triton.infer("newest", np.zeros((9, 8)))


def test_the_parts_of_a_model_and_their_side_files_make_a_model_repository(built, tmp_path):
    files = built.json("dist/pair/triton/artifact.json")["files"]
    own = {f"{part}/{file}" for part in ("decoder", "encoder") for file in ("1/model.onnx", "config.pbtxt")}
    assert set(files) == own | {"vocab.txt", "encoder/tokenizer/vocab.txt"}
    with serving(built.root / "dist/pair/triton", tmp_path / "log") as triton:
        sizes = [triton.get(f"models/{part}/config").json()["max_batch_size"] for part in ("encoder", "decoder")]
        assert sizes == [0, 8]
        np.testing.assert_allclose(triton.infer("encoder", X)["y"], X.clip(0))
        np.testing.assert_allclose(triton.infer("decoder", X)["y"], X.reshape(3, 2, 4))


def test_a_side_folder_that_would_stop_the_server_stops_the_build(zoo):
    zoo.save("m.onnx", misleading("vague"))
    zoo.manifest("""
        [models.m]
        parts = { a.source.path = "m.onnx", b.source.path = "m.onnx" }
        files = { "tokenizer/vocab.txt" = "m.onnx" }
        targets.triton = {}
    """)
    assert '"a/tokenizer/vocab.txt"' in zoo.fails().output
    assert not (zoo.root / "dist/m/triton").exists()
