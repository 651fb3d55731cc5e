"""The emit job's action: an artifact is put together aside, and enters `dist/` in one step."""

import errno
import os
import shutil
from pathlib import Path

from pipeline.backends import runner
from pipeline.backends.base import TargetModel
from pipeline.engine.actions.stage import target_model_of, write_stage, written_ahead
from pipeline.engine.artifact import ARTIFACT_FILE, ARTIFACT_FORMAT, CHECKS_FILE, read_artifact
from pipeline.engine.messages import EmitRequest, EmitResult, Files
from pipeline.errors import BuildError
from pipeline.graph.interface import describe
from pipeline.store.digest import hash_bytes
from pipeline.store.files import install_files, json_bytes, remove, replace_folder, sync_file, temp_path_for


def emit(request: EmitRequest) -> EmitResult:
    target, stage, destination = target_model_of(request.artifact), Path(request.stage), Path(request.destination)
    try:
        files = _payload(request, target, stage)
        home = destination if request.in_place else stage
        artifact = {
            "format": ARTIFACT_FORMAT,
            **request.provenance,
            **describe(target.model),
            "deploy": runner.deploy_hint(target),
            "bytes": sum((home / name).stat().st_size for name in files),
            "files": files,
        }
        documents = {
            ARTIFACT_FILE: json_bytes(artifact),
            CHECKS_FILE: json_bytes({"format": ARTIFACT_FORMAT, **request.checks}),
        }
        for name, content in documents.items():
            (stage / name).write_bytes(content)
        _install(stage, destination, whole=not request.in_place)
    finally:
        remove(stage)
    return {"payload": files, "documents": {name: hash_bytes(content) for name, content in documents.items()}}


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


def _install(stage: Path, destination: Path, whole: bool) -> None:
    if whole:
        _keep_foreign_files(destination, stage)
    try:
        _move(stage, destination, whole)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        nearby = temp_path_for(destination)  # dist/ is on another file system
        remove(nearby)
        try:
            _move(Path(shutil.copytree(stage, nearby, symlinks=True)), destination, whole)
        finally:
            remove(nearby)


def _move(stage: Path, destination: Path, whole: bool) -> None:
    if not whole:
        install_files({file: destination / file.name for file in stage.iterdir()})
        return
    for file in stage.iterdir():
        sync_file(file)
    replace_folder(stage, destination)


def _keep_foreign_files(destination: Path, stage: Path) -> None:
    """What the user put beside the last artifact is not ours to delete."""
    if not (last := read_artifact(destination)):
        return
    ours = {*last["files"], *os.listdir(stage)}
    for entry in destination.iterdir():
        if entry.name in ours:
            continue
        if entry.is_dir() and not entry.is_symlink():
            shutil.copytree(entry, stage / entry.name, symlinks=True)
        else:
            shutil.copy2(entry, stage / entry.name, follow_symlinks=False)
