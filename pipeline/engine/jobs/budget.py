"""The budget job: between a target's checks and its emit, so that a miss leaves the last good artifact."""

from dataclasses import astuple
from pathlib import Path

from pipeline.engine.jobs.base import Context, Reuse
from pipeline.engine.jobs.check import ArtifactJob
from pipeline.engine.keys import part_of
from pipeline.engine.resources import KeyBuilder
from pipeline.manifest.model import Budget
from pipeline.measure.timing import UNTIMED, builds_are_timed, this_machine
from pipeline.work import run_budget
from pipeline.work.messages import BudgetResult


class BudgetJob(ArtifactJob[BudgetResult]):
    kind = "budget"
    listed = False
    belongs_to_machine = True
    result_type = BudgetResult

    @property
    def description(self) -> str:
        return f"Hold {self.model.name} for {self.target.backend} to its budget"

    @property
    def budget(self) -> Budget:
        """What of the target's budget this build applies."""
        return self.target.budget if builds_are_timed() else Budget(size=self.target.budget.size)

    def add_declared(self, key: KeyBuilder) -> None:
        key.parts["the budget"] = part_of(astuple(self.budget))
        if self.budget.needs_timing:
            key.parts["the machine"] = this_machine()

    def run(self, context: Context, reuse: Reuse) -> BudgetResult:
        targets = [check.spec_to_time(context, self.budget.threads) for check in self.checks]
        return self._call(context, run_budget, targets, self.budget, Path(self.scratch))

    def warnings(self, result: BudgetResult) -> list[str]:
        is_skipped = self.target.budget.needs_timing and not builds_are_timed()
        return result["warnings"] + ([f"{UNTIMED} is set, so only the budget's size applies"] if is_skipped else [])
