"""The `openvino` backend. OpenVINO itself writes the files, so its converter has the last word."""

import json
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

from pipeline.backends import converters, loading, rules
from pipeline.backends.base import LoadResult, Opening, TargetModel, backend
from pipeline.backends.findings import Review
from pipeline.backends.operator_table import read_table
from pipeline.backends.script import literal
from pipeline.checks.trial import Trial
from pipeline.graph.quantization.precision import Precision
from pipeline.runtimes import openvino
from pipeline.runtimes.refusal import Refused

_NAME = "OpenVINO"
_XML, _BIN = "model.xml", "model.bin"
_DOMAINS = ("com.microsoft", "org.openvinotoolkit", "org.pytorch", "mmdeploy")


def apply_rules(target: TargetModel, review: Review) -> None:
    operators = read_table(__package__, "openvino")
    rules.check_operators(review, target.model, _NAME, _DOMAINS, operators.operators)
    if target.external_data is not None:
        review.notes.append(f"external_data has no effect here: the weights are always in {target.file(_BIN)}")
    review.notes.append(operators.citation)


def _open(target: TargetModel, folder: Path) -> Opening:
    return _open_file(folder / target.file(_XML), target.threads)


def _load(target: TargetModel, folder: Path, trial: Trial | None) -> LoadResult:
    fp16 = bool(target.options.get("fp16"))
    result = loading.run_trial(trial, _open(target, folder), unrun="built", precision=fp16)
    if fp16 and result.comparison and result.comparison.not_compared:
        # The weights' rounding may be the cause, but must not hide an operator that is computed wrongly.
        once = trial and replace(trial, rerun=None)
        result.fp32 = loading.run_trial(once, _open_file(target.skeleton.absolute()), unrun="built")
    return result


def _deploy_hint(target: TargetModel) -> str:
    xml = literal(target.file(_XML))
    return "\n".join(
        [
            "import openvino",
            "# Without the hint, a CPU that has bf16 or f16 computes in that type.",
            f'model = openvino.Core().compile_model({xml}, "CPU", {json.dumps(openvino.CONFIG)})',
            "outputs = model(inputs)",
        ]
    )


@backend(
    name="openvino",
    precision=Precision("openvino"),
    files=[_XML, _BIN],
    operators=read_table(__package__, "openvino").operators,
    libraries=["openvino"],
    runtime_libraries=["openvino"],
    rules=apply_rules,
    rule_names=("operator",),
    open=_open,
    timed=True,
    load=_load,
    deploy=_deploy_hint,
)
def write(
    target: TargetModel, folder: Path, *, fp16: Annotated[bool, "Store the weights as FP16"] = False
) -> dict[str, str]:
    """OpenVINO: model.xml and model.bin, run on the CPU"""
    converters.require_runtime(_NAME, "openvino", "openvino")
    try:
        loading.call(_NAME, openvino.convert, target.skeleton.absolute(), folder / target.file(_XML), fp16)
    except Refused as refusal:
        refusal.fix = refusal.fix or (
            "if it names an operator that it lacks, replace that in a step of your own; "
            "if it cannot tell a shape or a rank, try set_input_shapes and fold_constants"
        )
        raise
    return target.hashes(folder)


def _open_file(path: Path, threads: int | None = None) -> Opening:
    loading.require_extra(_NAME, "openvino", "openvino")
    return loading.BackendSession(partial(openvino.OpenVinoModel, path, threads), _NAME)
