"""Timing an artifact's folder with no zoo and no source, from what its artifact.json tells."""

from collections.abc import Collection
from pathlib import Path

import onnx

from pipeline.artifact.description import ARTIFACT_FILE, Artifact, Value, is_sound, model_size, parts_of, read_artifact
from pipeline.backends.base import built_in
from pipeline.backends.registry import BUILT_IN, file_name
from pipeline.checks.chain import Chain
from pipeline.checks.ends import ChainEnds
from pipeline.checks.input_settings import require_known_names
from pipeline.checks.plan import CheckPlan
from pipeline.checks.samples import Sampler
from pipeline.errors import BuildError
from pipeline.graph.elements import element_name
from pipeline.manifest.model import Budget, Verify
from pipeline.measure.timing import Effort, Timing
from pipeline.onnx_io.reader import read_model
from pipeline.store.digest import hash_file, hash_if_file
from pipeline.work.messages import ArtifactSpec
from pipeline.work.target import TargetSpec
from pipeline.work.timing import measure
from pipeline.work.workspace import temporary_workspace

_TYPES = {element_name(number): number for number in onnx.TensorProto.DataType.values()}


def require_artifact(folder: str) -> Artifact:
    artifact = read_artifact(folder)
    if not artifact or not is_sound(artifact):
        fix = "name a folder that `zoomake pull` wrote, or one in dist/MODEL/"
        raise BuildError(f"the folder has no sound {ARTIFACT_FILE}", where=folder, fix=fix)
    for name, sha256 in artifact["files"].items():
        if hash_if_file(f"{folder}/{name}") != sha256:
            raise BuildError(f"{name} is missing or was changed", where=folder, fix="pull or build the artifact again")
    return artifact


def time_folder(folder: str, verify: Verify, threads: int | None, effort: Effort) -> Timing:
    artifact = require_artifact(folder)
    size, backend = model_size(folder, artifact), artifact["backend"]
    if backend not in BUILT_IN:
        return Timing(threads=threads, size_bytes=size, note=f"{backend} is a plug-in, whose runs are not timed")
    with temporary_workspace() as workspace:
        targets = []
        for number, (name, part) in enumerate(parts_of(artifact).items()):
            graph = workspace.folder / f"{number}.onnx"
            graph.write_bytes(_interface_of(part, _onnx_file(folder, backend, name)).SerializeToString())
            spec = ArtifactSpec(backend, "", str(graph), "", part["options"], (), None, artifact["model"], name)
            chain = Chain(graph, hash_file(graph), (), verify, (), workspace.folder / "failing-input.npz")
            targets.append(TargetSpec(spec, chain, folder, budget=Budget(threads=threads)))
        _require_fit(verify, targets)
        return measure(targets, size, effort, with_source=False)


def _onnx_file(folder: str, backend: str, part: str) -> Path | None:
    declared = built_in(backend)
    return Path(folder, file_name(declared.onnx_file, part, declared.files)) if declared.onnx_file else None


def _interface_of(part: Artifact, shipped: Path | None) -> onnx.ModelProto:
    """A model to guess inputs for. A shipped graph also tells which values they may have."""
    if shipped:
        return read_model(shipped)
    inputs, outputs = ([_value(each) for each in part[side]] for side in ("inputs", "outputs"))
    return onnx.helper.make_model(onnx.helper.make_graph([], "interface", inputs, outputs))


def _value(value: Value) -> onnx.ValueInfoProto:
    return onnx.helper.make_tensor_value_info(value["name"], _TYPES.get(value["type"], 0), value["shape"])


def _require_fit(verify: Verify, targets: Collection[TargetSpec]) -> None:
    """No check has seen these settings, and a mistake in them must not lead to a timing of other inputs."""
    files = [ChainEnds.of(target.chain).source for target in targets]
    require_known_names(verify, files, files[0])
    if verify.inputs and len(files) == 1:
        Sampler(CheckPlan(files[0], []), verify, 0).read_data_set()
