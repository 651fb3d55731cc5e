"""The convert job's action: a converter's files become blobs beside the model that they were made from."""

from pathlib import Path

from pipeline.backends import runner
from pipeline.store.digest import keep_as_blob
from pipeline.store.files import remove
from pipeline.store.modes import is_executable
from pipeline.work.messages import ArtifactSpec, ConvertResult
from pipeline.work.stage import target_model_of, write_stage


def convert(artifact: ArtifactSpec, stage: Path) -> ConvertResult:
    model = target_model_of(artifact)
    if broken := runner.review(model).error():  # a rule says more than a converter's crash, and sooner
        raise broken
    try:
        files = write_stage(model, stage)
        # Some file systems mark every file as a program, and only a plug-in writes any.
        executable = [name for name in files if model.plugin and is_executable(stage / name)]
        for name, sha256 in files.items():
            keep_as_blob(stage / name, sha256, model.skeleton.parent)
    finally:
        remove(stage)
    return {"files": files, "executable": executable}
