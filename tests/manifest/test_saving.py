"""However a manifest was saved or typed, the real doit builds the same."""

import codecs
import sys

import pytest

from tests.helpers import sha256
from tests.manifest.manifests import model_with
from tests.models import dense_model
from tests.server import Server
from tests.zoo import Zoo

MODEL = dense_model().SerializeToString()
SHA256 = sha256(MODEL)
CLEAN = f"""\
# Modèles
[models.remote]
source = {{ url = "URL", sha256 = "{SHA256}" }}
license = "© Zoé"
verify = false

[models.local]
source = {{ path = "my models/modèle 1.onnx" }}
steps = [{{ use = "set_metadata", values = {{ note = '''two
lines''' }} }}]
verify = false
targets.t = {{ backend = "onnxruntime" }}
"""
TYPINGS = [
    ('{ url = "URL", ', '{\n  url = "URL", # the address\n  '),
    ('"onnxruntime" }', '"onnxruntime",\n}'),
    (SHA256, f"sha256:{SHA256.upper()}"),
    ('"URL"', '"  URL "'),
    ('"onnxruntime"', '"ONNXRuntime"'),
    ('"my models/modèle 1.onnx"', r"'.\my models\modèle 1.onnx'"),
]
SAVINGS = {
    "BOM": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "UTF-16 and CRLF": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 BE": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "UTF-16 unmarked": lambda text: text.encode("utf-16-le"),
    "UTF-32": lambda text: text.encode("utf-32"),
}


@pytest.fixture(scope="module")
def url():
    with Server() as server:
        yield server.serve("/m.onnx", MODEL)


def zoo_in(folder, manifest):
    zoo = Zoo(folder)
    zoo.write("my models/modèle 1.onnx", MODEL)
    zoo.manifest(manifest)
    return zoo


@pytest.fixture(scope="module")
def built(tmp_path_factory, url):
    zoo = zoo_in(tmp_path_factory.mktemp("clean"), CLEAN.replace("URL", url))
    zoo.doit()
    return zoo


@pytest.mark.parametrize("save", SAVINGS.values(), ids=SAVINGS)
@pytest.mark.slow
def test_saving_it_another_way_leaves_nothing_to_do(built, url, save):
    built.manifest(save(CLEAN.replace("URL", url)))
    assert built.doit().did_nothing


def test_typed_and_saved_another_way_it_builds_the_same_bytes(built, url, tmp_path):
    text = CLEAN
    for clean, typed in TYPINGS:
        assert clean in text
        text = text.replace(clean, typed)
    zoo = zoo_in(tmp_path / "Zoé's zoo (copy 2) 模型", SAVINGS["UTF-16 and CRLF"](text.replace("URL", url)))
    zoo.doit()
    assert zoo.sums() == built.sums()
    assert len(zoo.sums().splitlines()) == 4


def test_accents_spaces_and_braces_work_in_every_name_with_all_checks_on(tmp_path):
    name, target = "modèle 100% {v1.5} [a]", "côté b"
    zoo = Zoo(tmp_path / "Zoé's zoo 模型")
    zoo.write("mes modèles/réseau.ONNX", MODEL)
    zoo.write("mes outils/copié.py", "import shutil, sys\nshutil.copyfile(*sys.argv[1:])")
    zoo.manifest(rf"""
        [models."{name}"]
        source.path = 'mes modèles\réseau.ONNX'
        tags = ["été"]
        steps = [{{ use = "command", run = ['{sys.executable}', 'mes outils\copié.py', "{{input}}", "{{output}}"] }}]
        targets."{target}" = {{ backend = "onnxruntime", external_data = true }}
    """)
    zoo.doit("tag:été")
    assert zoo.json(f"dist/{name}/{target}/checks.json")["equivalence"]["verdict"] == "identical"
    assert zoo.doit(f"build:{name}:{target}").did_nothing


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere file names do not depend on the locale")
@pytest.mark.parametrize(
    ("folder", "text"),
    [("é", model_with()), ("e", model_with(name='"é"')), ("e", model_with(source='{ path = "é.onnx" }'))],
    ids=["folder", "name", "path"],
)
def test_a_locale_without_accents_is_named_as_the_cause(tmp_path, folder, text):
    zoo = Zoo(tmp_path / folder)
    zoo.manifest(text)
    assert "PYTHONUTF8=1" in zoo.fails(env={"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}).stderr


def test_a_run_with_nothing_to_do_imports_no_heavy_library(built, url):
    built.manifest(CLEAN.replace("URL", url))
    run = built.doit(env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert "pipeline.manifest.load" in run.imported
    assert not run.imported & {"onnx", "numpy", "requests"}
