"""The budget job's action: the files that are about to ship are held to the target's budget."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

from pipeline.manifest.model import Budget
from pipeline.measure.budget import hold_to, require_size
from pipeline.measure.timing import Effort
from pipeline.store.files import files_below, remove
from pipeline.work.messages import BudgetResult
from pipeline.work.stage import target_model_of, write_stage
from pipeline.work.target import TargetSpec
from pipeline.work.timing import measure


def check_budget(parts: Sequence[TargetSpec], budget: Budget, scratch: Path) -> BudgetResult:
    try:
        targets = [_staged(part, scratch / str(number)) for number, part in enumerate(parts)]
        size = sum(Path(file).stat().st_size for target in targets for file in files_below(target.stage))
        require_size(size, budget)
        if not budget.needs_timing:
            return {"timing": None, "warnings": []}
        again = partial(measure, targets, size)
        timing, warnings = hold_to(budget, again, again(Effort(memory=budget.memory is not None)))
    finally:
        remove(scratch)
    return {"timing": asdict(timing), "warnings": warnings}


def _staged(target: TargetSpec, folder: Path) -> TargetSpec:
    """The check may have run in an earlier build, or may be writing its stage still."""
    write_stage(target_model_of(target.artifact), folder, target.artifact.converted)
    return replace(target, stage=str(folder))
