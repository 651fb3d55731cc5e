"""The emit job's action: an artifact is put together aside, and enters `dist/` in one step."""

from pathlib import Path

from pipeline.backends import runner
from pipeline.backends.base import TargetModel
from pipeline.engine.actions.stage import target_model_of, write_stage, written_ahead
from pipeline.engine.artifact import ARTIFACT_FILE, ARTIFACT_FORMAT, CHECKS_FILE
from pipeline.engine.install import install_artifact
from pipeline.engine.messages import EmitRequest, EmitResult, Files
from pipeline.errors import BuildError
from pipeline.graph.interface import describe
from pipeline.store.digest import hash_bytes
from pipeline.store.files import json_bytes, remove


def emit(request: EmitRequest) -> EmitResult:
    target, stage, destination = target_model_of(request.artifact), Path(request.stage), Path(request.destination)
    try:
        files = _payload(request, target, stage)
        home = destination if request.in_place else stage
        artifact = {
            "format": ARTIFACT_FORMAT,
            **request.provenance,
            **describe(target.model),
            **runner.deployment(target, home),
            "bytes": sum((home / name).stat().st_size for name in files),
            "files": files,
        }
        documents = {
            ARTIFACT_FILE: json_bytes(artifact),
            CHECKS_FILE: json_bytes({"format": ARTIFACT_FORMAT, **request.checks}),
        }
        for name, content in documents.items():
            (stage / name).write_bytes(content)
        warnings = install_artifact(stage, destination, request.written, whole=not request.in_place)
    finally:
        remove(stage)
    result = EmitResult(payload=files, documents={name: hash_bytes(content) for name, content in documents.items()})
    if warnings:
        result["warnings"] = warnings
    return result


def _payload(request: EmitRequest, target: TargetModel, stage: Path) -> Files:
    ahead = written_ahead(stage)
    if request.in_place:
        remove(stage)
        stage.mkdir(parents=True)
        return request.in_place
    if request.checked and stage.is_dir():
        return request.checked
    files = ahead or write_stage(target, stage)
    if request.checked and files != request.checked:
        raise BuildError(
            "the artifact came out with other bytes than those that were checked",
            fix="run `doit -a` on this target, which checks the bytes that it ships",
        )
    return files
