"""The check job: a target's last model against its source, its backend's rules and its backend's runtime."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace

from pipeline.backends.registry import ONNXRUNTIME
from pipeline.engine.jobs.base import Context, Job, R, Reuse
from pipeline.engine.jobs.convert import ConvertJob
from pipeline.engine.jobs.target import TargetJob
from pipeline.engine.keys import key_of, part_of
from pipeline.engine.resources import KeyBuilder, Resources
from pipeline.manifest.model import Accuracy, Target, Verify
from pipeline.manifest.validation import files_of
from pipeline.util.paths import evidence_file, portable
from pipeline.work import run_check
from pipeline.work.messages import CheckResult, ConvertResult, Files


@dataclass(slots=True, eq=False)
class CheckJob(TargetJob[CheckResult]):
    kind = "check"
    result_type = CheckResult

    convert: ConvertJob | None
    """Where the backend has a converter."""

    @property
    def description(self) -> str:
        return f"Check {self.model.full_name} for {self.target.backend}"

    @property
    def evidence(self) -> str:
        return evidence_file(self.model.full_name, self.target.name)

    def add_declared(self, key: KeyBuilder) -> None:
        target, code, verify = self.target, key.resources.code, self.verify
        backend = self.backend(key.resources)
        TargetJob.add_declared(self, key)
        key.parts["verify"] = part_of(verify and _settings(verify, key))
        if target.accuracy:
            add_accuracy(key, target.accuracy)
        if target.gated_across_parts:
            key.parts["the gate across parts"] = "set"
        if verify or target.accuracy:
            key.parts["require_verified"] = str(key.resources.manifest.require_verified)
            key.parts |= code.versions([*ONNXRUNTIME, *backend.runtime_libraries])

    def needed_parts(self, context: Context) -> dict[str, str]:
        parts = self.model_parts(context)
        if self.target.verify or self.target.accuracy:
            # The check reads every file of the chain and all of each stage, so none may be left out here.
            source = context.result_of(self.fetch)
            stages = [step.stage_key(context) for step in self.steps]
            parts |= {"the source": part_of([source["sha256"], source["samples"]]), "its steps": part_of(stages)}
        return parts

    def run(self, context: Context, reuse: Reuse) -> CheckResult:
        resources, backend = context.resources, self.backend(context.resources)
        write_ahead = resources.workers.one_at_a_time and not (
            backend.plugin or backend.writer_libraries(self.target.options)
        )
        return self._call_or_seek_cure(context, run_check, self.spec(context), write_ahead)

    def converted(self, context: Context) -> ConvertResult | None:
        return context.result_of(self.convert) if self.convert else None

    def model_parts(self, context: Context) -> dict[str, str]:
        parts = TargetJob.model_parts(self, context)
        if self.convert:
            parts["the converter's result"] = part_of(self.converted(context))
        return parts

    def warnings(self, result: CheckResult) -> list[str]:
        equivalence = result["equivalence"]
        unverified = [f"unverified: {equivalence.get('reason')}"] if equivalence["verdict"] == "unverified" else []
        return [*unverified, *result["backend"].get("warnings", ()), *result.get("accuracy", {}).get("warnings", ())]

    def named_files(self, resources: Resources) -> list[str]:
        target = self.target
        samples = files_of(target.verify.inputs) if target.verify else []
        gate = files_of_gate(target.accuracy) if target.accuracy else []
        return [*TargetJob.named_files(self, resources), *samples, *gate]

    def files_to_clean(self, resources: Resources, written: Files) -> list[str]:
        return [self.evidence]


@dataclass(slots=True, eq=False)
class ArtifactJob(Job[R]):
    """A job that follows the checks of all of an artifact's parts."""

    target: Target
    checks: Sequence[CheckJob]
    """One for each part, or one for the model."""

    @property
    def where(self) -> str:
        return self.model.where("targets", self.target.name)

    def needed_parts(self, context: Context) -> dict[str, str]:
        """A check's key has its part's files, their source, the samples, the runtime and the code."""
        return {"what is measured": part_of([key_of(check.inputs(context).parts) for check in self.checks])}


def add_accuracy(key: KeyBuilder, accuracy: Accuracy) -> None:
    key.parts["accuracy"] = part_of(_settings(replace(accuracy, metric=portable(accuracy.metric)), key))
    if accuracy.metric_file:
        key.add_file(accuracy.metric_file)
        key.add(key.resources.code.of_file(accuracy.metric_file))


def files_of_gate(accuracy: Accuracy) -> list[str]:
    return [*files_of(accuracy.inputs), accuracy.metric_file]


def _settings(table: Verify | Accuracy, key: KeyBuilder) -> list[object]:
    """The table's values for a part of `key`, to which its samples are added."""
    settings = {each.name: getattr(table, each.name) for each in fields(table)}
    settings["inputs"] = table.inputs and key.track(table.inputs)
    return [sorted(value.items()) if isinstance(value, Mapping) else value for value in settings.values()]
