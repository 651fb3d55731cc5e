"""Budgets, `zoomake bench` and the timing of narrow targets. Each bound is off by far more than any noise."""

import json
import shutil

import numpy as np
import pytest

from pipeline.store.digest import hash_bytes
from pipeline.util.paths import SCRATCH
from tests.models import dense_model, parse, with_noise
from tests.small_zoos import checkout, contents
from tests.zoo import Zoo

PLUGIN = """
import os, time
import numpy as np, onnx
from pipeline import Report, step

@step(changes="precision")
def burden(model: onnx.ModelProto):
    '''Add a long way round to zero.'''
    make, graph = onnx.helper.make_node, model.graph
    graph.node[-1].output[0] = "kept"
    graph.initializer.append(onnx.numpy_helper.from_array(np.array([20000, 1]), "times"))
    graph.node.extend([
        make("Tile", ["kept", "times"], ["many"]), make("Erf", ["many"], ["bent"]),
        make("ReduceMin", ["bent"], ["least"]), make("Sub", ["least", "least"], ["zero"]),
        make("Add", ["kept", "zero"], ["y"]),
    ])
    return Report(changed=["all"])

@step
def watch(model: onnx.ModelProto, folder: str):
    for _ in range(100):
        assert not os.path.exists(folder), "a timing runs meanwhile"
        time.sleep(0.01)
    model.doc_string = "watched"
    return Report(changed=["all"])
"""
TWO_OUTPUTS = """g (float[1, 32] x) => (float[1, 32] y, float[1, 1] far) <int64[2] times = {20000, 1}> {
    y = MatMul(x, w)  many = Tile(y, times)  bent = Erf(many)  far = ReduceMin(bent) }"""
DECODER = """g (int64[batch, new] input_ids, int64[batch, total] attention_mask,
               float[batch, 1, past, 8] "past_key_values.0.key")
    => (float[batch, 1, total, 8] logits, float[batch, 1, total, 8] "present.0.key") <int64[1] one = {1}> {
    rows = Gather(w, input_ids)  keys = Unsqueeze(rows, one)
    "present.0.key" = Concat<axis = 2>("past_key_values.0.key", keys)
    mask = Cast<to = 1>(attention_mask)  column = Transpose(mask)  logits = Mul("present.0.key", column) }"""
FIGURES = ("latency_ms", "source_latency_ms", "speedup", "memory_bytes")


@pytest.fixture
def declare(zoo):
    zoo.save("m.onnx", dense_model())
    return lambda *lines: zoo.manifest('[models.m]\nsource = { path = "m.onnx" }\n' + "\n".join(lines))


def bench(zoo, *arguments):
    return json.loads(zoo.zoomake("bench", "--json", *arguments).stdout)["artifacts"]


@pytest.mark.slow
def test_a_miss_leaves_the_last_good_artifact_and_no_timing_in_the_index(zoo, declare):
    declare('budget = { latency = "10s", size = "1MB" }', "targets.onnxruntime = {}")
    assert "budget:m:onnxruntime" in zoo.doit().with_status("ran")
    assert zoo.doit().did_nothing
    good = contents(zoo.root / "dist/m")
    zoo.save("m.onnx", dense_model(seed=1))
    zoo.edit("models.toml", "onnxruntime = {}", 'onnxruntime.budget.latency = "1ns"')
    run = zoo.fails()
    assert "latency is" in run.stderr and "may be 1e-06 ms" in run.stderr
    assert contents(zoo.root / "dist/m") == good
    assert zoo.json("dist/index.json")["failures"][0]["reason"] == "the budget is missed: latency"
    assert " ms" not in (zoo.root / "dist/index.json").read_text()


@pytest.mark.slow
def test_a_size_leaves_out_the_side_files_and_needs_no_runtime(zoo, declare):
    zoo.write("labels.txt", "x" * 50_000)
    declare('files."labels.txt" = "labels.txt"', "verify = false", 'targets.ax650.budget.size = "10kB"')
    zoo.save("m.onnx", with_noise(parse("g (float[1, 32] x) => (float[1, 32] y) { y = MatMul(x, w) }"), w=(32, 32)))
    zoo.doit()
    (row,) = bench(zoo)
    assert [row[key] for key in ("runtime", *FIGURES)] == [None] * 5
    assert 4096 < row["size_bytes"] < 10_000
    zoo.edit("models.toml", "10kB", "4kB")
    assert "may be 4.0 kB" in zoo.fails().stderr
    zoo.edit("models.toml", 'size = "4kB"', 'latency = "1s"')
    assert "latency cannot be measured: nothing on this machine runs the files of ax650" in zoo.fails().stderr


