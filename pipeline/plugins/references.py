"""What the checks are told of a step, its reference included. The main process imports this module."""

from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.api import Changes, Effects, Run, Step, Tensors
from pipeline.checks.chain import Stage


@dataclass(frozen=True)
class StepReference:
    """A step with its parameters. Its code is imported in the process that first calls it."""

    use: str
    plugin: str
    parameters: Mapping[str, Any]
    own: Step | None = None
    """A user's step that is given as a function, in place of a plug-in file."""

    def expected(self, before: Run, inputs: Tensors) -> object:
        step = self._step()
        with self._guarded("reference"):
            assert step.reference
            return step.reference(before, inputs, **self._keywords(step, step.reference))

    def test_tensors(self, tensors: Tensors, rng: Any) -> Iterable[Tensors]:
        step = self._step()
        with self._guarded("test_tensors"):
            invent = step.test_tensors
            return list(invent(tensors, rng, **self._keywords(step, invent))) if invent else []

    def _step(self) -> Step:
        from pipeline.plugins.steps import find_step

        return self.own or find_step(self.use, self.plugin)

    def _keywords(self, step: Step, function: Any) -> dict[str, Any]:
        from pipeline.plugins.signature import keywords_for

        return keywords_for(function, step, self.parameters)

    def _guarded(self, role: str) -> AbstractContextManager[None]:
        from pipeline.plugins.steps import users_step

        return users_step(self.use, f"the {role} of ") if self.own or self.plugin else nullcontext()


def stage_of(label: str, path: Path, changes: Changes, result: Mapping[str, Any], step: StepReference) -> Stage:
    """The stage of a step that gave this `result`."""
    effects = Effects(**result.get("effects", {}))
    reference = step if result.get("has_reference") else None
    if effects.same_as and not reference:
        reference = StepReference(effects.same_as, "", effects.parameters)
        changes = "rounding" if changes == "nothing" else changes
    is_built_in = step.use != "command" and not step.plugin and not step.own
    return Stage(label, path, changes, result.get("renamed", {}), effects, reference, is_built_in)
