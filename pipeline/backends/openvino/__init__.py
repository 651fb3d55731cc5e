"""The `openvino` backend. OpenVINO itself writes the files, so its converter has the last word."""

from pathlib import Path
from typing import TYPE_CHECKING

from pipeline.backends import loading, rules
from pipeline.backends.base import LoadResult, TargetModel
from pipeline.backends.findings import Review
from pipeline.backends.operator_table import read_table
from pipeline.backends.registry import OPENVINO_FILES
from pipeline.errors import missing_extra
from pipeline.runtimes import openvino
from pipeline.runtimes.refusal import Refused
from pipeline.store.digest import hash_file

if TYPE_CHECKING:
    from pipeline.checks.trial import Trial

RULES = ("operator",)

_NAME = "OpenVINO"
_XML = OPENVINO_FILES[0]
_DOMAINS = ("com.microsoft", "org.openvinotoolkit", "org.pytorch", "mmdeploy")


def apply_rules(target: TargetModel, review: Review) -> None:
    operators = read_table(__package__, "openvino")
    rules.check_operators(review, target.model, _NAME, _DOMAINS, operators.operators)
    if target.external_data is not None:
        review.notes.append("external_data has no effect here: the weights are always in model.bin")
    review.notes.append(operators.citation)


def write(target: TargetModel, folder: Path) -> dict[str, str]:
    if loading.without_extra(_NAME, "openvino", "openvino"):
        raise missing_extra("the openvino backend", "openvino")
    fp16 = bool(target.options.get("fp16"))
    try:
        loading.call(_NAME, openvino.convert, target.skeleton.absolute(), folder / _XML, fp16)
    except Refused as refusal:
        refusal.fix = refusal.fix or (
            "if it names an operator that it lacks, replace that in a step of your own; "
            "if it cannot tell a shape or a rank, try set_input_shapes and fold_constants"
        )
        raise
    return {name: hash_file(folder / name) for name in OPENVINO_FILES}


def load(target: TargetModel, folder: Path, trial: "Trial | None") -> LoadResult:
    if missing := loading.without_extra(_NAME, "openvino", "openvino"):
        return missing
    fp16 = bool(target.options.get("fp16"))
    result = _run(folder / _XML, trial, precision=fp16)
    if fp16 and result.comparison and result.comparison.not_compared:
        # The weights' rounding may be the cause, but must not hide an operator that is computed wrongly.
        result.fp32 = _run(target.skeleton.absolute(), trial, precision=False)
    return result


def deploy_hint(target: TargetModel) -> str:
    return "\n".join(
        [
            "import openvino",
            "# Without the hint, a CPU that has bf16 or f16 computes in that type.",
            f'model = openvino.Core().compile_model("{_XML}", "CPU", {{"INFERENCE_PRECISION_HINT": "f32"}})',
            "outputs = model(inputs)",
        ]
    )


def _run(path: Path, trial: "Trial | None", *, precision: bool) -> LoadResult:
    version, outputs = loading.call(_NAME, openvino.run, path, trial.feeds if trial else [])
    return loading.judged(trial, outputs, f"{_NAME} {version}", unrun="built", precision=precision)
