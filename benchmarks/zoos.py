"""zoomake as a contestant."""

import json
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomlkit

from benchmarks.measure import Contestant, remover, run

DOIT = [sys.executable, "-m", "doit"]
REPOSITORY = Path(__file__).parent.parent
SCRIPTS = Path(__file__).parent / "scripts"
EDITS = [
    {"use": "set_input_shapes", "dims": {"batch": 1}},
    {"use": "set_outputs", "outputs": ["y", "t1"]},
    {"use": "rename", "names": {"y": "result"}},
]


def write_zoo(folder: Path, models: Mapping[str, Any]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "dodo.py").write_text("from pipeline.tasks import *\n")
    (folder / "models.toml").write_text(tomlkit.dumps({"models": models}))


def cold(name: str, folder: Path, *options: str) -> Contestant:
    """A build with nothing left of an earlier one, in which every job must run."""
    fresh_start = remover(folder, "build", "dist", ".doit.db*")
    return Contestant(name, folder, [*DOIT, *options], fresh_start, lambda: require_statuses(folder, {"ran"}))


def require_statuses(folder: Path, expected: set[str]) -> None:
    found = {task["status"] for task in json.loads((folder / "build/last-run.json").read_text())["tasks"]}
    if found != expected:
        sys.exit(f"error: the jobs in {folder} ended as {sorted(found)}, and not as {sorted(expected)}")


def script(name: str, folder: Path, *arguments: object) -> None:
    """Run one of the scripts, untimed."""
    folder.mkdir(parents=True, exist_ok=True)
    run([sys.executable, SCRIPTS / name, *map(str, arguments)], folder)
