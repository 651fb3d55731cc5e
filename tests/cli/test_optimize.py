"""`zoomake optimize`. No test hangs on a timing: they search for size, or on a backend that cannot be timed."""

import numpy as np
import onnxruntime
import pytest
import tomli

from tests.cli.commands import refusal, reported
from tests.models import parse, with_weights

GATE = 'accuracy = { inputs = "x.npz", metric = "cosine", min = 0.9995 }'
MODEL = f'[models.m]  # mine\nsource = {{ path = "m.onnx" }}\n{GATE}\n'
TARGET = MODEL + "\n[models.m.targets.onnxruntime]\n"
WIDTH = 128
X = np.random.default_rng(1).standard_normal((80, WIDTH), np.float32)


def chain(*, frail=True):
    """Every block of the weights of "frail" has a huge value that has no effect, and rounds the others to 0."""
    model = parse(f"""g (float[n, {WIDTH}] x) => (float[n, {WIDTH}] y) {{
        [first] a = MatMul(x, w0)  [frail] b = MatMul(a, w1)  [third] c = MatMul(b, w2)  [fourth] d = MatMul(c, w3)
        [fifth] e = MatMul(d, w4)  [last] y = MatMul(e, w5) }}""")
    weights = np.float32(np.linalg.qr(np.random.default_rng(0).standard_normal((6, WIDTH, WIDTH)))[0])
    if frail:
        weights[0, :, 1::2] = weights[0, :, ::2]
        weights[1, ::2] += 30 * np.sign(weights[1, ::2])
        weights[1, 1::2] -= 30 * np.sign(weights[1, ::2])
    return with_weights(model, **{f"w{at}": weight for at, weight in enumerate(weights)})


@pytest.fixture
def small(zoo):
    zoo.save("m.onnx", chain())
    np.savez(zoo.root / "x.npz", x=X[:20])
    zoo.manifest(TARGET)
    return zoo


def manifest_of(zoo):
    return (zoo.root / "models.toml").read_text()


def target_of(zoo, name="onnxruntime"):
    return tomli.loads(manifest_of(zoo))["models"]["m"]["targets"][name]


def smallest(zoo, *arguments, target="m", **options):
    return reported(zoo, "optimize", target, "--for", "size", *arguments, **options)


def unseen_cosine(zoo, file="dist/m/onnxruntime/model.onnx"):
    ours, theirs = (onnxruntime.InferenceSession(zoo.root / path) for path in (file, "m.onnx"))
    a, b = (np.concatenate([each.run(None, {"x": row[None]})[0] for row in X[20:]]) for each in (ours, theirs))
    return np.mean((a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1))


@pytest.mark.slow
def test_the_steps_that_it_writes_build_and_hold_on_unseen_samples(small):
    before = TARGET + 'steps = [\n    # ours\n    { use = "set_metadata", values = { by = "us" } },  # stays\n]\n'
    small.manifest(before)
    found = smallest(small)
    (part,) = found["parts"]
    assert (found["outcome"], found["written"], part["confirmed"]) == ("found", True, True)
    assert [step["keep_nodes"] for step in part["steps"]] == [["frail"]]
    assert target_of(small)["steps"] == [{"use": "set_metadata", "values": {"by": "us"}}, *part["steps"]]
    assert manifest_of(small).startswith(before.removesuffix("]\n"))

    assert small.doit().with_status("ran") == ["build:m:onnxruntime"]
    size = (small.root / "dist/m/onnxruntime/model.onnx").stat().st_size
    assert size == part["best"]["size_bytes"] < 0.45 * (small.root / "m.onnx").stat().st_size
    assert unseen_cosine(small) >= 0.9995

    written = manifest_of(small)
    assert smallest(small)["outcome"] == "unchanged" and manifest_of(small) == written


@pytest.mark.slow
def test_a_dry_run_shows_what_was_tried(small):
    small.save("m.onnx", chain(frail=False))
    small.edit("models.toml", "0.9995", "0.9")
    before = manifest_of(small)
    told = small.zoomake("optimize", "m", "--for", "size", "--dry-run").stdout
    assert 'steps: { use = "quantize_weights" }' in told and "on 10 samples that had no say" in told
    assert all(name in told for name in ("not narrowed", "8-bit weights", "dynamic INT8", "static INT8", "FP16"))
    assert manifest_of(small) == before and not (small.root / "dist").exists()


@pytest.mark.parametrize(
    ("manifest", "arguments", "words"),
    [
        (TARGET.replace(GATE, ""), "m", 'accuracy = { inputs = "data:NAME"'),
        (TARGET.replace(", min = 0.9995", ""), "m", "no accuracy gate"),
        (TARGET, "m:onnxruntim", 'did you mean "m:onnxruntime"'),
        (TARGET, "m --time-limit soon", "90s, 10m or 2h"),
        (TARGET + "[models.m.targets.onnx]", "m", '"m:onnxruntime", "m:onnx"'),
        (TARGET + 'matrix.n = [1, 4]\nsteps = [{ use = "set_batch", size = "{n}" }]', "m:onnxruntime-4", "--dry-run"),
    ],
    ids=range(6),
)
@pytest.mark.slow
def test_it_says_what_to_do_before_any_search(small, manifest, arguments, words):
    small.manifest(manifest)
    assert words in refusal(small, "optimize", *arguments.split())
    assert manifest_of(small) == manifest and not (small.root / "build/m").exists()


