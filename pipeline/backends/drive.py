"""Putting a backend to work: its rules, its files and its real load."""

import importlib
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, cast

import onnx

from pipeline.backends.findings import Review
from pipeline.backends.registry import BACKENDS
from pipeline.backends.shipment import Shipment
from pipeline.errors import unknown
from pipeline.graph.interface import count_operators
from pipeline.runtimes.refusal import Refused
from pipeline.util.toml_text import toml_value

if TYPE_CHECKING:
    from pipeline.checks.trial import Trial

LOAD_RULE = "load"
"""In `allow`, it accepts that the runtime at hand refuses the model. Nothing accepts wrong results."""


class Implementation(Protocol):
    """What a backend's module defines."""

    RULES: tuple[str, ...]

    def apply_rules(self, shipment: Shipment, review: Review) -> None: ...

    def write(self, shipment: Shipment, folder: Path) -> dict[str, str]: ...

    def load(self, shipment: Shipment, folder: Path, trial: "Trial | None") -> dict[str, Any]: ...

    def deploy_hint(self, shipment: Shipment) -> str: ...


def review(shipment: Shipment) -> Review:
    """Apply the backend's rules. A broken rule is part of the result; only a mistake in the target is raised."""
    accepted = _accepted(shipment)
    found = Review(shipment.backend)
    _implementation(shipment).apply_rules(shipment, found)
    found.allowed = [broken for broken in found.broken if accepted & {broken.rule, broken.operator}]
    found.broken = [broken for broken in found.broken if not accepted & {broken.rule, broken.operator}]
    return found


def write_artifact(shipment: Shipment, folder: Path) -> dict[str, str]:
    """Write the model and the backend's own files into an empty folder. Returns each file's name and sha256."""
    return _implementation(shipment).write(shipment, folder.absolute())


def load(shipment: Shipment, folder: Path, trial: "Trial | None") -> dict[str, Any]:
    """Try the written files in the real runtime. The `verdict` is the most that was done."""
    try:
        return _implementation(shipment).load(shipment, folder.absolute(), trial)
    except Refused as refusal:
        return _excused(shipment, refusal)


def deploy_hint(shipment: Shipment) -> str:
    """A few lines on how to deploy the artifact, from inside its folder."""
    return _implementation(shipment).deploy_hint(shipment)


def _implementation(shipment: Shipment) -> Implementation:
    return cast(Implementation, importlib.import_module(f"{__package__}.{BACKENDS[shipment.backend].module}"))


def _accepted(shipment: Shipment) -> set[str]:
    """The rules and operators that `allow` names, the operators without their domains."""
    if not shipment.allow:
        return set()
    rules = [*_implementation(shipment).RULES, *([LOAD_RULE] if BACKENDS[shipment.backend].loader_libraries else [])]
    operators = [*count_operators(shipment.model), *sorted(schema.name for schema in onnx.defs.get_all_schemas())]
    known = {rule: rule for rule in rules}
    for operator in operators:
        bare = operator.rpartition(".")[2]
        known |= {bare: bare, operator: bare}
    for name in shipment.allow:
        if name not in known:
            error = unknown("operator or rule", name, known)
            error.what += f" in allow, for the {shipment.backend} backend"
            error.details = [f"its rules are {', '.join(rules)}" if rules else "it has no rules"]
            raise error
    return {known[name] for name in shipment.allow}


def _excused(shipment: Shipment, refusal: Refused) -> dict[str, Any]:
    """The result of a load that the runtime refused. Raises unless `allow` accounts for that."""
    if not (excuses := _excuses(shipment, refusal)):
        cure = refusal.fix or "replace or cut off what it cannot take, with a step"
        refusal.fix = f'{cure}; or, if your runtime takes the model, add "{LOAD_RULE}" to the target\'s allow'
        raise refusal
    warning = f"accepted by allow = {toml_value(excuses)}: {'; '.join([refusal.what, *refusal.details])}"
    return {"verdict": "parsed" if refusal.loaded else "rules-only", "warnings": [warning]}


def _excuses(shipment: Shipment, refusal: Refused) -> list[str]:
    """The entries of `allow` that accept something which may have caused the refusal."""
    if LOAD_RULE in shipment.allow:
        return [LOAD_RULE]
    allowed = review(shipment).allowed if shipment.allow else []
    causes = (broken for broken in allowed if broken.rule != "operator" or refusal.lacks_operator)
    return list(dict.fromkeys(each.rule if each.rule in shipment.allow else each.operator for each in causes))
