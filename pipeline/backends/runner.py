"""What the engine asks of any backend: to review a model, to write its files, and to load them in its runtime."""

import importlib
from pathlib import Path
from typing import TYPE_CHECKING, cast

import onnx

from pipeline.backends.base import Implementation, LoadResult, TargetModel
from pipeline.backends.findings import Review
from pipeline.backends.registry import BACKENDS
from pipeline.errors import unknown
from pipeline.graph.interface import count_operators
from pipeline.runtimes.refusal import Refused
from pipeline.util.toml_text import toml_value

if TYPE_CHECKING:
    from pipeline.checks.trial import Trial

LOAD_RULE = "load"
"""In `allow`, it accepts that the runtime at hand refuses the model. Nothing accepts wrong results."""


def review(target: TargetModel) -> Review:
    """Apply the backend's rules. A broken rule is part of the result; only a mistake in the target is raised."""
    accepted = _accepted(target)
    found = Review(target.backend)
    _implementation(target).apply_rules(target, found)
    found.allowed = [broken for broken in found.broken if accepted & {broken.rule, broken.operator}]
    found.broken = [broken for broken in found.broken if not accepted & {broken.rule, broken.operator}]
    return found


def write_artifact(target: TargetModel, folder: Path) -> dict[str, str]:
    """Write the model and the backend's own files into an empty folder. Returns each file's name and sha256."""
    return _implementation(target).write(target, folder.absolute())


def load(target: TargetModel, folder: Path, trial: "Trial | None") -> LoadResult:
    """Try the written files in the real runtime. A refusal is raised, unless `allow` accepts it."""
    try:
        return _implementation(target).load(target, folder.absolute(), trial)
    except Refused as refusal:
        return _allowed_refusal(target, refusal)


def deploy_hint(target: TargetModel) -> str:
    """A few lines on how to deploy the artifact, from inside its folder."""
    return _implementation(target).deploy_hint(target)


def _implementation(target: TargetModel) -> Implementation:
    return cast(Implementation, importlib.import_module(BACKENDS[target.backend].implementation))


def _accepted(target: TargetModel) -> set[str]:
    """The rules and operators that `allow` names, the operators without their domains."""
    if not target.allow:
        return set()
    rules = [*_implementation(target).RULES, *([LOAD_RULE] if BACKENDS[target.backend].loader_libraries else [])]
    operators = [*count_operators(target.model), *sorted(schema.name for schema in onnx.defs.get_all_schemas())]
    known = {rule: rule for rule in rules}
    for operator in operators:
        bare = operator.rpartition(".")[2]
        known |= {bare: bare, operator: bare}
    for name in target.allow:
        if name not in known:
            error = unknown("operator or rule", name, known)
            error.what += f" in allow, for the {target.backend} backend"
            error.details = [f"its rules are {', '.join(rules)}" if rules else "it has no rules"]
            raise error
    return {known[name] for name in target.allow}


def _allowed_refusal(target: TargetModel, refusal: Refused) -> LoadResult:
    """The result of a load that the runtime refused. Raises unless `allow` accounts for that."""
    if not (entries := _allow_entries_for(target, refusal)):
        cure = refusal.fix or "replace or cut off what it cannot take, with a step"
        refusal.fix = f'{cure}; or, if your runtime takes the model, add "{LOAD_RULE}" to the target\'s allow'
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