@pytest.mark.parametrize(
    ("entry", "told"),
    [
        ('latency = "40"', "40ms"),
        ('latency = "40m"', "40ms"),
        ("latency = 40", "latency"),
        ('size = "big"', "which is no size"),
        ("speedup = 0", "above 0"),
        ("speedup = nan", "above 0"),
        ("threads = 100000", "at most 1024"),
        ('latancy = "1s"', "latency"),
    ],
)
def test_a_mistaken_budget_is_refused(zoo, declare, entry, told):
    declare(f"budget = {{ {entry} }}")
    run = zoo.fails()
    assert told in run.stderr and "budget" in run.stderr


@pytest.mark.slow
def test_the_table_says_that_a_narrow_target_is_slower(zoo, declare):
    zoo.write("mine.py", PLUGIN)
    np.savez(zoo.root / "real.npz", x=np.random.default_rng(0).random((4, 32), np.float32))
    narrowing = 'targets.onnxruntime = { steps = ["burden"], accuracy = { inputs = "real.npz", metric = "cosine" } }'
    declare("targets.onnx = {}", narrowing, "[zoo]", 'plugins = ["mine.py"]')
    plain, narrow = (line for line in zoo.doit().stdout.splitlines() if line.startswith("dist/"))
    assert "slower than its source" in narrow and "% of 4.3 kB" in narrow
    assert " ms" not in plain
    page = (zoo.root / "dist/index.html").read_text()
    assert (
        "x, slower" in page and "Time of one run and accuracy: cosine" in page and "the source in onnxruntime" in page
    )
    assert zoo.doit().did_nothing
    zoo.write("other.txt", "")
    zoo.edit("models.toml", "targets.onnx = {}", 'targets.onnx.files."other.txt" = "other.txt"')
    assert narrow.split() in [line.split() for line in zoo.doit().stdout.splitlines()]  # it was not timed again


@pytest.mark.parametrize("backend", ["onnxruntime", pytest.param("openvino", marks=pytest.mark.slow)])
@pytest.mark.slow
def test_a_speedup_is_over_the_source_in_the_same_runtime(zoo, declare, backend):
    pytest.importorskip(backend)
    declare(f"[models.m.targets.{backend}]", 'steps = [{ use = "extract", outputs = ["y"] }]', "budget.speedup = 2")
    zoo.save("m.onnx", with_noise(parse(TWO_OUTPUTS), w=(32, 32)))
    zoo.doit()
    zoo.edit("models.toml", "speedup = 2", "speedup = 1e6")
    assert "must be 1e+06" in zoo.fails().stderr


@pytest.mark.slow
def test_a_timing_is_in_no_shared_cache_and_stops_no_reproduction(zoo, declare, tmp_path):
    declare('budget.latency = "10s"', "targets.onnxruntime = {}")
    cache = {"ZOOMAKE_CACHE": str(tmp_path / "cache")}
    zoo.doit(env=cache)
    assert not any(b"latency" in content for content in contents(tmp_path / "cache").values())
    other = checkout(zoo, "other")
    assert other.doit(env=cache).with_status("ran") == ["budget:m:onnxruntime"]
    assert contents(other.root / "dist/m") == contents(zoo.root / "dist/m")
    zoo.edit("models.toml", "10s", "1ns")
    zoo.zoomake("reproduce")
    assert "only the budget's size applies" in zoo.doit(env={"ZOOMAKE_UNTIMED": "1"}).output


