"""Say what the next build would do, and why. Nothing is written or downloaded.

run       the job is out of date
restore   its result is still in build/
maybe     it runs only if a job before it gives a new result
fail      a file that it needs is missing
"""

import argparse
from collections import Counter

from pipeline.cli.output import add_json_option, report, table
from pipeline.engine.zoo import open_zoo
from pipeline.workbench.forecast import forecast

EXAMPLE = """
zoomake plan
zoomake plan build:detector tag:vision
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "tasks", nargs="*", metavar="TASK", help="models, tags or tasks (default: what a bare `doit` builds)"
    )
    add_json_option(parser)


def run(arguments: argparse.Namespace) -> int:
    with open_zoo(writable=False) as zoo:
        rows = forecast(zoo, arguments.tasks)
    due = [row for row in rows if row.action != "fresh"]
    counts = ", ".join(f"{count} {action}" for action, count in Counter(row.action for row in rows).items())
    lines = [*table([[row.action, row.name, row.reason] for row in due]), counts] if due else ["nothing to do"]
    report(arguments, {"tasks": [vars(row) for row in due], "fresh": len(rows) - len(due)}, lines)
    return 0
