"""Model files through the real doit: what is read, what lies in build/, and what is written."""

import shutil

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from tests.models import dense_model, parse
from tests.onnx_io.model_files import UNKNOWN_FIELDS, every_tensor, loaded, save_external
from tests.oracle import run
from tests.real_models import corpus
from tests.sources.payloads import PAGE, POINTER
from tests.zoo import Zoo

STEPS = """steps = [
    { use = "rename", names = { y = "z" } },
    { use = "command", run = ["python", "same.py", "{input}", "{output}"] },
    "double",
]"""
PLUGIN = '''
import onnx_graphsurgeon as gs
from pipeline import step

@step(changes="results")
def double(graph: gs.Graph) -> None:
    """Double the weight w."""
    graph.tensors()["w"].values = graph.tensors()["w"].values * 2
'''


def weights_everywhere():
    """With a large tensor as an initializer, in a Constant node, and as both in a subgraph."""
    model = parse("""g (float[64, 64] x, bool flag) => (float[64, 64] y) {
        c = Constant<value = float {0}>()
        a = Mul(x, w)
        b = Add(a, c)
        y = If(flag) <
            then_branch = yes () => (float[64, 64] t) { k = Constant<value = float {0}>()  t = Add(b, k) },
            else_branch = no () => (float[64, 64] e) { e = Sub(b, v) }
        >
    }""")
    w, c, k, v = (
        numpy_helper.from_array(np.random.default_rng(seed).random((64, 64), np.float32), name)
        for seed, name in enumerate("wckv")
    )
    yes, no = (attribute.g for attribute in model.graph.node[-1].attribute)
    model.graph.initializer.append(w)
    model.graph.node[0].attribute[0].t.CopyFrom(c)
    yes.node[0].attribute[0].t.CopyFrom(k)
    no.initializer.append(v)
    return model


def declare(zoo, files, more="verify = false"):
    zoo.manifest("".join(f"[models.'{file}']\nsource.path = '{file}'\n{more}\n" for file in files))


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    zoo = Zoo(tmp_path_factory.mktemp("zoo"))
    zoo.save("single.onnx", weights_everywhere())
    save_external(weights_everywhere(), zoo.root, lambda index: f"weights/{index % 2}")
    zoo.write("steps.py", PLUGIN)
    zoo.write("same.py", "import shutil, sys\nshutil.copy(*sys.argv[1:])")
    targets = f"""
        targets.onnx = {{}}
        targets.split = {{ backend = "onnxruntime", external_data = true }}
        targets.edited = {{ backend = "onnx", {STEPS} }}"""
    declare(zoo, ["single.onnx", "m.onnx"], targets)
    zoo.manifest((zoo.root / "models.toml").read_bytes() + b'[zoo]\nplugins = ["steps.py"]')
    zoo.doit()
    return zoo


@pytest.fixture(params=["single.onnx", "m.onnx"], ids=["single file", "external data"])
def name(request):
    return request.param


def test_an_artifact_is_one_file_by_default(built, name):
    assert (built.root / f"dist/{name}/onnx/model.onnx").read_bytes() == weights_everywhere().SerializeToString()
    assert built.json(f"dist/{name}/onnx/checks.json")["equivalence"]["verdict"] == "identical"


def test_external_data_gives_a_pair_that_works_anywhere(built, name, tmp_path):
    folder = shutil.copytree(built.root / f"dist/{name}/split", tmp_path / "elsewhere")
    skeleton = onnx.load(folder / "model.onnx", load_external_data=False)
    assert {tensor.external_data[0].value for tensor in every_tensor(skeleton)} == {"model.onnx.data"}
    assert loaded(skeleton, folder) == weights_everywhere()
    assert f"{name}/split/model.onnx.data" in built.sums()


def test_every_step_file_is_small_and_opens_with_plain_onnx(built, name):
    files = sorted((built.root / "build" / name).glob("*.onnx"))
    assert len(files) == 4
    for file in files:
        assert file.stat().st_size < 2000
        onnx.checker.check_model(file, full_check=True)
        assert [len(tensor.raw_data) for tensor in every_tensor(onnx.load(file))] == [4 * 64 * 64] * 4


@pytest.mark.parametrize("flag", [True, False])
def test_weights_in_constants_and_subgraphs_survive_steps(built, name, flag):
    x = np.random.default_rng(9).random((64, 64), np.float32)
    expected = run(weights_everywhere(), {"x": 2 * x, "flag": np.array(flag)})["y"]
    edited = built.model(f"dist/{name}/edited/model.onnx")
    np.testing.assert_array_equal(run(edited, {"x": x, "flag": np.array(flag)})["z"], expected)


def assert_emitted_byte_for_byte(zoo, files):
    declare(zoo, files)
    zoo.doit()
    for file in files:
        assert (zoo.root / f"dist/{file}/onnx/model.onnx").read_bytes() == (zoo.root / file).read_bytes()


def test_with_no_steps_even_an_odd_encoding_is_emitted_byte_for_byte(zoo):
    odd = UNKNOWN_FIELDS[0] + dense_model().SerializeToString() + onnx.ModelProto(ir_version=9).SerializeToString()
    assert onnx.load_from_string(odd).SerializeToString() != odd
    assert_emitted_byte_for_byte(zoo, [zoo.write("odd.onnx", odd).name])


@pytest.mark.slow
def test_with_no_steps_real_exports_are_emitted_byte_for_byte(zoo):
    files = [zoo.write(path.name, path.read_bytes()).name for path in corpus("models").glob("*.onnx")]
    assert files
    assert_emitted_byte_for_byte(zoo, files)


def test_a_file_that_is_no_model_is_named(zoo):
    whole = dense_model().SerializeToString()
    cases = {
        "empty.onnx": (b"", "it is empty"),
        "cut.onnx": (whole[:2000], "cut short"),
        "endless.onnx": (onnx.ModelProto(ir_version=10, graph=dense_model().graph).SerializeToString(), "cut off"),
        "pointer.onnx": (POINTER, "Git LFS pointer"),
        "page.onnx": (PAGE, "HTML page"),
        "picture.onnx": (b"\x89PNG\r\n\x1a\n" * 500, "another format"),
        "text.onnx": (b"# A comment\n<ir_version: 10>", ".onnxtxt"),
        "empty.onnxtxt": (b"", "it is empty"),
        "page.onnxtxt": (PAGE, "HTML page"),
        "binary.onnxtxt": (whole, 'suffix ".onnx"'),
        "typo.onnxtxt": (b"<ir_version: 10>\ng () => () {\n y = Relu(x }", "line: 3"),
        "deep.onnxtxt": (b"<ir_version: 10> g () => () {" + b"y = If<b = g () => () {" * 50_000, "31 levels"),
        "pasted.onnxtxt": ("<ir_version: 10>\ng\u00a0() => () {}".encode(), "U+00A0"),
    }
    for file, (content, _) in cases.items():
        zoo.write(file, content)
    for file, weights in {"short": b"x" * 100, "lfs": POINTER}.items():
        save_external(dense_model(), zoo.root, lambda index, file=file: file).rename(zoo.root / f"{file}.onnx")
        zoo.write(file, weights)
    causes = {file: cause for file, (_, cause) in cases.items()}
    causes |= {"short.onnx": "cut short", "lfs.onnx": "Git LFS pointer", "absent.onnx": "missing"}
    declare(zoo, causes)
    tasks = zoo.fails("--continue").tasks
    reasons = {file: tasks[f"fetch:{file}"]["reason"] for file in causes}
    assert not {file: reason for file, reason in reasons.items() if file not in reason or causes[file] not in reason}