@pytest.mark.slow
def test_no_other_job_runs_during_a_timing(zoo, declare):
    zoo.write("mine.py", PLUGIN)
    folder = f"{SCRATCH}/{hash_bytes(b'budget:m:onnx')[:24]}"
    steps = ", ".join([f'{{ use = "watch", folder = "{folder}" }}'] * 4)
    watcher = ["[models.w]", 'source = { path = "m.onnx" }', f"steps = [{steps}]"]
    declare('budget.latency = "1ns"', *watcher, "[zoo]", 'plugins = ["mine.py"]')
    assert zoo.fails("-n", "3", "--continue").with_status("failed") == ["budget:m:onnx"]


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["onnx", "onnxruntime", "openvino", "opencv", "triton", "web", "ncnn", "litert"])
def test_bench_measures_a_zoo_and_a_pulled_folder(zoo, declare, tmp_path, backend):
    for module in {"openvino": ["openvino"], "opencv": ["cv2"], "ncnn": ["ncnn"]}.get(backend, []):
        pytest.importorskip(module)
    declare(f"targets.{backend} = {{}}")
    zoo.save("m.onnx", with_noise(parse("g (float[1, 32] x) => (float[1, 32] y) { y = MatMul(x, w) }"), w=(32, 32)))
    if backend in ("web", "ncnn", "litert") and "install" in (run := zoo.doit(check=False)).stderr:
        pytest.skip(run.stderr)
    zoo.doit()
    before = contents(zoo.root / "dist/m"), zoo.sums(), zoo.json("dist/index.json")
    (row,) = bench(zoo, f"m:{backend}")
    assert (row["model"], row["target"], row["threads"], row["speedup"]) == ("m", backend, None, 1)
    assert all(row[key] > 0 for key in (*FIGURES, "size_bytes", "load_ms")), row
    assert (contents(zoo.root / "dist/m"), zoo.sums(), zoo.json("dist/index.json")) == before
    server = Zoo(tmp_path / "server")
    shutil.copytree(zoo.root / "dist/m" / backend, server.root / "pulled")
    (alone,) = bench(server, "pulled", "--threads", "1")
    assert (alone["runtime"], alone["size_bytes"], alone["threads"]) == (row["runtime"], row["size_bytes"], 1)
    assert alone["latency_ms"] > 0 and alone["speedup"] is alone["source_latency_ms"] is None


@pytest.mark.slow
def test_memory_is_the_models_and_not_the_interpreters(zoo, declare):
    declare('targets.onnxruntime.budget.memory = "30MB"')
    zoo.doit()
    large = "g (float[1, 1] x) => (float[1, 1] y) <int64[2] n = {5000, 5000}> { a = Tile(x, n)  y = ReduceMax(a) }"
    zoo.save("m.onnx", parse(large))
    assert "memory is" in zoo.fails().stderr
    zoo.edit("models.toml", "30MB", "300MB")
    zoo.doit()


@pytest.mark.slow
def test_it_is_fed_the_real_samples_one_at_a_time(zoo, declare):
    declare('verify.inputs = "real.npz"')
    zoo.save("m.onnx", parse("g (float[batch, length] x) => (float[batch, length] y) { y = Relu(x) }"))
    np.savez(zoo.root / "real.npz", x=np.random.default_rng(0).random((6, 77), np.float32))
    zoo.doit()
    assert bench(zoo)[0]["inputs"] == 'a sample of real.npz: "x" [1, 77]'
    assert "[2, 5]" in bench(zoo, "dist/m/onnx", "--verify", "shapes.x=2,5")[0]["inputs"]


@pytest.mark.slow
def test_a_source_that_takes_other_inputs_is_fed_its_own(zoo, declare):
    declare('steps = [{ use = "preprocess", scale = 0.5 }]')
    zoo.save("m.onnx", parse("g (float[1, 3, 8, 8] x) => (float[1, 3, 8, 8] y) { y = Relu(x) }"))
    zoo.doit()
    (row,) = bench(zoo)
    assert row["source_latency_ms"] > 0 and not row["note"]


@pytest.mark.slow
def test_a_decoder_gets_a_time_for_its_first_and_its_later_tokens(zoo, declare):
    declare("verify = false")
    zoo.save("m.onnx", with_noise(parse(DECODER), w=(50, 8)))
    zoo.doit()
    (row,) = bench(zoo)
    assert row["first_token_ms"] > 0 and row["next_token_ms"] == row["latency_ms"] > 0


@pytest.mark.slow
def test_bench_says_what_it_cannot_measure(zoo, declare):
    def refusal(*arguments):
        run = zoo.zoomake("bench", *arguments, check=False)
        assert run.returncode == 2
        return run.stderr

    declare()
    assert "run `doit` first" in refusal()
    assert "doit build:m" in refusal("m")
    zoo.doit()
    assert "m:onnx" in refusal("m:onx")
    assert "--threads is 0" in refusal("--threads", "0")
    assert "artifact.json" in refusal("dist/m")
    assert "unknown" in refusal("dist/m/onnx", "--verify", "shapes.absent=1,2")
    zoo.write("dist/m/onnx/model.onnx", b"cut")
    assert "model.onnx is missing or was changed" in refusal("dist/m/onnx")
