"""The share of a folder of models that reaches each backend with `zoomake add` and `doit`, and no edit by hand."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.table import Table
from benchmarks.zoos import DOIT, SCRIPTS, write_zoo

BACKENDS = ("tensorrt", "opencv", "openvino", "ax650")


def shares(home: Path, peer_home: Path, rounds: int, table: Table) -> None:
    models = sorted(Path(os.environ.get("ZOOMAKE_CORPUS", ""), "corpus").resolve().glob("*.onnx"))
    if not models:
        table.notes.append("The corpus was left out. ZOOMAKE_CORPUS names a folder whose corpus/ holds .onnx files.")
        return
    cores = min(os.cpu_count() or 1, len(models))
    with ThreadPoolExecutor(cores) as pool:
        indexes = list(pool.map(lambda core: _add_and_build(home / str(core), models[core::cores]), range(cores)))
    for backend in BACKENDS:
        shipped = [entry for index in indexes for entry in index["artifacts"] if entry["target"] == backend]
        verified = sum(bool(entry.get("verified_by")) for entry in shipped)
        table.notes.append(
            f"`{backend}` ships {len(shipped)} of {len(models)} models ({len(shipped) / len(models):.1%}), "
            f"{verified} of them verified."
        )
    for failure in (failure for index in indexes for failure in index["failures"]):
        print(f"  {failure['target']}: {failure['model']}: {failure['reason']}", file=sys.stderr)


def _add_and_build(folder: Path, models: list[Path]) -> dict[str, list[dict[str, str]]]:
    write_zoo(folder, {})
    (folder / "models.toml").write_text("")
    with open(folder / "bench.log", "wb") as log:
        adding = [sys.executable, str(SCRIPTS / "add_each.py"), ",".join(BACKENDS), *map(str, models)]
        for command in (adding, [*DOIT, "--continue"]):
            subprocess.run(command, cwd=folder, stdout=log, stderr=log, check=False)  # some models will fail
    index: dict[str, list[dict[str, str]]] = json.loads((folder / "dist/index.json").read_text())
    return index
