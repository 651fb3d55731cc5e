"""Make a zoo in this folder: models.toml, dodo.py, and tiny sample models that build offline.

A file that exists is left as it is.
"""

import argparse
import os
from pathlib import Path

from pipeline.cli.common.new_zoo import DODO, IMPORT, create_missing, zoo_files
from pipeline.cli.common.output import report, table
from pipeline.report.terminal import warn
from pipeline.util.paths import MANIFEST_FILE

EXAMPLE = """
zoomake init
doit
"""

_PACKAGE = Path(__file__).parent.parent
_SAMPLES = _PACKAGE / "samples"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none of its own."""


def run(arguments: argparse.Namespace) -> int:
    models = [] if os.path.lexists(MANIFEST_FILE) else sorted(_SAMPLES.glob("*.onnxtxt"))
    files = {f"samples/{model.name}": model.read_bytes() for model in models}
    files |= zoo_files((_SAMPLES / MANIFEST_FILE).read_bytes())
    created = create_missing(files)
    kept = [name for name in files if name not in created]
    lines = table([["kept" if name in kept else "created", name] for name in files])
    report(arguments, {"created": created, "kept": kept}, [*lines, "", "`doit` builds the zoo into dist/"])
    if not (os.path.isfile(DODO) and b"pipeline.tasks" in Path(DODO).read_bytes()):
        warn(f"{DODO} does not load the zoo's tasks; add this line to it: {IMPORT}")
    for name in ("pipeline.py", "pipeline/__init__.py"):
        if os.path.isfile(name) and not os.path.samefile(name, _PACKAGE / "__init__.py"):
            warn(f'{name} hides zoomake\'s package "pipeline" from doit; rename it, or make the zoo in a sub-folder')
    return 0