@pytest.mark.slow
@pytest.mark.parametrize(("bound", "arguments"), [("0.99999999", []), ("0.9", ["--time-limit", "0"])])
def test_nothing_changes_if_nothing_better_passes(small, bound, arguments):
    small.manifest(before := TARGET.replace("0.9995", bound))
    told = small.zoomake("optimize", "m", "--for", "size", *arguments).stdout
    assert "stays as it is" in told and ("cut short" in told) == bool(arguments)
    assert manifest_of(small) == before


@pytest.mark.slow
def test_a_search_for_speed_times_what_it_tries(small):
    (part,) = reported(small, "optimize", "m", "--dry-run", "--fixed-shapes")["parts"]
    assert any(trial["name"].startswith("fixed shapes") and trial["speedup"] for trial in part["trials"])
    assert len(part["trials"]) >= 6 and all(trial["speedup"] > 0 for trial in part["trials"] if trial["score"])


@pytest.mark.slow
def test_a_backend_that_cannot_be_timed_is_searched_for_size(small):
    small.save("m.onnx", chain(frail=False))
    small.manifest(TARGET.replace("onnxruntime", "tensorrt") + 'steps = [{ use = "set_batch", size = 1 }]\n')
    found = reported(small, "optimize", "m")
    assert (found["goal"], found["outcome"]) == ("size", "found") and "cannot be measured" in found["notes"][0]
    small.doit()


@pytest.mark.slow
def test_a_budget_that_nothing_keeps_changes_nothing(small):
    small.manifest(before := TARGET + 'budget.size = "1kB"\n')
    run = small.zoomake("optimize", "m", check=False)
    assert run.returncode == 1 and "over the budget's size" in run.stdout and manifest_of(small) == before


@pytest.mark.slow
def test_a_budget_that_the_source_misses_is_met_whatever_the_speed(small):
    small.manifest(TARGET + 'budget.size = "300kB"\n')
    small.zoomake("optimize", "m")
    small.doit()
    assert (small.root / "dist/m/onnxruntime/model.onnx").stat().st_size <= 300_000


@pytest.mark.slow
def test_a_narrowing_step_that_fails_gives_way_and_the_later_steps_stay(small):
    small.manifest(TARGET + 'steps = ["quantize", { use = "rename", names = { y = "z" } }]\n')
    (step,) = smallest(small)["parts"][0]["steps"]
    assert target_of(small)["steps"] == [step, {"use": "rename", "names": {"y": "z"}}]
    small.doit()
    assert unseen_cosine(small) >= 0.9995


@pytest.mark.slow
def test_each_part_gets_its_own_steps(small):
    small.save("sound.onnx", chain(frail=False))
    parts = 'parts.a.source = { path = "m.onnx" }\nparts.b.source = { path = "sound.onnx" }\n'
    small.manifest(f'[models.m]\n{GATE}\n{parts}\n[models.m.targets.onnxruntime]\nsteps = ["to_fp16"]\n')
    smallest(small)
    target = target_of(small)
    assert target["steps"] == []
    assert [target["parts"][part]["steps"][0].get("keep_nodes") for part in "ab"] == [["frail"], None]
    assert small.doit().with_status("ran") == ["build:m:onnxruntime"]


@pytest.mark.slow
def test_a_template_stays_and_few_samples_are_called_few(small):
    np.savez(small.root / "x.npz", x=X[:6])
    template = f'[templates.edge]\n{GATE}\ntargets.onnxruntime.steps = ["fold_constants"]\n'
    small.manifest(template + '\n[models.m]\nextends = "edge"\nsource = { path = "m.onnx" }\n')
    told = small.zoomake("optimize", "m", "--for", "size").stdout
    assert "too few" in told and manifest_of(small).startswith(template)
    assert target_of(small)["steps"][0] == "fold_constants" and len(target_of(small)["steps"]) == 2
    small.doit()


COUNTING = """
import numpy as np

def cosine(results, source_results, labels):
    with open("calls", "a") as file:
        file.write("x")
    a, b = (np.ravel([each["y"] for each in side]).astype(float) for side in (results, source_results))
    return float(a @ b / (np.linalg.norm(a) * np.linalg.norm(b) or 1))  # on some CPUs 4 bits leave only zeros
"""


@pytest.mark.slow
def test_a_second_search_measures_nothing_again_until_the_samples_change(small):
    small.write("metric.py", COUNTING)
    small.edit("models.toml", '"cosine"', '"metric.py:cosine"')
    calls = small.root / "calls"
    first, count = smallest(small, "--dry-run"), calls.stat().st_size
    assert smallest(small, "--dry-run") == first and calls.stat().st_size == count
    np.savez(small.root / "x.npz", x=X[20:40])
    smallest(small, "--dry-run")
    assert calls.stat().st_size > 1.5 * count


STOPPING = """
import os, signal

def stopping(results, source_results, labels):
    score = cosine(results, source_results, labels)
    if os.path.exists("passed") and score < 0.9995 and not os.path.exists("stopped"):
        open("stopped", "w").close()
        os.kill(os.getpid(), signal.SIGINT)
    if 0.9995 < score < 0.99999:
        open("passed", "w").close()
    return score
"""


@pytest.mark.slow
def test_ctrl_c_keeps_the_best_so_far(small):
    """The metric stops it at the first miss after a narrow model has passed."""
    small.save("m.onnx", chain(frail=False))
    small.write("metric.py", COUNTING + STOPPING)
    small.edit("models.toml", '"cosine"', '"metric.py:stopping"')
    run = small.zoomake("optimize", "m", "--for", "size", check=False)
    assert run.returncode == 130 and "cut short" in run.stdout, run.output
    assert target_of(small)["steps"][0]["use"].startswith("quantize")
    small.doit()
