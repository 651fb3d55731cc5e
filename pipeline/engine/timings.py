"""The timings of the artifacts in `dist/`. The journal keeps each by its artifact's hash and by the machine."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, fields, replace
from typing import Any

from pipeline.artifact.description import ARTIFACT_FILE, model_size, read_artifact
from pipeline.engine.freshness import Freshness
from pipeline.engine.jobs.emit import EmitJob
from pipeline.engine.outcome import FRESH, Outcome
from pipeline.engine.workers import as_build_error
from pipeline.errors import BuildError
from pipeline.measure.timing import Effort, Timing, builds_are_timed, this_machine
from pipeline.util.process import ChildBug, ChildDied
from pipeline.work import run_timing

TIMINGS = "timings"
_FIELDS = {each.name for each in fields(Timing)}


class Timings:
    def __init__(self, freshness: Freshness) -> None:
        self._freshness, self._zoo = freshness, freshness.zoo
        self.records: dict[str, dict[str, Any]] = self._zoo.journal.tables[TIMINGS]
        """By the artifact's folder."""

    def of(self, folder: str) -> Timing | None:
        """None unless these very files were timed on this machine."""
        record = self.records.get(folder)
        if not record or record["of"] != self._subject(folder):
            return None
        return Timing(**{name: value for name, value in record["timing"].items() if name in _FIELDS})

    def keep(self, folder: str, timing: Timing) -> None:
        timing = replace(timing, note=self._zoo.redactor.public(timing.note))
        self._zoo.journal.put(TIMINGS, folder, {"of": self._subject(folder), "timing": asdict(timing)})

    def measure(self, emit: EmitJob, threads: int | None, effort: Effort) -> Timing:
        """Time a fresh artifact beside its source. Nothing else may be running."""
        context, artifact = self._freshness.context, read_artifact(emit.output)
        assert artifact
        targets = [replace(check.spec_to_time(context, threads), stage=emit.output) for check in emit.checks]
        return self._zoo.workers.call(run_timing, targets, model_size(emit.output, artifact), effort)

    def complete(self, emits: Iterable[EmitJob], outcomes: Mapping[str, Outcome]) -> None:
        """After a build's last job: keep what the budgets measured, and time each narrow artifact that lacks that."""
        for emit in emits if builds_are_timed() else ():
            threads, known = emit.target.budget.threads, self.of(emit.output)
            if emit.budget and (measured := self._freshness.context.result_of(emit.budget)["timing"]):
                if not known or outcomes.get(emit.budget.name, FRESH).status != "fresh":
                    self.keep(emit.output, Timing(**measured))
            elif self._narrows(emit) and (not known or known.threads != threads):
                self.keep(emit.output, self._measure_or_note(emit, threads))

    def _measure_or_note(self, emit: EmitJob, threads: int | None) -> Timing:
        """Only a budget makes a build depend on a timing."""
        try:
            return self.measure(emit, threads, Effort())
        except (BuildError, OSError, ChildDied) as failure:
            return Timing(threads=threads, note=as_build_error(failure).what)
        except ChildBug as bug:
            return Timing(threads=threads, note=f"a fault in zoomake itself: {str(bug).splitlines()[-1]}")

    def _narrows(self, emit: EmitJob) -> bool:
        steps = [job.step for check in emit.checks for job in check.steps if job.step.use != "to_fp32"]
        is_half = any(check.target.options.get("fp16") for check in emit.checks)
        return is_half or any(self._zoo.changes(step) == "precision" for step in steps)

    def _subject(self, folder: str) -> list[str]:
        """artifact.json has the hashes of the files, and of their source."""
        return [self._zoo.hashes.of(f"{folder}/{ARTIFACT_FILE}"), this_machine()]
