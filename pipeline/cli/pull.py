"""Fetch one artifact of a release into a folder, whole or not at all. It needs no zoo.

Every file must have the hash that the index gives. An earlier artifact in the folder is replaced, and other files stay.
A folder that was pulled with --key remembers it, and refuses an unsigned release, another key and an older release.
"""

import argparse
from dataclasses import asdict

from pipeline.cli.common.output import report
from pipeline.release.pull import pull
from pipeline.report.terminal import warn
from pipeline.util.units import size_text

EXAMPLE = """
zoomake pull s3://bucket/releases detector:tensorrt /srv/models/detector
zoomake pull https://example.org/releases detector:onnx detector --key release-key.pub
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("release", metavar="RELEASE", help="a release or a dist/: a folder, s3:// or http(s)://")
    parser.add_argument("artifact", metavar="MODEL:TARGET", help="the artifact")
    parser.add_argument("folder", metavar="FOLDER", help="where to put it")
    parser.add_argument("--allow-stale", action="store_true", help="take it even if the index calls it stale")
    parser.add_argument("--key", metavar="KEY.pub", help="take only what this key signed, under this name")
    parser.add_argument("--forget-key", action="store_true", help="drop the key that the folder remembers")
    parser.add_argument("--allow-older", action="store_true", help="take a signed release older than the folder's")


def run(arguments: argparse.Namespace) -> int:
    pulled = pull(
        arguments.release,
        arguments.artifact,
        arguments.folder,
        allow_stale=arguments.allow_stale,
        key_file=arguments.key,
        forget_key=arguments.forget_key,
        allow_older=arguments.allow_older,
    )
    name = f"{pulled.model}:{pulled.target}"
    done = f"pulled {name} into {pulled.folder} ({size_text(pulled.bytes_fetched)} fetched)"
    line = done if pulled.changed else f"{pulled.folder} holds {name} already"
    if pulled.signed_by:
        line += f"; signed with the key {pulled.signed_by[:16]}"
    report(arguments, asdict(pulled), [line])
    warn(*pulled.warnings)
    return 0
