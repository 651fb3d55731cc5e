"""Build again in an empty folder, reusing only downloads, and compare every file.

Where an artifact differs, the first step with other bytes is named. The exit status is 1 unless all are the same.
An entry that the index calls stale is not expected to be. Of a file that cannot be made twice, what goes into it is
compared.
"""

import argparse
import tempfile
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

from pipeline.cli.common.output import report
from pipeline.release.reproduce import Reproduction, reproduce
from pipeline.report.terminal import warn
from pipeline.store.files import remove

EXAMPLE = """
zoomake reproduce
zoomake reproduce s3://bucket/releases/index.json --model detector
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "index", metavar="INDEX", nargs="?", help="a published index.json (default: compare with dist/)"
    )
    parser.add_argument("--model", action="append", default=[], metavar="NAME", help="only this model; may be repeated")
    parser.add_argument("--keep", action="store_true", help="leave the second build, for `zoomake diff`")


def run(arguments: argparse.Namespace) -> int:
    home = Path(tempfile.mkdtemp(prefix="zoomake-reproduce-"))
    try:
        results = reproduce(arguments.index, arguments.model, home, warn)
    finally:
        kept = str(home) if arguments.keep and any(home.iterdir()) else None
        if not kept:
            remove(home)
    same = sum(result.status == "same" for result in results)
    lines = [line for result in results for line in _lines(result)]
    stale = sum(result.status == "stale" for result in results)
    varying = sum(result.status == "varies" for result in results)
    total = f"{same} of {len(results) - stale} artifacts were reproduced byte for byte"
    total += f", and {varying} up to what the compiler is given" if varying else ""
    lines.append(total + (f", not counting {stale} that the index calls stale" if stale else ""))
    lines += [f"the second build is in {kept}"] if kept else []
    report(arguments, {"artifacts": list(map(asdict, results)), "folder": kept}, lines)
    return int(not same + varying or same + varying + stale != len(results))


def _lines(result: Reproduction) -> Iterator[str]:
    yield f"{result.status:<8} {result.artifact}"
    if result.task:
        yield f"  {'first to differ' if result.files else 'in'}: {result.task}"
    if result.files:
        yield f"  files: {', '.join(result.files)}"
    yield from (f"  {reason}" for reason in result.reasons)
