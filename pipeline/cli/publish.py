"""Send dist/ to a folder or to S3, so that a reader never meets half a release.

Each artifact goes to DEST/<model>/<target>/<its hash>/, unless it is there already. DEST/index.json is replaced last.
"""

import argparse
from dataclasses import asdict

from pipeline.cli.common.output import add_json_option, report, table
from pipeline.release.publish import publish
from pipeline.report.terminal import warn
from pipeline.store.storage import shown
from pipeline.util.units import size_text

EXAMPLE = """
zoomake publish /srv/models
zoomake publish s3://bucket/releases
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("destination", metavar="DEST", help="a folder, or s3://bucket/prefix")
    add_json_option(parser)


def run(arguments: argparse.Namespace) -> int:
    release = publish(arguments.destination, warn)
    rows = [
        *(["sent", name, ""] for name in release.sent),
        *(["kept", name, "it failed or was not built, so the last release's stays, stale"] for name in release.kept),
        *(["missing", name, "it failed or was not built, and no earlier release has it"] for name in release.missing),
        *(["dropped", name, "it is no longer in the manifest, so it leaves the index"] for name in release.dropped),
    ]
    total = (
        f"published to {shown(arguments.destination)}: {len(release.sent)} sent ({size_text(release.bytes_sent)}), "
        f"{len(release.present)} there already"
    )
    report(arguments, asdict(release), [*table(rows), total])
    return 0
