"""Trying steps on a copy of a model, and judging the result as a build would."""

import itertools
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any

from pipeline.backends import loading, runner
from pipeline.backends.base import TargetModel
from pipeline.backends.findings import Review
from pipeline.checks.chain import Chain, Stage
from pipeline.checks.equivalence import check_equivalence
from pipeline.errors import BuildError, NoEqual
from pipeline.manifest.load import step_parts, with_backend
from pipeline.manifest.model import StepEntry
from pipeline.manifest.schema import of_parameters
from pipeline.manifest.validation import conform
from pipeline.onnx_io.reader import read_skeleton
from pipeline.plugins.references import stage_of
from pipeline.plugins.signature import parameter_schema
from pipeline.plugins.steps import find_step
from pipeline.runtimes.refusal import Refused, WrongResults
from pipeline.store.files import remove
from pipeline.work.messages import LOWER, StepSetting
from pipeline.work.workspace import StoredModel, Workspace


@dataclass(frozen=True)
class Attempt:
    """A model, with the steps that were tried to get it."""

    stored: StoredModel
    steps: tuple[StepEntry, ...] = ()
    stages: tuple[Stage, ...] = ()

    @property
    def sha256(self) -> str:
        return str(self.stored.result["sha256"])


class Reached(IntEnum):
    """How far a model got."""

    NOWHERE = 0
    """The equivalence check failed."""
    REFUSED = 1
    LOADED = 2
    WRONG_RESULTS = 3
    PASSED = 4


@dataclass(frozen=True)
class Outcome:
    reached: Reached
    error: BuildError | None = None
    verdict: str = "rules-only"
    is_verified: bool = False
    shapes: Mapping[str, list[int]] = field(default_factory=dict)
    """Those of inputs on which the model ran in onnxruntime."""
    warnings: Sequence[str] = ()

    @classmethod
    def of(cls, error: Refused | WrongResults) -> "Outcome":
        if isinstance(error, WrongResults):
            return cls(Reached.WRONG_RESULTS, error)
        return cls(Reached.LOADED if error.loaded else Reached.REFUSED, error)


def edited(workspace: Workspace, base: Attempt, entry: StepEntry, backend: str, setting: StepSetting) -> Attempt:
    """Run a built-in step as a target of `backend` would. Nodes that stop `set_opset` are lowered ahead of it."""
    start, ops = base, list[str]()
    while True:
        try:
            return _edited(workspace, start, entry, backend, setting)
        except NoEqual as error:
            failed = start
            if error.operator not in ops:
                ops = [*ops, error.operator]
                with suppress(BuildError):
                    start = _edited(workspace, base, {"use": LOWER, "ops": ops}, backend, setting)
            if start is failed:
                raise


def _edited(workspace: Workspace, base: Attempt, entry: StepEntry, backend: str, setting: StepSetting) -> Attempt:
    name, given = step_parts(entry)
    schema = parameter_schema(step := find_step(name, ""))
    parameters = conform(with_backend(given, schema, backend), of_parameters(name, schema))
    stored = workspace.edit(base.stored, name, parameters, setting)
    stage = stage_of(name, stored.path, step.changes, stored.result, stored.step)
    return Attempt(stored, (*base.steps, entry), (*base.stages, stage))


@dataclass(frozen=True)
class Subject:
    """A target that is to be cured. Its files are copies, in the workspace."""

    workspace: Workspace
    stored: StoredModel
    target: TargetModel
    plugins: tuple[str, ...]
    chain: Chain | None
    """What leads to `stored`. Without it only the rules are applied."""
    _numbers: "itertools.count[int]" = field(default_factory=itertools.count)

    def with_options(self, options: Mapping[str, Any]) -> "Subject":
        return replace(self, target=replace(self.target, options={**self.target.options, **options}))

    def edit(self, base: Attempt, entry: StepEntry) -> Attempt:
        setting = StepSetting(self.plugins, self.target.options, self.target.allow)
        return edited(self.workspace, base, entry, self.target.backend, setting)

    def target_of(self, attempt: Attempt) -> TargetModel:
        path = attempt.stored.path
        return replace(self.target, model=read_skeleton(path), skeleton=path, original=None)

    def review(self, attempt: Attempt) -> Review:
        """A step may remove an operator that `allow` names, which is then no mistake here."""
        found, allow = runner.review(replace(self.target_of(attempt), allow=())), self.target.allow
        return found.accepting({name.rpartition(".")[2] for name in allow})

    def run(self, attempt: Attempt, *, in_backend: bool = True) -> Outcome:
        """Check the steps, and write, load and run the artifact."""
        declared = self.target.declaration
        has_runtime = in_backend and bool(declared.runtime_libraries or declared.open or self.target.plugin)
        if self.chain is None or (in_backend and not has_runtime and not attempt.steps):
            return Outcome(Reached.PASSED)
        target, folder = self.target_of(attempt), self.workspace.folder / f"artifact-{next(self._numbers)}"
        folder.mkdir()
        try:
            if has_runtime:
                runner.write_artifact(target, folder)
            chain = replace(self.chain, stages=(*self.chain.stages, *attempt.stages))
            try:
                equivalence = check_equivalence(chain, target.skeleton, profile=runner.sizes_to_run(target))
            except BuildError as error:
                return Outcome(Reached.NOWHERE, error)
            feed = equivalence.trial.feeds[0] if equivalence.trial else {}
            shapes = {name: list(value.shape) for name, value in feed.items() if hasattr(value, "shape")}
            passed = Outcome(Reached.PASSED, is_verified=not equivalence.doubts, shapes=shapes)
            if not has_runtime:
                return passed
            loaded = runner.load(target, folder, equivalence.trial)
            return replace(passed, verdict=loaded.verdict, warnings=loaded.warnings)
        except (Refused, WrongResults) as error:
            return Outcome.of(error)
        except loading.Unavailable as missing:
            return Outcome(Reached.PASSED, warnings=[f"only the rules were applied, since {missing.summary}"])
        except BuildError as error:
            return Outcome(Reached.NOWHERE, error)
        finally:
            remove(folder)
