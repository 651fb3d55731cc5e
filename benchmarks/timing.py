"""Whether zoomake's timings are right: `bench` beside a plain loop, and budgets on both sides of the true figure.

It needs a quiet machine. Its folder is kept, since the export and the conversions take many minutes.
"""

import json
import sys
from pathlib import Path
from typing import Any

import tomli

from benchmarks.measure import remover, run
from benchmarks.table import Table
from benchmarks.zoos import DOIT, REPOSITORY, script, write_zoo

_RUNTIMES = ("onnxruntime", "openvino", "litert")
_RESNET = {"hf": "microsoft/resnet-50", "revision": "34c2154c194f829b11125337b98c8f5f9965ff19", "export": True}
_SIZES = {
    "resnet": {"batch_size": 1, "num_channels": 3, "height": 224, "width": 224},
    "minilm": {"batch_size": 1, "sequence_length": 128},
}
_LOOP_SECONDS = 2
_AGREEMENT, _MARGIN = 0.15, 0.3


def compare(home: Path, peer_home: Path, rounds: int, table: Table) -> None:
    zoo = home / "artifacts"
    _build_once(zoo)
    rows = []
    for model in _SIZES:
        for runtime in _RUNTIMES:
            ours = _bench(zoo, f"{model}:{runtime}")["latency_ms"]
            rows.append(_row(f"{model} in {runtime}, ms", ours, _plain(runtime, zoo / "dist" / model / runtime)))
    source = zoo / "dist/minilm/onnxruntime"
    rows.append(_speedup(home / "narrow", source))
    table.notes += rows
    table.notes.append(_budgets(home / "budgets", source, rounds))


def _build_once(zoo: Path) -> None:
    """The shapes are fixed in a model of its own, so that no converter gets a source as well as an artifact."""
    minilm = tomli.loads((REPOSITORY / "models.toml").read_text())["models"]["minilm"]["source"]
    models: dict[str, Any] = {}
    for name, source in {"resnet": _RESNET, "minilm": minilm}.items():
        steps = [{"use": "set_input_shapes", "dims": _SIZES[name]}, "fold_constants"]
        models[f"{name}-fixed"] = {"source": source, "steps": steps, "verify": False}
        fixed = {"path": f"dist/{name}-fixed/onnx/model.onnx"}
        models[name] = {"source": fixed, "verify": False, "targets": {runtime: {} for runtime in _RUNTIMES}}
    write_zoo(zoo, models)
    wanted = [(model, runtime) for model in _SIZES for runtime in _RUNTIMES]
    if missing := [each for each in wanted if not zoo.joinpath("dist", *each, "artifact.json").exists()]:
        run([*DOIT, "--continue", *(f"build:{model}:{runtime}" for model, runtime in missing)], zoo)


def _bench(zoo: Path, artifact: str) -> dict[str, Any]:
    run([sys.executable, "-m", "pipeline.cli", "bench", "--json", artifact], zoo)
    (row,) = json.loads((zoo / "bench.log").read_text())["artifacts"]
    if row["latency_ms"] is None:
        sys.exit(f"error: {artifact} was not timed: {row['note']}")
    return dict(row)


def _plain(runtime: str, artifact: Path) -> float:
    scratch = artifact.parents[3] / "loop"
    script("plain_loop.py", scratch, runtime, artifact, _LOOP_SECONDS)
    return float((scratch / "bench.log").read_text().split()[-1])


def _row(subject: str, ours: float, plain: float) -> str:
    verdict = "agrees" if abs(ours / plain - 1) <= _AGREEMENT else "DISAGREES"
    row = f"{subject}: `bench` {ours:.3g}, a plain loop {plain:.3g}, ratio {ours / plain:.2f}: {verdict}"
    print(f"  {row}", file=sys.stderr)
    return row


def _speedup(zoo: Path, source: Path) -> str:
    """Here two models share the runtime's process, and must not disturb each other."""
    target = {"steps": ["quantize"]}
    write_zoo(zoo, {"minilm": _model(source, {"onnxruntime": target})})
    run(DOIT, zoo)
    plain = _plain("onnxruntime", source) / _plain("onnxruntime", zoo / "dist/minilm/onnxruntime")
    return _row("the speedup of minilm in INT8", _bench(zoo, "minilm")["speedup"], plain)


def _budgets(zoo: Path, source: Path, builds: int) -> str:
    true = _plain("onnxruntime", source)
    bounds = {"above": true * (1 + _MARGIN), "below": true * (1 - _MARGIN)}
    targets = {name: {"backend": "onnxruntime", "budget": {"latency": f"{ms:.3f}ms"}} for name, ms in bounds.items()}
    write_zoo(zoo, {"minilm": _model(source, targets)})
    right = 0
    for _ in range(builds):
        remover(zoo, "build/.state/journal", "dist")()
        run([*DOIT, "--continue"], zoo, may_fail=True)
        tasks = {task["name"]: task for task in json.loads((zoo / "build/last-run.json").read_text())["tasks"]}
        above, below = (tasks[f"budget:minilm:{name}"] for name in bounds)
        right += above["status"] == "ran" and below["reason"].startswith("the budget is missed: latency")
        print(f"  above: {above['status']}; below: {below['status']}, {below['reason'][:70]}", file=sys.stderr)
    return f"Budgets {_MARGIN:.0%} above and below {true:.3g} ms were both judged right in {right} of {builds} builds."


def _model(artifact: Path, targets: dict[str, Any]) -> dict[str, Any]:
    return {"source": {"path": str(artifact / "model.onnx")}, "verify": False, "targets": targets}
