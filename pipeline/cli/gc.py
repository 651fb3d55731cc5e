"""Free what the manifest no longer reaches in build/ and dist/, and trim a shared cache.

Only files that zoomake wrote are removed. The cache is touched only with --max-age or --max-size.
"""

import argparse
import os

from pipeline.cli.common.output import report, table
from pipeline.engine.freshness import Freshness
from pipeline.engine.garbage import remove_garbage
from pipeline.engine.zoo import open_zoo
from pipeline.errors import BuildError
from pipeline.report.index import refresh_index
from pipeline.store.cache import cache_location
from pipeline.store.cache_trimming import trim
from pipeline.store.storage import shown
from pipeline.util.paths import DIST, MANIFEST_FILE
from pipeline.util.settings import is_on
from pipeline.util.units import parse_age, parse_size, size_text

EXAMPLE = """
zoomake gc --dry-run
zoomake gc --max-age 30d --max-size 50GB
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dry-run", action="store_true", help="say what would go, and remove nothing")
    parser.add_argument(
        "--max-age", metavar="AGE", help="drop cache entries unused for this long: 12h, 30d, 8w; plain numbers are days"
    )
    parser.add_argument(
        "--max-size",
        metavar="SIZE",
        help="drop the longest unused until the cache fits: 500MB, 20GB; plain numbers are bytes",
    )
    parser.add_argument("--cache", metavar="LOCATION", help="trim only this cache, and leave any zoo alone")


def run(arguments: argparse.Namespace) -> int:
    age = None if arguments.max_age is None else parse_age(arguments.max_age, "--max-age")
    size = None if arguments.max_size is None else parse_size(arguments.max_size, "--max-size")
    limited, dry_run = age is not None or size is not None, arguments.dry_run
    if arguments.cache is not None and not limited:
        raise BuildError("--cache needs a limit to trim to", fix="add --max-age or --max-size")
    removal, freed = ("would remove", "would free") if dry_run else ("removed", "freed")
    document: dict[str, object] = {"dry_run": dry_run}
    lines = []
    if arguments.cache is not None or (limited and not os.path.exists(MANIFEST_FILE)):
        location = _trimmable(cache_location("") if arguments.cache is None else arguments.cache, dry_run)
    else:
        with open_zoo(writable=not dry_run and os.path.exists(MANIFEST_FILE)) as zoo:
            location = _trimmable(cache_location(zoo.manifest.cache), dry_run) if limited else ""
            freshness = Freshness(zoo)
            document["removed"] = removed = remove_garbage(freshness, dry_run=dry_run)
            if not dry_run and os.path.isdir(DIST):
                refresh_index(freshness)
        lines += table([[removal, path, size_text(count)] for path, count in removed.items()])
        lines.append(f"{freed} {size_text(sum(removed.values()))} in build/ and dist/")
    if location:
        trimmed = trim(location, age, size, dry_run=dry_run)
        document["cache"] = {"location": shown(location), "removed": trimmed.removed, "bytes_left": trimmed.bytes_left}
        lines.append(
            f"{freed} {size_text(sum(trimmed.removed.values()))} ({len(trimmed.removed)} entries) in the cache "
            f"{shown(location)}, leaving {size_text(trimmed.bytes_left)}"
        )
    report(arguments, document, lines)
    return 0


def _trimmable(location: str, dry_run: bool) -> str:
    if not location.strip():
        raise BuildError("there is no shared cache to trim", fix="name one with --cache or ZOOMAKE_CACHE")
    if is_on("ZOOMAKE_CACHE_READONLY") and not dry_run:
        raise BuildError("ZOOMAKE_CACHE_READONLY forbids trimming the cache", fix="unset it, or add --dry-run")
    return location
