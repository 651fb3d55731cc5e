"""Proposing steps for a copy of a model, and reading what the backend makes of the result."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

import onnx

from pipeline.backends.findings import Review
from pipeline.checks.equivalence import check_equivalence
from pipeline.checks.widening import require_narrow
from pipeline.errors import BuildError, NoEqual
from pipeline.manifest.load import step_parts, with_backend
from pipeline.manifest.model import StepEntry, StepUse
from pipeline.manifest.schema import of_parameters
from pipeline.manifest.validation import conform
from pipeline.onnx_io.reader import read_skeleton
from pipeline.plugins.backends import find_backend
from pipeline.plugins.signature import parameter_schema
from pipeline.plugins.steps import find_step
from pipeline.runtimes.refusal import Refused, WrongResults
from pipeline.work.messages import LOWER
from pipeline.work.target import TargetSpec
from pipeline.work.variant import Level, Variant, build, evaluate, last_model
from pipeline.work.workspace import StoredModel


@dataclass(frozen=True)
class Attempt:
    """A model, with the steps that were tried to get it."""

    stored: StoredModel
    steps: tuple[StepEntry, ...] = ()
    """As a manifest would give them."""
    uses: tuple[StepUse, ...] = ()
    """The same, with their defaults filled in."""

    @property
    def sha256(self) -> str:
        return str(self.stored.result["sha256"])

    def model(self) -> onnx.ModelProto:
        return read_skeleton(self.stored.path)


class Reached(IntEnum):
    """How far a model got."""

    NOWHERE = 0
    """The equivalence check failed."""
    REFUSED = 1
    LOADED = 2
    WRONG_RESULTS = 3
    INACCURATE = 4
    """The backend takes it, but it misses its accuracy gate or its bounds."""
    PASSED = 5


@dataclass(frozen=True)
class Response:
    """What came of running a model."""

    reached: Reached
    error: BuildError | None = None
    was_compared: bool = False
    """Whether the backend's runtime gave results that agree."""
    warnings: Sequence[str] = ()

    @classmethod
    def of(cls, error: BuildError) -> "Response":
        if isinstance(error, Refused):
            return cls(Reached.LOADED if error.loaded else Reached.REFUSED, error)
        return cls(Reached.WRONG_RESULTS if isinstance(error, WrongResults) else Reached.NOWHERE, error)


RunStep = Callable[[Attempt, StepUse], StoredModel]


def edited(run_step: RunStep, base: Attempt, entry: StepEntry, backend: str) -> Attempt:
    """Run a built-in step as a target of `backend` would. Nodes that stop `set_opset` are lowered ahead of it."""
    start, ops = base, list[str]()
    while True:
        try:
            return _edited(run_step, start, entry, backend)
        except NoEqual as error:
            failed = start
            if error.operator not in ops:
                ops = [*ops, error.operator]
                with suppress(BuildError):
                    start = _edited(run_step, base, {"use": LOWER, "ops": ops}, backend)
            if start is failed:
                raise


def _edited(run_step: RunStep, base: Attempt, entry: StepEntry, backend: str) -> Attempt:
    name, given = step_parts(entry)
    schema = parameter_schema(find_step(name, ""))
    parameters = conform(with_backend(given, schema, backend), of_parameters(name, schema))
    use = StepUse(name, parameters)
    return Attempt(run_step(base, use), (*base.steps, entry), (*base.uses, use))


@dataclass(frozen=True)
class Subject:
    """A target that is to be cured. Its files are in a workspace."""

    target: TargetSpec
    rules_only: bool = False
    options: Mapping[str, Any] = field(default_factory=dict)
    """Guesses, on top of the target's own."""

    @property
    def start(self) -> Attempt:
        return Attempt(last_model(self.target))

    def edit(self, base: Attempt, entry: StepEntry) -> Attempt:
        return edited(self._run_step, base, entry, self.target.artifact.backend)

    def review(self, attempt: Attempt) -> Review:
        return evaluate(self.target, Variant(attempt.uses, self.options), through=Level.RULES).rules

    def run(self, attempt: Attempt) -> Response:
        if self.rules_only or not (attempt.steps or self._has_runtime()):
            return Response(Reached.PASSED)
        evaluation = evaluate(self.target, Variant(attempt.uses, self.options), through=Level.VERDICT)
        if evaluation.error and evaluation.passed < Level.RUNTIME:
            return Response.of(evaluation.error)
        reached, loaded = Reached.INACCURATE if evaluation.error else Reached.PASSED, evaluation.loaded
        if not loaded:
            return Response(reached, evaluation.error)
        return Response(reached, evaluation.error, loaded.verdict == "ran", loaded.warnings)

    def working_shapes(self, attempt: Attempt) -> dict[str, list[int]]:
        """The shapes of inputs on which the model runs in onnxruntime, whatever the backend says of it."""
        if self.target.verify and not self.rules_only:
            with suppress(BuildError):
                chain = build(self.target, Variant(attempt.uses)).chain
                trial = check_equivalence(chain, attempt.stored.path, has_accuracy_gate=True).trial
                if trial:
                    return {name: list(each.shape) for name, each in trial.feeds[0].items() if hasattr(each, "shape")}
        return {}

    def _run_step(self, base: Attempt, step: StepUse) -> StoredModel:
        built = build(self.target, Variant((*base.uses, step), self.options))
        require_narrow(built.chain, is_proposal=True)
        return last_model(built)

    def _has_runtime(self) -> bool:
        artifact = self.target.artifact
        declared = find_backend(artifact.backend, artifact.plugin)
        return bool(declared.runtime_libraries or declared.open or artifact.plugin)
