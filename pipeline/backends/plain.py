"""The `onnx` backend: a checked file, with no rules and no load."""

from pathlib import Path
from typing import TYPE_CHECKING

from pipeline.backends.base import LoadResult, TargetModel
from pipeline.backends.findings import Review
from pipeline.backends.registry import MODEL_FILE

if TYPE_CHECKING:
    from pipeline.checks.trial import Trial

RULES: tuple[str, ...] = ()


def apply_rules(target: TargetModel, review: Review) -> None:
    """Any valid model passes."""


def write(target: TargetModel, folder: Path) -> dict[str, str]:
    return target.write_model(folder)


def load(target: TargetModel, folder: Path, trial: "Trial | None") -> LoadResult:
    return LoadResult("rules-only")


def deploy_hint(target: TargetModel) -> str:
    return f'import onnx\nmodel = onnx.load("{MODEL_FILE}")'
