"""The share of a folder of models that reaches each backend with `zoomake add` and `doit`, and no edit by hand."""

import json
import os
import random
import subprocess
import sys
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import onnx

from benchmarks.table import Table
from benchmarks.zoos import DOIT, SCRIPTS, write_zoo

BACKENDS = ("tensorrt", "opencv", "openvino", "ax650")
_NODE_TESTS, _SEED = 200, 0


def shares(home: Path, peer_home: Path, rounds: int, table: Table) -> None:
    models = sorted(Path(os.environ.get("ZOOMAKE_CORPUS", ""), "corpus").resolve().glob("*.onnx"))
    if not models:
        table.notes.append("The corpus was left out. ZOOMAKE_CORPUS names a folder whose corpus/ holds .onnx files.")
        return
    count_shipped(home, models, table)


def node_test_shares(home: Path, peer_home: Path, rounds: int, table: Table) -> None:
    count_shipped(home, sample_of_node_tests(home / "models"), table, ["tensorrt"])


def sample_of_node_tests(folder: Path) -> list[Path]:
    """Write a seeded sample of all of ONNX's node tests, as they are: each operand is an input."""
    from onnx.backend.test.case import node  # slow to import

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        models = {case.name: case.model for case in node.collect_testcases(None) if case.model}
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / f"{name}.onnx" for name in random.Random(_SEED).sample(sorted(models), _NODE_TESTS)]
    for path in paths:
        onnx.save(models[path.stem], path)
    return paths


def count_shipped(home: Path, models: list[Path], table: Table, backends: Sequence[str] = BACKENDS) -> None:
    cores = min(os.cpu_count() or 1, len(models))
    with ThreadPoolExecutor(cores) as pool:
        jobs = [pool.submit(_add_and_build, home / str(core), models[core::cores], backends) for core in range(cores)]
    indexes = [job.result() for job in jobs]
    for backend in backends:
        shipped = [entry for index in indexes for entry in index["artifacts"] if entry["target"] == backend]
        verified = sum(bool(entry.get("verified_by")) for entry in shipped)
        table.notes.append(
            f"`{backend}` ships {len(shipped)} of {len(models)} models ({len(shipped) / len(models):.1%}), "
            f"{verified} of them verified."
        )
    for failure in (failure for index in indexes for failure in index["failures"]):
        print(f"  {failure['target']}: {failure['model']}: {failure['reason']}", file=sys.stderr)


def _add_and_build(folder: Path, models: list[Path], backends: Sequence[str]) -> dict[str, list[dict[str, str]]]:
    write_zoo(folder, {})
    (folder / "models.toml").write_text("")
    with open(folder / "bench.log", "wb") as log:
        adding = [sys.executable, str(SCRIPTS / "add_each.py"), ",".join(backends), *map(str, models)]
        for command in (adding, [*DOIT, "--continue"]):
            subprocess.run(command, cwd=folder, stdout=log, stderr=log, check=False)  # some models will fail
    index: dict[str, list[dict[str, str]]] = json.loads((folder / "dist/index.json").read_text())
    return index
