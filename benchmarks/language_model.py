"""The default check of a language model with 8-bit weights, beside the step that makes them."""

import json
import sys
from pathlib import Path

from benchmarks.measure import Contestant, race, run
from benchmarks.table import Table
from benchmarks.zoos import DOIT, cold, write_zoo

_SOURCE = {
    "hf": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "revision": "12fd25f77366fa6b3b4b768ec3050bf629380bac",
    "export": True,
}


def compare(home: Path, peer_home: Path, rounds: int, table: Table) -> None:
    write_zoo(home / "export", {"smol": {"source": _SOURCE, "verify": False}})
    run(DOIT, home / "export")
    measure_check(home, home / "export/dist/smol/onnx/model.onnx", rounds, table)


def measure_check(home: Path, source: Path, rounds: int, table: Table) -> None:
    zoo = home / "zoo"
    write_zoo(zoo, {"smol": {"source": {"path": str(source)}, "steps": [{"use": "quantize_weights", "bits": 8}]}})
    step = cold("its `quantize_weights`", zoo, "step:smol:1-quantize_weights")
    checked = Contestant("the check", zoo, [*DOIT, "check:smol:onnx"])
    race([step, checked], rounds, warm_up=False)
    run(DOIT, zoo)
    verdict = json.loads((checked.folder / "dist/smol/onnx/checks.json").read_text())["equivalence"]["verdict"]
    if verdict != "close":
        sys.exit(f"error: SmolLM2 with 8-bit weights ended as {verdict}, and not as close")
    table.add("The check of SmolLM2-135M with 8-bit weights", checked, step)
    weights = sum(path.stat().st_size for path in source.parent.glob("model.onnx*"))
    table.notes.append(f"SmolLM2 ends as `close`, in {checked.memory / weights:.2f} times its {weights / 1e6:.0f} MB.")
