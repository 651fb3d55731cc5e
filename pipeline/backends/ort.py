"""The `onnxruntime` backend. Its limits are those of onnxruntime 1.32."""

from pathlib import Path
from typing import TYPE_CHECKING

from pipeline.backends import cures, loading, rules
from pipeline.backends.base import LoadResult, TargetModel
from pipeline.backends.findings import Review
from pipeline.backends.registry import MODEL_FILE, OPTIMIZED_FILE
from pipeline.onnx_io import walk
from pipeline.onnx_io.reader import read_model
from pipeline.onnx_io.writer import write_model
from pipeline.runtimes import ort
from pipeline.runtimes.refusal import Refused
from pipeline.store.files import remove, temp_path_for
from pipeline.util.paths import DATA_SUFFIX

if TYPE_CHECKING:
    from pipeline.checks.trial import Trial

RULES = ("opset", "operator")

_NAME = "onnxruntime"
_GUARANTEED_OPSET, _HIGHEST_OPSET = 7, 28
_DOMAINS = (*rules.ONNXRUNTIME_DOMAINS, "com.ms", "ai.onnx.preview", "ai.onnx.training")


def apply_rules(target: TargetModel, review: Review) -> None:
    rules.check_opset(review, target.model, "onnxruntime 1.32", 1, _HIGHEST_OPSET)
    if 0 < (opset := walk.opset(target.model)) < _GUARANTEED_OPSET:
        review.warnings.append(
            f"the model has opset {opset}, and onnxruntime guarantees only {_GUARANTEED_OPSET} and later; "
            "set_opset converts it"
        )
    cure = f"allow it if your program registers that operator's library; otherwise {cures.REPLACE}"
    rules.check_operators(review, target.model, _NAME, _DOMAINS, cure=cure)


def write(target: TargetModel, folder: Path) -> dict[str, str]:
    files = target.write_model(folder)
    if target.options.get("optimize"):
        files |= _write_optimized(folder, external=MODEL_FILE + DATA_SUFFIX in files)
    return files


def load(target: TargetModel, folder: Path, trial: "Trial | None") -> LoadResult:
    result = _run(folder / MODEL_FILE, trial, "")
    if target.options.get("optimize"):
        optimized = _run(folder / OPTIMIZED_FILE, trial, f" on {OPTIMIZED_FILE}")
        result.warnings += optimized.warnings
        result.notes += optimized.notes
        result.optimized = optimized
    return result


def deploy_hint(target: TargetModel) -> str:
    file = OPTIMIZED_FILE if target.options.get("optimize") else MODEL_FILE
    return f'import onnxruntime\nsession = onnxruntime.InferenceSession("{file}")\noutputs = session.run(None, inputs)'


def _run(path: Path, trial: "Trial | None", which: str) -> LoadResult:
    try:
        version, outputs = loading.call(_NAME, ort.run_deployed, path, trial.feeds if trial else [])
    except Refused as refusal:
        if trial and not which:  # the equivalence check has just run this file
            refusal.details.append("the same file runs with onnxruntime's graph optimizer off")
            refusal.fix = refusal.fix or "try the target without each of its steps, to find what trips the optimizer"
        raise
    return loading.judged(trial, outputs, f"{_NAME} {version} with its default options{which}", unrun="built")


def _write_optimized(folder: Path, *, external: bool) -> dict[str, str]:
    """onnxruntime's own file may refer to the weights of the first, so it is written again to stand alone."""
    draft = temp_path_for(folder / OPTIMIZED_FILE)
    draft_data = draft.with_name(draft.name + DATA_SUFFIX)
    try:
        loading.call(_NAME, ort.optimize, folder / MODEL_FILE, draft, draft_data.name)
        model = read_model(draft, name=OPTIMIZED_FILE)
        model.opset_import.sort(key=lambda entry: entry.domain)  # they come out of a hash table
        return write_model(model, folder, folder / OPTIMIZED_FILE, external or None)
    except Refused as refusal:
        refusal.fix = refusal.fix or "remove the optimize option, which needs a model that onnxruntime can load"
        raise
    finally:
        remove(draft)
        remove(draft_data)
