"""`zoomake apply` and `pipeline.apply`."""

import enum
import sys

import numpy as np
import onnx
import onnx_graphsurgeon as gs
import pytest

import pipeline
from pipeline.cli.common.parameters import from_arguments
from pipeline.cli.common.step_lookup import resolve_step
from tests.checks.chains import PICKY
from tests.cli.commands import refusal, reported
from tests.models import dense_model
from tests.oracle import run
from tests.real_models import SAMPLES

WRONG = """
import onnx
from pipeline import step

@step
def wrong(model: onnx.ModelProto):
    model.graph.node[-1].op_type = "Abs"
"""


@pytest.fixture
def zoo(zoo, monkeypatch):
    zoo.save("in.onnx", dense_model())
    monkeypatch.chdir(zoo.root)
    return zoo


def files(zoo):
    return {path.name for path in zoo.root.iterdir()} - {"dodo.py", "in.onnx"}


def test_it_writes_the_bytes_that_a_build_ships(zoo):
    told = reported(zoo, "apply", "set_outputs", "-i", "in.onnx", "outputs=h,y", "-o", "new/out.onnx", "prune=true")
    assert told["equivalence"]["verdict"] == "identical"
    assert files(zoo) == {"new"}
    zoo.manifest(
        '[models.m]\nsource.path = "in.onnx"\nsteps = [{ use = "set_outputs", outputs = ["h", "y"], prune = true }]'
    )
    zoo.doit()
    assert (zoo.root / "new/out.onnx").read_bytes() == (zoo.root / "dist/m/onnx/model.onnx").read_bytes()


def test_a_wrong_result_never_replaces_the_output(zoo):
    zoo.write("mine.py", WRONG)
    zoo.write("out.onnx", b"earlier")
    words = ["apply", "wrong", "--plugin", "mine.py", "-i", "in.onnx", "-o", "out.onnx"]
    assert '"y"' in refusal(zoo, *words)
    assert (zoo.root / "out.onnx").read_bytes() == b"earlier"
    assert files(zoo) == {"mine.py", "out.onnx"}
    assert "equivalence: skipped" in zoo.zoomake(*words, "--no-verify").stdout
    assert zoo.model("out.onnx").graph.node[-1].op_type == "Abs"


def test_a_script_is_a_step_too(zoo):
    zoo.write("copy.sh.py", "import shutil, sys\nshutil.copy(*sys.argv[1:])\n")
    command = f"run={sys.executable} copy.sh.py {{input}} {{output}}"
    assert "identical" in zoo.zoomake("apply", "command", command, "-i", "in.onnx", "-o", "out.onnx").stdout


@pytest.mark.parametrize(
    ("words", "told"),
    [
        (["renam"], 'did you mean "rename"'),
        (["rename"], '"names" is missing'),
        (["rename", "nams.x=z"], 'did you mean "names"'),
        (["set_outputs", "outputs=hh"], 'did you mean "h"'),
        (["set_opset", "version=new"], "expected a whole number"),
        (["mine", "--plugin", "gone.py"], 'no plug-in file "gone.py"'),
        (["to_fp32"], "rewrote nothing"),
    ],
)
def test_a_mistake_writes_nothing(zoo, words, told):
    assert told in refusal(zoo, "apply", *words, "-i", "in.onnx", "-o", "out.onnx")
    assert not files(zoo)


@pytest.mark.parametrize(
    ("step", "words", "values"),
    [
        ("set_outputs", ["outputs=6379", "prune"], {"outputs": ["6379"], "prune": True}),
        ("set_outputs", ['outputs=["a,b", "c"]', "outputs=node:/d/*"], {"outputs": ["a,b", "c", "node:/d/*"]}),
        ("set_outputs", ["outputs=[1.10,b]", "keep=False"], {"outputs": ["1.10", "b"], "keep": False}),
        ("reshape_input", ["shape=0,4,-1", "declare=[n,8]"], {"shape": [0, 4, -1], "declare": ["n", 8]}),
        ("rename", ["names.input.1=x:0", "names={ a = 'b' }"], {"names": {"input.1": "x:0", "a": "b"}}),
        ("rename", ['names={"a": "b"}'], {"names": {"a": "b"}}),
        (
            "set_input_shapes",
            ["shapes.x=1x3x8", "dims=n=1,m=2"],
            {"shapes": {"x": [1, 3, 8]}, "dims": {"n": 1, "m": 2}},
        ),
        ("set_metadata", ["values.note=a, b # c", "values.v=1.0"], {"values": {"note": "a, b # c", "v": "1.0"}}),
        ("append_nms", ["iou-threshold=.5", "boxes=12"], {"iou_threshold": 0.5, "boxes": "12"}),
    ],
)
def test_parameters_as_people_type_them(step, words, values):
    assert from_arguments(words, resolve_step(step).schema) == values


