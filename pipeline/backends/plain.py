"""The `onnx` backend."""

from pathlib import Path

from pipeline.backends.base import TargetModel, backend
from pipeline.backends.findings import Review
from pipeline.backends.optimizer_faults import check_int8_pairs
from pipeline.backends.registry import MODEL_FILE
from pipeline.backends.rules import RUNTIME_FAULT
from pipeline.backends.script import literal


def _deploy_hint(target: TargetModel) -> str:
    return f"import onnx\nmodel = onnx.load({literal(target.file(MODEL_FILE))})"


def apply_rules(target: TargetModel, review: Review) -> None:
    check_int8_pairs(review, target.model)


@backend(
    name="onnx",
    files=[MODEL_FILE],
    onnx_file=MODEL_FILE,
    rules=apply_rules,
    rule_names=(RUNTIME_FAULT,),
    timed=True,
    deploy=_deploy_hint,
)
def write(target: TargetModel, folder: Path) -> dict[str, str]:
    """A checked ONNX file, for any runtime"""
    return target.write_model(folder)
