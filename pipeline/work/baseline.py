"""The files that an artifact's speed is compared with: its source's, as the same backend writes them."""

import json
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from pipeline.backends import runner
from pipeline.backends.base import TargetModel
from pipeline.checks.chain import Chain
from pipeline.errors import BuildError
from pipeline.onnx_io.reader import read_skeleton
from pipeline.runtimes.refusal import Refused
from pipeline.store.digest import hash_bytes, hash_file
from pipeline.store.files import remove
from pipeline.util.paths import BASELINES
from pipeline.work.stage import write_stage

_SPEED_OPTIONS = ("fp16", "optimize")


def positions(chain: Chain) -> list[int]:
    """After how many steps a file may stand for the source: none, or else all those before the first that narrows."""
    narrowing = (number for number, stage in enumerate(chain.stages) if stage.changes == "precision")
    return list(dict.fromkeys([0, next(narrowing, len(chain.stages))]))


def is_the_artifact(model: TargetModel, chain: Chain, position: int) -> bool:
    return position == len(chain.stages) and not any(map(model.options.get, _SPEED_OPTIONS))


def write_baseline(model: TargetModel, chain: Chain, position: int, home: Path) -> tuple[TargetModel, Path]:
    """The chain's file at `position`, and the folder below `home` with the backend's files of it.

    A converter may take minutes, so its files are kept, and so is its refusal.
    """
    skeleton = chain.stages[position - 1].path if position else chain.source
    options = {name: False if name in _SPEED_OPTIONS else value for name, value in model.options.items()}
    source = replace(model, model=read_skeleton(skeleton), skeleton=skeleton, original=None, options=options)
    source = replace(source, narrowing=(), allow=())
    folder = home / hash_bytes(json.dumps([hash_file(skeleton), model.part, options], default=str).encode())[:24]
    refusal = folder.with_suffix(".refused")
    if refusal.exists():
        raise Refused(refusal.read_text(encoding="utf-8"))
    if home.is_relative_to(BASELINES) and not home.is_dir():
        remove(home.parent)  # what an older converter wrote
    if not folder.is_dir():
        _write(source, folder, refusal)
    return source, folder


def _write(source: TargetModel, folder: Path, refusal: Path) -> None:
    if not source.declaration.onnx_file and (broken := runner.review(source).error()):
        raise BuildError(broken.what)
    draft = folder.with_suffix(".part")
    try:
        write_stage(source, draft)
        draft.rename(folder)
    except Refused as error:
        with suppress(OSError):
            if not error.timed_out:
                refusal.write_text(error.what, encoding="utf-8")
        raise
    finally:
        remove(draft)
