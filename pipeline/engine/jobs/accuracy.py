"""The accuracy job: a gate that runs all of an artifact's parts together, between their checks and its emit."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from pipeline.backends.registry import ONNXRUNTIME
from pipeline.engine.jobs.base import Context, Job, Reuse
from pipeline.engine.jobs.check import CheckJob, add_accuracy, files_of_gate
from pipeline.engine.keys import key_of, part_of
from pipeline.engine.resources import KeyBuilder, Resources
from pipeline.manifest.model import Accuracy, Target
from pipeline.manifest.places import place
from pipeline.util.paths import SCRATCH
from pipeline.work import run_accuracy
from pipeline.work.messages import AccuracyResult


@dataclass(slots=True, eq=False)
class AccuracyJob(Job[AccuracyResult]):
    kind = "accuracy"
    listed = False
    result_type = AccuracyResult

    target: Target
    checks: Sequence[CheckJob]
    accuracy: Accuracy

    @property
    def where(self) -> str:
        return self.model.as_written(place(["models", self.model.name, "targets", self.target.name]))

    @property
    def description(self) -> str:
        return f"Measure the accuracy of {self.model.name} in {self.target.backend}"

    def add_declared(self, key: KeyBuilder) -> None:
        add_accuracy(key, self.accuracy)
        backend = key.resources.backends[self.target.backend]
        key.parts |= key.resources.code.versions([*ONNXRUNTIME, *backend.runtime_libraries])

    def needed_parts(self, context: Context) -> dict[str, str]:
        """A check's key has its part's files, the settings and the code. The data set has each part's source."""
        return {"what is measured": part_of([key_of(check.inputs(context).parts) for check in self.checks])}

    def run(self, context: Context, reuse: Reuse) -> AccuracyResult:
        gated = [each for each in self.model.targets if each.accuracy]
        shared = f"{SCRATCH}/source-results/{self.model.name}" if len(gated) > 1 else ""
        parts = [replace(check.spec(context), source_results=shared) for check in self.checks]
        return self._call(context, run_accuracy, parts, self.accuracy, Path(self.scratch))

    def named_files(self, resources: Resources) -> list[str]:
        return files_of_gate(self.accuracy)
