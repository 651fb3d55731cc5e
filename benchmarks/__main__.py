"""Run zoomake beside its alternatives, and print the medians as Markdown. Progress goes to standard error."""

import argparse
import compileall
import importlib.metadata
import os
import platform
import re
import shutil
import sys
from functools import partial
from pathlib import Path

from benchmarks import corpus, int8, language_model, large, many, minilm, optimize, peers, timing
from benchmarks.table import Table
from benchmarks.zoos import REPOSITORY

_BENCHMARKS = {
    "int8": (int8.compare, 61),
    "optimize": (optimize.compare, 61),
    "minilm": (minilm.compare, 9),
    "weights": (large.compare, 3),
    "narrowing": (large.narrow, 3),
    "language-model": (language_model.compare, 3),
    "models": (many.beside_doit, 3),
    "more-models": (many.more_models, 2),
    "more-nodes": (many.more_nodes, 3),
    "corpus": (corpus.shares, 1),
    "node-tests": (corpus.node_test_shares, 1),
    "timing": (timing.compare, 10),
}
_ROWS = {f"optimize:{row}": (partial(optimize.compare, names=[row]), 61) for row in optimize.ROWS}
"""Parts of a benchmark, to be named one by one."""
_KEPT = ("timing",)
"""Those whose folders hold what is dear to build."""


def main() -> None:
    parser = argparse.ArgumentParser(prog="./doit bench --", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(_BENCHMARKS)} (default: all)")
    parser.add_argument("--peers", action="store_true", help="first install the peers (several GB)")
    parser.add_argument("--rounds", type=int, help="how many runs of each count (default: 1 to 61)")
    parser.add_argument("--folder", type=Path, default=REPOSITORY / ".bench", help="where to work; needs 20 GB")
    arguments = parser.parse_args()
    if unknown := sorted(set(arguments.names) - {*_BENCHMARKS, *_ROWS}):
        parser.error(f"there is no benchmark {unknown[0]}; choose from {', '.join([*_BENCHMARKS, *_ROWS])}")
    if arguments.rounds is not None and arguments.rounds < 1:
        parser.error("--rounds must be 1 or more")
    if sys.platform != "linux" or not shutil.which("make"):
        parser.error("the benchmarks need Linux, where they read memory from /proc, and make")
    home = arguments.folder.resolve()
    if arguments.peers:
        peers.install(home / "peers")
    compileall.compile_dir(REPOSITORY / "pipeline", quiet=1)
    table = Table()
    for name in arguments.names or _BENCHMARKS:
        print(name, file=sys.stderr)
        benchmark, rounds = _ROWS.get(name) or _BENCHMARKS[name]
        work = home / f"work-{name.replace(':', '-')}"
        if name not in _KEPT:
            shutil.rmtree(work, ignore_errors=True)
        benchmark(work, home / "peers", arguments.rounds or rounds, table)
        if name not in _KEPT:
            shutil.rmtree(work)
    table.notes.append(_machine())
    print(table)


def _machine() -> str:
    named = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    libraries = ("doit", "onnx", "onnx-graphsurgeon", "onnxruntime", "numpy")
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in libraries)
    return (
        f"{named[1] if named else platform.machine()}, {os.cpu_count()} cores, {memory:.0f} GiB; "
        f"Python {platform.python_version()}, {versions}."
    )


if __name__ == "__main__":
    main()
