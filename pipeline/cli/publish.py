"""Send dist/ to a folder or to S3, so that a reader never meets half a release.

Each artifact goes to DEST/<model>/<target>/<its hash>/, unless it is there already. DEST/index.json is replaced last,
after the bill of materials DEST/bom.cdx.json.
"""

import argparse
from dataclasses import asdict

from pipeline.cli.common.output import report, table
from pipeline.release.publish import publish
from pipeline.report.terminal import warn
from pipeline.store.storage import shown
from pipeline.util.units import size_text

EXAMPLE = """
zoomake publish /srv/models
zoomake publish s3://bucket/releases --sign release-key.pem
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("destination", metavar="DEST", help="a folder, or s3://bucket/prefix")
    signing = parser.add_mutually_exclusive_group()
    signing.add_argument("--sign", metavar="KEY.pem", help="sign each artifact and the index with this P-256 key")
    signing.add_argument("--unsigned", action="store_true", help="replace a signed release with an unsigned one")


def run(arguments: argparse.Namespace) -> int:
    release = publish(arguments.destination, warn, key_file=arguments.sign, unsigned=arguments.unsigned)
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
    if release.signed_by:
        total += f"; signed with the key {release.signed_by[:16]}"
    report(arguments, asdict(release), [*table(rows), total])
    return 0
