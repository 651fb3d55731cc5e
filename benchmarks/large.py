"""A model with 3 GB of external weights: zoomake beside one pass over those bytes."""

import sys
from pathlib import Path

from benchmarks.measure import Contestant, bytes_below, race, remover
from benchmarks.table import Table
from benchmarks.zoos import EDITS, SCRIPTS, cold, script, write_zoo

_LAYERS, _WIDTH = 45, 4096


def compare(home: Path, peer_home: Path, rounds: int, table: Table) -> None:
    script("generate.py", home, "weights", _LAYERS, _WIDTH)
    source = {"path": "../large.onnx"}
    write_zoo(home / "edits", {"large": {"source": source, "verify": False, "steps": EDITS}})
    write_zoo(home / "fp16", {"large": {"source": source, "verify": False, "steps": ["to_fp16"]}})
    edits, narrowing = cold("three edits", home / "edits"), cold("to_fp16", home / "fp16")
    command = [sys.executable, str(SCRIPTS / "copy_once.py"), "large.onnx.data", "copy"]
    floor = Contestant("copy, hash and sync once", home, command, remover(home, "copy"))
    race([edits, narrowing, floor], rounds)
    table.add("3 GB of weights, three graph edits", edits, floor)
    table.add("3 GB of weights, `to_fp16`", narrowing, floor)
    size, first, second = ((home / "large.onnx.data").stat().st_size, *map(_built, (edits, narrowing)))
    table.notes.append(
        f"The weights take {size / 1e9:.2f} GB, and the largest tensor {4 * _WIDTH**2 / 1e6:.0f} MB. `build/` takes "
        f"{first / 1e9:.2f} GB after the edits, and {second / 1e9:.2f} GB after `to_fp16`."
    )


def _built(contestant: Contestant) -> int:
    return bytes_below(contestant.folder / "build")
