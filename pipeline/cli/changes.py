"""Compare two indexes, in Markdown: what failed, is stale, changed, was added or was removed, and why.

An index is named by its file, or by the folder or URL that holds it.
"""

import argparse
from dataclasses import asdict

from pipeline.cli.output import add_json_option, report
from pipeline.nightly.changes import compare_indexes, markdown
from pipeline.nightly.indexes import Index, find_index, read_index
from pipeline.report.terminal import warn
from pipeline.store.storage import shown
from pipeline.util.paths import INDEX

EXAMPLE = """
zoomake changes s3://bucket/releases
zoomake changes monday/index.json tuesday/index.json
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("old", metavar="OLD", help="the earlier index")
    parser.add_argument("new", metavar="NEW", nargs="?", default=INDEX, help=f"the later index (default: {INDEX})")
    parser.add_argument("--missing-ok", action="store_true", help="if there is no OLD yet, call every artifact added")
    add_json_option(parser)


def run(arguments: argparse.Namespace) -> int:
    old = find_index(arguments.old) if arguments.missing_ok else read_index(arguments.old)
    if old is None:
        warn(f"there is no index at {shown(arguments.old)}, so every artifact counts as added")
    changes = compare_indexes(old or Index(), read_index(arguments.new))
    report(arguments, asdict(changes), markdown(changes).splitlines())
    return 0
