"""The emit job's action: an artifact is put together aside, and enters `dist/` in one step."""

from pathlib import Path
from typing import Any

from pipeline.artifact.checks import CHECKS_FILE
from pipeline.artifact.description import ARTIFACT_FILE, Artifact, Contents, describe_artifact, require_distinct
from pipeline.artifact.install import install_artifact
from pipeline.backends import runner
from pipeline.backends.base import TargetModel
from pipeline.errors import BuildError
from pipeline.graph.interface import describe
from pipeline.manifest.names import require_listable
from pipeline.sources.redaction import Redactor, map_texts, without_zoo_folder
from pipeline.store.digest import copy_hashing, hash_bytes
from pipeline.store.files import json_bytes, remove
from pipeline.store.modes import make_executable
from pipeline.util.paths import STATE
from pipeline.work.messages import EmitRequest, EmitResult, Files, StagedModel
from pipeline.work.stage import target_model_of, write_stage, written_ahead


def emit(request: EmitRequest) -> EmitResult:
    """The first model's stage becomes the artifact's folder."""
    targets = [target_model_of(model.artifact) for model in request.models]
    stage, destination = Path(request.models[0].stage), Path(request.destination)
    try:
        ahead = [written_ahead(Path(model.stage)) for model in request.models]
        if request.in_place:
            remove(stage)
            stage.mkdir(parents=True)
        files = request.in_place or _assemble(request, targets, ahead, stage)
        home = destination if request.in_place else stage
        description = _description(request, targets, home, files)
        documents = {ARTIFACT_FILE: json_bytes(description), CHECKS_FILE: request.checks}
        for name, content in documents.items():
            (stage / name).write_bytes(content)
        warnings = install_artifact(stage, destination, request.written, whole=not request.in_place, aside=Path(STATE))
    finally:
        for model in request.models:
            remove(Path(model.stage))
    result = EmitResult(payload=files, documents={name: hash_bytes(content) for name, content in documents.items()})
    if "executable" in description:
        result["executable"] = description["executable"]
    if warnings:
        result["warnings"] = warnings
    return result


def _assemble(request: EmitRequest, targets: list[TargetModel], ahead: list[Files | None], stage: Path) -> Files:
    """Gather every model's files and the side files in `stage`."""
    written = [_model_files(*each) for each in zip(request.models, targets, ahead, strict=True)]
    names = [*(name for files in written for name in files), *(name for name, _ in request.side_files)]
    for name in names:
        require_listable(name, name)
    require_distinct([*names, ARTIFACT_FILE, CHECKS_FILE])
    runner.check_paths(targets[0], names)
    for model, files in zip(request.models[1:], written[1:], strict=True):
        for name in files:
            Path(model.stage, name).replace(_room_for(stage / name))
    side_files = {name: copy_hashing(Path(file), _room_for(stage / name)) for name, file in request.side_files}
    for name in request.executable:
        make_executable(stage / name)
    return dict(sorted(entry for files in (*written, side_files) for entry in files.items()))


def _model_files(model: StagedModel, target: TargetModel, ahead: Files | None) -> Files:
    """Put one model's files in its own stage."""
    stage = Path(model.stage)
    if model.checked and stage.is_dir():
        return model.checked
    files = ahead or write_stage(target, stage, model.artifact.converted)
    if model.checked and files != model.checked:
        raise BuildError(
            "the artifact came out with other bytes than those that were checked",
            fix="run `doit -a` on this target, which checks the bytes that it ships",
        )
    return files


def _executable(request: EmitRequest) -> list[str]:
    converted = filter(None, (model.artifact.converted for model in request.models))
    return sorted([*request.executable, *(name for each in converted for name in each["executable"])])


def _description(request: EmitRequest, targets: list[TargetModel], home: Path, files: Files) -> Artifact:
    models = {
        model.part: {**model.provenance, **describe(target.model), **_deployment(model, target, home, request.redactor)}
        for model, target in zip(request.models, targets, strict=True)
    }
    contents = Contents(bytes=sum((home / name).stat().st_size for name in files), files=files)
    if executable := _executable(request):
        contents["executable"] = executable
    return describe_artifact(request.provenance, models, contents)


def _deployment(model: StagedModel, target: TargetModel, home: Path, redactor: Redactor) -> dict[str, Any]:
    """A plug-in is given the folder's whole path and its options, and may repeat them."""
    told = runner.deployment(target, home)
    if model.artifact.plugin:
        told = map_texts(told, lambda text: without_zoo_folder(redactor.without_known(text)))
    return told


def _room_for(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path
