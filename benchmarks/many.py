"""Many small models, and many nodes: zoomake beside bare doit, and beside itself at a tenth of the size."""

from pathlib import Path

from benchmarks.measure import Contestant, race, remover
from benchmarks.table import Table
from benchmarks.zoos import DOIT, EDITS, cold, require_statuses, script, write_zoo

_MODELS, _NODES, _FEW_NODES = 1000, 10_000, 4
_STEPS = [*EDITS, {"use": "set_metadata", "values": {"owner": "benchmark"}}]
_BARE_DODO = """
def task_copy():
    for model in range({count}):
        files = [f"sources/m{{model}}.onnx", *(f"out/m{{model}}.{{step}}.onnx" for step in range(4))]
        for before, after in zip(files, files[1:]):
            yield {{"name": after, "actions": [["cp", before, after]], "file_dep": [before], "targets": [after]}}
"""


def beside_doit(home: Path, peer_home: Path, rounds: int, table: Table) -> None:
    zoo, bare = _zoo(home / "zoo", _MODELS, _FEW_NODES), home / "bare"
    script("generate.py", bare, "chains", _MODELS, _FEW_NODES)
    (bare / "dodo.py").write_text(_BARE_DODO.format(count=_MODELS))
    (bare / "out").mkdir(exist_ok=True)
    ours, parallel = cold("zoomake `-n 1`", zoo), cold("-n 2", zoo, "-n", "2")
    theirs = Contestant("bare doit, 4,000 `cp`", bare, DOIT, remover(bare, "out/*", ".doit.db*"))
    race([ours, parallel, theirs], rounds)
    table.add("1,000 small models, cold", ours, theirs)
    table.add("1,000 small models, cold, `-n 2`", parallel, ours)
    idle = [
        Contestant("zoomake", zoo, DOIT, inspect=lambda: require_statuses(zoo, {"fresh"})),
        Contestant("bare doit", bare, DOIT),
    ]
    race(idle, 3 * rounds)
    table.add("1,000 small models, nothing to do", *idle)


def more_models(home: Path, peer_home: Path, rounds: int, table: Table) -> None:
    usual = cold("zoomake, 1,000 models", _zoo(home / "usual", _MODELS, _FEW_NODES))
    larger = cold("10,000 models", _zoo(home / "larger", 10 * _MODELS, _FEW_NODES))
    race([usual, larger], rounds, warm_up=False)
    table.add("10,000 small models, cold", larger, usual)


def more_nodes(home: Path, peer_home: Path, rounds: int, table: Table) -> None:
    """With one more step, which goes through graphsurgeon."""
    usual = cold("zoomake, 10,000 nodes", _zoo(home / "usual", 1, _NODES, "remove_uint8_casts"))
    larger = cold("100,000 nodes", _zoo(home / "larger", 1, 10 * _NODES, "remove_uint8_casts"))
    race([usual, larger], rounds)
    table.add("One model of 100,000 nodes, cold", larger, usual)


def _zoo(folder: Path, models: int, nodes: int, *first_steps: str) -> Path:
    script("generate.py", folder, "chains", models, nodes)
    entry = {"verify": False, "steps": [*first_steps, *_STEPS]}
    write_zoo(folder, {f"m{n}": {"source": {"path": f"sources/m{n}.onnx"}} | entry for n in range(models)})
    return folder
