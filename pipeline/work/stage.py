"""Writing an artifact's files aside, where the check job tries them and the emit job finds them."""

import sys
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import replace
from pathlib import Path

from pipeline.backends import runner
from pipeline.backends.base import TargetModel
from pipeline.errors import BuildError
from pipeline.onnx_io import tensor_refs
from pipeline.onnx_io.reader import read_skeleton
from pipeline.plugins.backends import find_backend
from pipeline.store.digest import blob_name, copy_hashing
from pipeline.store.files import remove
from pipeline.store.modes import make_executable
from pipeline.work.messages import ArtifactSpec, ConvertResult, Files

_WORTH_A_THREAD_BYTES = 8 << 20
_TURN_SECONDS = 0.0002  # the writer waits this long after each system call while a step runs; Python's 5 ms starve it
_USUAL_TURN_SECONDS = sys.getswitchinterval()
_writers = ThreadPoolExecutor(2)
_begun: dict[Path, Future[Files]] = {}


def target_model_of(spec: ArtifactSpec) -> TargetModel:
    skeleton, original = Path(spec.skeleton), Path(spec.original) if spec.original else None
    model = read_skeleton(skeleton)
    plugin = find_backend(spec.backend, spec.plugin) if spec.plugin else None
    return TargetModel(
        spec.backend,
        model,
        skeleton,
        original,
        spec.options,
        spec.allow,
        spec.external_data,
        spec.part,
        plugin,
        spec.name,
        spec.narrowing,
    )


def write_stage(target: TargetModel, stage: Path, converted: ConvertResult | None = None) -> Files:
    """Files that were `converted` already are copied, and the converter does not run again."""
    remove(stage)
    stage.mkdir(parents=True)
    if not converted:
        return dict(sorted(runner.write_artifact(target, stage).items()))
    for name, sha256 in converted["files"].items():
        (stage / name).parent.mkdir(parents=True, exist_ok=True)
        if copy_hashing(target.skeleton.with_name(blob_name(sha256)), stage / name) != sha256:
            raise BuildError(f"the converter's {name} was changed in build/", fix="run `doit -a` on this target")
        if name in converted["executable"]:
            make_executable(stage / name)
    return dict(converted["files"])


def write_ahead(target: TargetModel, stage: Path) -> None:
    """Begin on a large artifact while other jobs go on. Copying and hashing release the GIL, so they run on."""
    if sum(map(tensor_refs.byte_size, target.model.graph.initializer)) >= _WORTH_A_THREAD_BYTES:
        sys.setswitchinterval(_TURN_SECONDS)
        # A user's step may change the current folder meanwhile.
        original = target.original and target.original.absolute()
        anchored = replace(target, skeleton=target.skeleton.absolute(), original=original)
        _begun[stage] = _writers.submit(write_stage, anchored, stage.absolute())


def wait_for_writers() -> None:
    wait(_begun.values())


def written_ahead(stage: Path) -> Files | None:
    """Wait for what `write_ahead` began. After a failure it gives nothing: writing again tells what is wrong."""
    if (writing := _begun.pop(stage, None)) is None:
        return None
    files = None if writing.exception() else writing.result()
    if not _begun:
        sys.setswitchinterval(_USUAL_TURN_SECONDS)
    return files
