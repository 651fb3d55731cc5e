"""Models with gigabytes of external weights: zoomake beside one pass over those bytes."""

import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks.measure import Contestant, bytes_below, race, remover
from benchmarks.table import Table
from benchmarks.zoos import EDITS, SCRIPTS, cold, script, write_zoo

_LAYERS, _FEWER_LAYERS, _WIDTH = 45, 15, 4096


def compare(home: Path, peer_home: Path, rounds: int, table: Table) -> None:
    floor = _generate(home, _LAYERS)
    checked, unchecked = _zoo(home, "edits", EDITS, verify=True), _zoo(home, "unchecked", EDITS, verify=False)
    race([checked, unchecked, floor], rounds)
    table.add("3 GB of weights, three graph edits", checked, floor)
    table.add("The same with `verify = false`", unchecked, floor)
    table.notes.append(_sizes(home, checked))


def narrow(home: Path, peer_home: Path, rounds: int, table: Table) -> None:
    floor = _generate(home, _FEWER_LAYERS)
    checked, unchecked = (_zoo(home, f"fp16-{verify}", ["to_fp16"], verify=verify) for verify in (True, False))
    int4 = _zoo(home, "int4", ["quantize_weights"], verify=False)
    timed = cold("timed", checked.folder)
    for contestant in (checked, unchecked, int4):
        contestant.command = ["env", "ZOOMAKE_UNTIMED=1", *contestant.command]
    race([timed, checked, unchecked, int4, floor], rounds)
    table.add("1 GB of weights, `to_fp16`", timed, floor)
    table.add("The same, untimed", checked, floor)
    table.add("The same, untimed, with `verify = false`", unchecked, floor)
    table.add("1 GB of weights, `quantize_weights`, untimed, with `verify = false`", int4, floor)
    table.notes.append(_sizes(home, checked))


def _generate(home: Path, layers: int) -> Contestant:
    script("generate.py", home, "weights", layers, _WIDTH)
    command = [sys.executable, str(SCRIPTS / "copy_once.py"), "large.onnx.data", "copy"]
    return Contestant("copy, hash and sync once", home, command, remover(home, "copy"))


def _zoo(home: Path, name: str, steps: Sequence[object], *, verify: bool) -> Contestant:
    write_zoo(home / name, {"large": {"source": {"path": "../large.onnx"}, "verify": verify, "steps": steps}})
    return cold(name, home / name)


def _sizes(home: Path, built: Contestant) -> str:
    weights, build = (home / "large.onnx.data").stat().st_size, bytes_below(built.folder / "build")
    return (
        f"With {weights / 1e9:.2f} GB of weights, in tensors of {4 * _WIDTH**2 / 1e6:.0f} MB, "
        f"`build/` takes {build / 1e9:.2f} GB."
    )
