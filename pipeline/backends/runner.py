"""What the engine asks of any backend: to review a model, to write its files, and to run them in its runtime."""

import tempfile
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import onnx

from pipeline.backends import loading, rules
from pipeline.backends.base import LoadResult, Opening, TargetModel
from pipeline.backends.findings import Review
from pipeline.checks.judge import UNVERIFIED
from pipeline.checks.trial import Trial
from pipeline.errors import BuildError, unknown
from pipeline.graph.interface import count_operators
from pipeline.runtimes.ort import Deployed
from pipeline.runtimes.refusal import USUAL_FIX, Refused
from pipeline.runtimes.session import Feed
from pipeline.store.digest import hash_bytes
from pipeline.store.files import remove
from pipeline.util.paths import TRIAL_PREFIX
from pipeline.util.toml_text import toml_value

LOAD_RULE = "load"
"""In `allow`, it accepts that the runtime at hand refuses the model. Nothing accepts wrong results."""
NOT_INSTALLED_RULE = "not-installed"
"""In `allow`, it accepts that a runtime which could run the model is missing here."""
ALLOW_LOAD = f'if your runtime takes the model, add "{LOAD_RULE}" to the target\'s allow'


def review(target: TargetModel) -> Review:
    """Apply the backend's rules. A broken rule is part of the result; only a mistake in the target is raised."""
    accepted = _accepted(target)
    found = Review(target.backend)
    (target.declaration.rules or rules.check_declared)(target, found)
    return found.accepting(accepted)


def write_artifact(target: TargetModel, folder: Path) -> dict[str, str]:
    """Write the backend's files into an empty folder. Returns each file's path in it and its sha256."""
    files: dict[str, str] = target.declaration.function(target, folder.absolute(), **target.options)
    return files


def checked_model(target: TargetModel, folder: Path) -> Path:
    """The model for the equivalence check: the shipped `onnx_file`, or else the one that is converted."""
    name = target.declaration.onnx_file
    return folder / target.file(name) if name else target.skeleton


def can_run(target: TargetModel) -> bool:
    return target.declaration.open is not None


def open(target: TargetModel, folder: Path) -> Opening:
    """A session of the written files in the real runtime. It goes by the ONNX model's names and layouts.

    Raises `loading.Unavailable` if the runtime is not installed, and `Refused` if it fails.
    """
    assert target.declaration.open
    return target.declaration.open(target, folder.absolute())


def open_to_time(target: TargetModel, folder: Path) -> Opening:
    """The same for a backend that is `timed`. A plain ONNX file has no runtime of its own, and gets onnxruntime."""
    if can_run(target):
        return open(target, folder)
    return loading.BackendSession(partial(Deployed, checked_model(target, folder).absolute(), threads=target.threads))


def load(target: TargetModel, folder: Path, trial: Trial | None) -> LoadResult:
    """Run the written files and compare the results, or do what the keyword `load` does in place of that.

    A refusal is raised, unless `allow` accepts it.
    """
    if trial and can_run(target):
        rerun = partial(_run_copy, target, folder, trial.feeds)
        trial = replace(trial, rerun=rerun, is_converted_to_int8=target.converted_to == "int8")
    try:
        return (target.declaration.load or _run_and_compare)(target, folder.absolute(), trial)
    except loading.Unavailable as missing:
        if can_run(target) and NOT_INSTALLED_RULE not in target.allow:
            raise BuildError(
                f"{missing.what}, so nothing shows that it computes this model right",
                fix=f"{missing.fix}; or, to ship it untried, set allow = {toml_value([NOT_INSTALLED_RULE])}",
            ) from None
        return LoadResult("rules-only", warnings=[f"{missing.what}, so only the rules were applied; {missing.fix}"])
    except Refused as refusal:
        return _allowed_refusal(target, refusal)


def check_paths(target: TargetModel, paths: Collection[str]) -> None:
    """Raise if the runtime would be misled by one of the artifact's `paths`, which include the side files'."""
    if target.declaration.check_paths:
        target.declaration.check_paths(target, paths)


