"""The `onnxruntime` backend. Its limits are those of onnxruntime 1.32."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated

from pipeline.backends import cures, loading, rules
from pipeline.backends.analysis import Analysis
from pipeline.backends.base import LoadResult, Opening, TargetModel, backend
from pipeline.backends.findings import Review
from pipeline.backends.registry import MODEL_FILE, ONNXRUNTIME
from pipeline.backends.script import literal
from pipeline.checks.trial import Trial
from pipeline.graph.quantization.precision import Precision
from pipeline.onnx_io import walk
from pipeline.onnx_io.reader import read_model
from pipeline.onnx_io.writer import write_model
from pipeline.runtimes import ort
from pipeline.runtimes.refusal import Refused
from pipeline.runtimes.session import Session
from pipeline.store.files import remove, temp_path_for
from pipeline.util.paths import DATA_SUFFIX

OPTIMIZED_FILE = "model.optimized.onnx"

_NAME = "onnxruntime"
_GUARANTEED_OPSET, _HIGHEST_OPSET = 7, 28
_NO_SPATIAL_FROM = 9
_DOMAINS = (*rules.ONNXRUNTIME_DOMAINS, "com.ms", "ai.onnx.preview", "ai.onnx.training")


def apply_rules(target: TargetModel, review: Review) -> None:
    rules.check_opset(review, target.model, "onnxruntime 1.32", 1, _HIGHEST_OPSET)
    check_operators(target, review)


def check_operators(target: TargetModel, review: Review) -> None:
    opset = walk.opset(target.model)
    if 0 < opset < _GUARANTEED_OPSET:
        review.warnings.append(
            f"the model has opset {opset}, and onnxruntime guarantees only {_GUARANTEED_OPSET} and later; "
            "set_opset converts it"
        )
    cure = f"allow it if your program registers that operator's library; otherwise {cures.REPLACE}"
    rules.check_operators(review, target.model, _NAME, _DOMAINS, cure=cure)
    if opset < _NO_SPATIAL_FROM:
        _check_spatial(Analysis(target.model), review)


def _check_spatial(analysis: Analysis, review: Review) -> None:
    """Such a model loads and runs on no input, which a run on guessed inputs could not tell from a bad guess."""
    nodes = [
        node
        for node in analysis.nodes
        if node.standard_op == "BatchNormalization" and node.inputs[1].rank == 1 and (node.inputs[0].rank or 0) > 2
        if any(each.name == "spatial" and not each.i for each in node.proto.attribute)
    ]
    if nodes:
        message = "onnxruntime cannot run a BatchNormalization that says spatial = 0 of parameters for each channel"
        cure = cures.Cure("repair, which drops the attribute", ("repair",))
        rules.refuse(review, "operator", message, cure, nodes, "BatchNormalization")


def _open(target: TargetModel, folder: Path) -> Opening:
    return _open_file(target, folder, _deployed(target))


def _load(target: TargetModel, folder: Path, trial: Trial | None) -> LoadResult:
    try:
        result = loading.run_trial(trial, _open_file(target, folder, MODEL_FILE), unrun="built")
    except Refused as refusal:
        if trial:  # the equivalence check has just run this file
            refusal.details.append("the same file runs with onnxruntime's graph optimizer off")
            refusal.fix = refusal.fix or "try the target without each of its steps, to find what trips the optimizer"
        raise
    if target.options.get("optimize"):
        optimized = loading.run_trial(trial, _open_file(target, folder, OPTIMIZED_FILE), unrun="built")
        result.warnings += optimized.warnings
        result.notes += optimized.notes
        result.objections += optimized.objections
        result.optimized = optimized
    return result


def _deploy_hint(target: TargetModel) -> str:
    file = literal(target.file(_deployed(target)))
    return f"import onnxruntime\nsession = onnxruntime.InferenceSession({file})\noutputs = session.run(None, inputs)"


@backend(
    name=_NAME,
    precision=Precision("onnxruntime"),
    files=[MODEL_FILE],
    optional_files={"optimize": [OPTIMIZED_FILE]},
    optional_libraries={"optimize": ONNXRUNTIME},
    runtime_libraries=ONNXRUNTIME,
    onnx_file=MODEL_FILE,
    rules=apply_rules,
    rule_names=("opset", "operator"),
    open=_open,
    timed=True,
    load=_load,
    deploy=_deploy_hint,
)
def write(
    target: TargetModel,
    folder: Path,
    *,
    optimize: Annotated[bool, f"Also write {OPTIMIZED_FILE}, the graph after the portable optimizations"] = False,
) -> dict[str, str]:
    """ONNX Runtime: loaded with its default options, and run"""
    files = target.write_model(folder)
    if optimize:
        model = target.file(MODEL_FILE)
        files |= _write_optimized(folder / model, folder / target.file(OPTIMIZED_FILE), model + DATA_SUFFIX in files)
    return files


def _deployed(target: TargetModel) -> str:
    return OPTIMIZED_FILE if target.options.get("optimize") else MODEL_FILE


@contextmanager
def _open_file(target: TargetModel, folder: Path, file: str) -> Iterator[Session[ort.Deployed]]:
    with loading.BackendSession(partial(ort.Deployed, folder / target.file(file), threads=target.threads)) as session:
        if file != MODEL_FILE:
            session.name += f" on {target.file(file)}"
        yield session


def _write_optimized(source: Path, path: Path, external: bool) -> dict[str, str]:
    """onnxruntime's own file may refer to the weights of the first, so it is written again to stand alone."""
    draft = temp_path_for(path)
    draft_data = draft.with_name(draft.name + DATA_SUFFIX)
    try:
        with loading.BackendSession(partial(ort.Deployed, source, optimized_copy=draft)):
            model = read_model(draft, name=path.name)
        model.opset_import.sort(key=lambda entry: entry.domain)  # they come out of a hash table
        return write_model(model, path.parent, path, external or None)
    except Refused as refusal:
        refusal.fix = refusal.fix or "remove the optimize option, which needs a model that onnxruntime can load"
        raise
    finally:
        remove(draft)
        remove(draft_data)
