"""Build again in an empty folder, reusing only downloads, and compare every file.

Where an artifact differs, the first step with other bytes is named. The exit status is 1 unless all are the same.
"""

import argparse
import tempfile
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

from pipeline.cli.output import add_json_option, report
from pipeline.nightly.reproduce import Finding, reproduce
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
    add_json_option(parser)


def run(arguments: argparse.Namespace) -> int:
    home = Path(tempfile.mkdtemp(prefix="zoomake-reproduce-"))
    try:
        findings = reproduce(arguments.index, arguments.model, home, warn)
    finally:
        kept = str(home) if arguments.keep and any(home.iterdir()) else None
        if not kept:
            remove(home)
    same = sum(finding.status == "same" for finding in findings)
    lines = [line for finding in findings for line in _lines(finding)]
    lines.append(f"{same} of {len(findings)} artifacts were reproduced byte for byte")
    lines += [f"the second build is in {kept}"] if kept else []
    report(arguments, {"artifacts": list(map(asdict, findings)), "folder": kept}, lines)
    return int(same != len(findings))


def _lines(finding: Finding) -> Iterator[str]:
    yield f"{finding.status:<8} {finding.artifact}"
    if finding.task:
        yield f"  {'first to differ' if finding.status == 'differs' else 'in'}: {finding.task}"
    if finding.files:
        yield f"  files: {', '.join(finding.files)}"
    yield from (f"  {reason}" for reason in finding.reasons)
