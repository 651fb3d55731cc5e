"""Make a zoo in this folder: models.toml, dodo.py, and tiny sample models that build offline.

A file that exists is left as it is.
"""

import argparse
import os
from pathlib import Path

from pipeline.cli.common.output import add_json_option, report, table
from pipeline.report.terminal import warn
from pipeline.util.paths import MANIFEST_FILE

EXAMPLE = """
zoomake init
doit
"""

_PACKAGE = Path(__file__).parent.parent
_SAMPLES = _PACKAGE / "samples"
_DODO, _IMPORT = "dodo.py", "from pipeline.tasks import *"
_IGNORED = b"/build/\n/dist/\n.doit.db*\n__pycache__/\n"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_json_option(parser)


def run(arguments: argparse.Namespace) -> int:
    models = [] if os.path.lexists(MANIFEST_FILE) else sorted(_SAMPLES.glob("*.onnxtxt"))
    files = {f"samples/{model.name}": model.read_bytes() for model in models} | {
        MANIFEST_FILE: (_SAMPLES / MANIFEST_FILE).read_bytes(),
        _DODO: f"{_IMPORT}\n".encode(),
        ".gitignore": _IGNORED,
    }
    kept = [name for name in files if os.path.lexists(name)]
    created = [name for name in files if name not in kept]
    for name in created:
        _create(Path(name), files[name])
    lines = table([["kept" if name in kept else "created", name] for name in files])
    report(arguments, {"created": created, "kept": kept}, [*lines, "", "`doit` builds the zoo into dist/"])
    if not (os.path.isfile(_DODO) and b"pipeline.tasks" in Path(_DODO).read_bytes()):
        warn(f"{_DODO} does not load the zoo's tasks; add this line to it: {_IMPORT}")
    for name in ("pipeline.py", "pipeline/__init__.py"):
        if os.path.isfile(name) and not os.path.samefile(name, _PACKAGE / "__init__.py"):
            warn(f'{name} hides zoomake\'s package "pipeline" from doit; rename it, or make the zoo in a sub-folder')
    return 0


def _create(path: Path, content: bytes) -> None:
    path.parent.mkdir(exist_ok=True)
    with open(path, "xb") as file:
        try:
            file.write(content)
            file.flush()
        except OSError:
            path.unlink()  # the next run would keep the stump
            raise