def deployment(target: TargetModel, folder: Path) -> dict[str, Any]:
    """For artifact.json: a few lines to run inside the artifact's folder, and whatever `describe` adds to them."""
    declared = target.declaration
    hint = declared.deploy(target) if callable(declared.deploy) else declared.deploy
    return {"deploy": hint, **(declared.describe(target, folder.absolute()) if declared.describe else {})}


def _run_and_compare(target: TargetModel, folder: Path, trial: Trial | None) -> LoadResult:
    if not can_run(target):
        return LoadResult("rules-only")
    if target.declaration.run and trial is None:  # a plug-in's `run` cannot merely load
        return LoadResult("rules-only", notes=[loading.NOT_RUN])
    return loading.run_trial(trial, open(target, folder), unrun="parsed", precision=bool(target.converted_to))


def _run_copy(target: TargetModel, folder: Path, feeds: Sequence[Feed], model: onnx.ModelProto) -> list[dict[str, Any]]:
    """Convert and run `model`, an edited copy of the target's skeleton, in a scratch folder beside `folder`."""
    skeleton = target.skeleton.with_name(f"{TRIAL_PREFIX}{hash_bytes(bytes(folder.absolute()))[:16]}.part")
    try:
        skeleton.write_bytes(model.SerializeToString())
        copy = replace(target, model=model, skeleton=skeleton, original=None)
        with tempfile.TemporaryDirectory(prefix=".copy-", dir=folder.parent) as scratch:
            write_artifact(copy, Path(scratch))
            with open(copy, Path(scratch)) as session:
                return session.run_all(feeds)
    finally:
        remove(skeleton)


def sizes_to_run(target: TargetModel) -> list[dict[str, list[int]]]:
    """The shapes of the inputs that the target's options promise, such as the ends of a TensorRT profile."""
    return target.declaration.sizes(target) if target.declaration.sizes else []


def _accepted(target: TargetModel) -> set[str]:
    """The rules and operators that `allow` names, the operators without their domains."""
    if not target.allow:
        return set()
    declared = target.declaration
    rule_names = [*declared.rule_names, *([LOAD_RULE] if declared.runtime_libraries or declared.open else [])]
    rule_names += [NOT_INSTALLED_RULE] if declared.open else []
    operators = [*count_operators(target.model), *sorted(schema.name for schema in onnx.defs.get_all_schemas())]
    known = {rule: rule for rule in (*rule_names, UNVERIFIED)}
    for operator in operators:
        bare = operator.rpartition(".")[2]
        known |= {bare: bare, operator: bare}
    for name in target.allow:
        if name not in known:
            error = unknown("operator or rule", name, known)
            error.what += f" in allow, for the {target.backend} backend"
            error.details = [f"its rules are {', '.join(rule_names)}" if rule_names else "it has no rules"]
            raise error
    return {known[name] for name in target.allow}


def _allowed_refusal(target: TargetModel, refusal: Refused) -> LoadResult:
    """The result of a load that the runtime refused. Raises unless `allow` accounts for that."""
    if not (entries := _allow_entries_for(target, refusal)):
        cure = refusal.fix or USUAL_FIX
        refusal.fix = f"{cure}; or, {ALLOW_LOAD}"
        raise refusal
    warning = f"accepted by allow = {toml_value(entries)}: {'; '.join([refusal.what, *refusal.details])}"
    return LoadResult("parsed" if refusal.loaded else "rules-only", warnings=[warning])


def _allow_entries_for(target: TargetModel, refusal: Refused) -> list[str]:
    """The entries of `allow` that accept something which may have caused the refusal."""
    if LOAD_RULE in target.allow:
        return [LOAD_RULE]
    allowed = review(target).allowed if target.allow else []
    causes = (broken for broken in allowed if broken.rule != "operator" or refusal.lacks_operator)
    return list(dict.fromkeys(each.rule if each.rule in target.allow else each.operator for each in causes))
