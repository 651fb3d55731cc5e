"""The accuracy job: a gate that runs all of an artifact's parts together, between their checks and its emit."""

from dataclasses import dataclass, replace
from pathlib import Path

from pipeline.backends.registry import ONNXRUNTIME
from pipeline.engine.jobs.base import Context, Reuse
from pipeline.engine.jobs.check import ArtifactJob, add_accuracy, files_of_gate
from pipeline.engine.jobs.target import source_results_of
from pipeline.engine.resources import KeyBuilder, Resources
from pipeline.manifest.model import Accuracy
from pipeline.work import run_accuracy
from pipeline.work.messages import AccuracyResult


@dataclass(slots=True, eq=False)
class AccuracyJob(ArtifactJob[AccuracyResult]):
    kind = "accuracy"
    listed = False
    result_type = AccuracyResult

    accuracy: Accuracy

    @property
    def description(self) -> str:
        return f"Measure the accuracy of {self.model.name} in {self.target.backend}"

    def add_declared(self, key: KeyBuilder) -> None:
        add_accuracy(key, self.accuracy)
        backend = key.resources.backends[self.target.backend]
        key.parts |= key.resources.code.versions([*ONNXRUNTIME, *backend.runtime_libraries])

    def run(self, context: Context, reuse: Reuse) -> AccuracyResult:
        parts = [replace(check.spec(context), source_results=source_results_of(self.model)) for check in self.checks]
        return self._call(context, run_accuracy, parts, self.accuracy, Path(self.scratch))

    def named_files(self, resources: Resources) -> list[str]:
        return files_of_gate(self.accuracy)
