"""The `onnx` backend."""

from pathlib import Path

from pipeline.backends.base import TargetModel, backend
from pipeline.backends.registry import MODEL_FILE
from pipeline.backends.script import literal


def _deploy_hint(target: TargetModel) -> str:
    return f"import onnx\nmodel = onnx.load({literal(target.file(MODEL_FILE))})"


@backend(name="onnx", files=[MODEL_FILE], onnx_file=MODEL_FILE, rule_names=(), timed=True, deploy=_deploy_hint)
def write(target: TargetModel, folder: Path) -> dict[str, str]:
    """A checked ONNX file, with no rules"""
    return target.write_model(folder)