def test_from_python_by_name(zoo):
    applied = pipeline.apply("fold_log_exp", SAMPLES / "depth.onnxtxt", "depth.onnx")
    assert (applied.verdict, len(applied.changed)) == ("close", 1)
    pipeline.apply("duplicate_output", "in.onnx", "in.onnx", output="y", name="z", external_data=True)
    assert files(zoo) == {"depth.onnx", "in.onnx.data"}
    pipeline.apply("set_outputs", "in.onnx", "in.onnx", {"outputs": ("z",)}, verify={"dims": {"batch": np.int64(3)}})
    feeds = {"x": np.ones((1, 32), np.float32)}
    np.testing.assert_array_equal(run("in.onnx", feeds)["z"], run(dense_model(), feeds)["y"])


def test_from_python_with_a_function(zoo):
    @pipeline.step(changes="results")
    def soften(graph: gs.Graph, *, alpha: float = 0.1):
        graph.nodes[-1].op, graph.nodes[-1].attrs = "LeakyRelu", {"alpha": alpha}

    assert pipeline.apply(soften, "in.onnx", "out.onnx", alpha=0.5).verdict == "unverified"
    assert zoo.model("out.onnx").graph.node[-1].attribute[0].f == 0.5
    with pytest.raises(pipeline.BuildError, match="is no step"):
        pipeline.apply(print, "in.onnx", "out.onnx")
    with pytest.raises(pipeline.BuildError, match="must be a file's path"):
        pipeline.apply(soften, dense_model(), "out.onnx")


def test_a_gap_writes_nothing_unless_it_is_allowed(zoo):
    zoo.save("picky.onnx", PICKY)
    with pytest.raises(pipeline.BuildError, match="too little could be compared") as caught:
        pipeline.apply("set_opset", "picky.onnx", "out.onnx", version=19)
    assert "--allow-unverified" in caught.value.fix and not (zoo.root / "out.onnx").exists()
    applied = pipeline.apply("set_opset", "picky.onnx", "out.onnx", version=19, allow_unverified=True)
    assert applied.verdict == "unverified"


@pytest.mark.parametrize("output", ["in.onnx", "./folder/../in.onnx", "link.onnx"])
def test_an_unverified_result_never_replaces_its_input(zoo, output):
    @pipeline.step(changes="results")
    def harden(graph: gs.Graph):
        graph.nodes[-1].op = "Abs"

    (zoo.root / "folder").mkdir()
    (zoo.root / "link.onnx").symlink_to("in.onnx")
    before = (zoo.root / "in.onnx").read_bytes()
    with pytest.raises(pipeline.BuildError, match="unverified, so it does not replace its input"):
        pipeline.apply(harden, "in.onnx", output)
    assert (zoo.root / "in.onnx").read_bytes() == before


def test_a_measured_difference_writes_nothing_unless_the_users_tolerance_accepts_it(zoo):
    np.savez("unscaled.npz", x=np.random.default_rng(0).standard_normal((64, 32), np.float32) * 255)
    with pytest.raises(pipeline.BuildError, match="left the calibrated ranges"):
        pipeline.apply("quantize", "in.onnx", "out.onnx", calibration="unscaled.npz")
    assert files(zoo) == {"unscaled.npz"}
    pipeline.apply(
        "quantize", "in.onnx", "out.onnx", calibration="unscaled.npz", verify={"atol": 1000}, allow_unverified=True
    )
    assert files(zoo) == {"unscaled.npz", "out.onnx"}


def test_the_inputs_weights_are_never_overwritten(zoo):
    onnx.save(dense_model(), "split.onnx", save_as_external_data=True, location="out.onnx.data")
    with pytest.raises(pipeline.BuildError, match="would destroy a part of split"):
        pipeline.apply("rename", "split.onnx", "out.onnx", names={"x": "z"}, external_data=True)
    assert files(zoo) == {"split.onnx", "out.onnx.data"}


def test_a_plug_in_step_with_a_built_in_name_is_refused(zoo):
    zoo.write("mine.py", WRONG.replace("wrong", "rename"))
    words = ["apply", "rename", "--plugin", "mine.py", "-i", "in.onnx", "-o", "out.onnx", "names.y=z"]
    assert '"rename" is defined by both zoomake and mine.py' in refusal(zoo, *words)


def test_an_enum_in_a_union_arrives_as_its_member(zoo):
    Mode = enum.Enum("Mode", {"FAST": "fast"})
    given = []

    @pipeline.step
    def note(model: onnx.ModelProto, *, first: Mode | None = None, second: int | Mode = 0):
        given.extend([first, second])

    pipeline.apply(note, "in.onnx", "out.onnx", first="fast", second="fast")
    assert given == [Mode.FAST, Mode.FAST]


def test_a_command_is_vetted_as_in_a_manifest(zoo):
    with pytest.raises(pipeline.BuildError, match="NUL"):
        pipeline.apply("command", "in.onnx", "out.onnx", run=["cp", "{input}\0", "{output}"])
