"""The check job: a target's last model against its source, its backend's rules and its backend's runtime."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from types import NoneType
from typing import Any, ClassVar

from pipeline.artifact.records import ACCURACY_RECORD
from pipeline.backends.registry import ONNXRUNTIME, BackendInfo
from pipeline.checks.chain import Chain
from pipeline.engine.jobs.base import INPUT, AnyJob, Context, Job, Reuse, SkeletonJob
from pipeline.engine.jobs.fetch import FetchJob
from pipeline.engine.jobs.step import StepJob
from pipeline.engine.keys import part_of
from pipeline.engine.resources import KeyBuilder, Resources
from pipeline.manifest.model import Accuracy, Target, Verify
from pipeline.manifest.places import place
from pipeline.manifest.validation import paths_in
from pipeline.store.json_spec import FILES, Absent
from pipeline.util.paths import SCRATCH, evidence_file, portable
from pipeline.work import run_check
from pipeline.work.messages import AccuracySpec, ArtifactSpec, CheckRequest, CheckResult, Files

_LIBRARIES = ("numpy", "onnx", "protobuf")
_RECORD = {"verdict": str}


@dataclass(slots=True, eq=False)
class CheckJob(Job[CheckResult]):
    kind = "check"
    listed = False
    result_schema: ClassVar = {
        "equivalence": _RECORD,
        "backend": _RECORD,
        "accuracy": (ACCURACY_RECORD, Absent),
        "checked": (FILES, NoneType),
    }

    target: Target
    fetch: FetchJob
    steps: Sequence[StepJob]
    """The model's own, and then the target's."""

    @property
    def last(self) -> SkeletonJob[Any]:
        """The job whose model ships."""
        return self.steps[-1] if self.steps else self.fetch

    @property
    def chain_jobs(self) -> list[AnyJob]:
        """Its fetch and its steps."""
        return [self.fetch, *self.steps]

    @property
    def where(self) -> str:
        model, part = self.model, ["parts", self.model.part] * bool(self.model.part)
        return model.as_written(place(["models", model.name, "targets", self.target.name, *part]))

    @property
    def description(self) -> str:
        return f"Check {self.model.full_name} for {self.target.backend}"

    @property
    def evidence(self) -> str:
        return evidence_file(self.model.full_name, self.target.name)

    def backend(self, resources: Resources) -> BackendInfo:
        return resources.backends[self.target.backend]

    def add_declared(self, key: KeyBuilder) -> None:
        target, code, verify = self.target, key.resources.code, self.target.verify
        backend = self.backend(key.resources)
        self.add_artifact(key)
        key.parts["verify"] = part_of(verify and _settings(verify, key))
        key.add_backend_code(backend, _LIBRARIES)
        if target.accuracy:
            self._add_accuracy(key, target.accuracy)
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
        resources, verify, backend = context.resources, self.target.verify, self.backend(context.resources)
        request = CheckRequest(
            self.artifact(context),
            self.chain_to_check(context, verify) if verify else None,
            self._accuracy(context),
            resources.manifest.require_verified,
            self.scratch,
            resources.workers.one_at_a_time and not (backend.plugin or backend.writer_libraries(self.target.options)),
            resources.manifest.plugins,
        )
        return self._call(context, run_check, request)

    def warnings(self, result: CheckResult) -> list[str]:
        equivalence = result["equivalence"]
        unverified = [f"unverified: {equivalence.get('reason')}"] if equivalence["verdict"] == "unverified" else []
        return [*unverified, *result["backend"].get("warnings", ()), *result.get("accuracy", {}).get("warnings", ())]

    def named_files(self, resources: Resources) -> list[str]:
        target = self.target
        samples = [os.fspath(each.inputs) for each in (target.verify, target.accuracy) if each]
        metric = [target.accuracy.metric_file] if target.accuracy else []
        return [*paths_in(target.options, self.backend(resources).options), *samples, *metric]

    def files_to_clean(self, resources: Resources, written: Files) -> list[str]:
        return [self.evidence]

    def add_artifact(self, key: KeyBuilder) -> None:
        """Add the settings that shape the artifact's files, which are in the emit job's key too."""
        target, backend = self.target, self.backend(key.resources)
        key.parts |= {"the backend": target.backend, "external_data": str(target.external_data)}
        key.parts["allow"] = part_of(target.allow)
        key.parts |= {"the part": self.model.part} if self.model.part else {}
        key.add_values("option", target.options, backend.options)
        key.parts |= key.resources.code.versions(backend.writer_libraries(target.options))

    def model_parts(self, context: Context) -> dict[str, str]:
        """The model that ships, as parts of a key."""
        result = context.result_of(self.last)
        return {INPUT: result["sha256"] + self.last.original(result)}

    def artifact(self, context: Context) -> ArtifactSpec:
        target, original = self.target, self.last.original(context.result_of(self.last))
        original = original and f"{self.folder}/{original}"
        backend = self.backend(context.resources)
        return ArtifactSpec(
            backend.name,
            backend.plugin,
            self.last.output,
            original,
            target.options,
            target.allow,
            target.external_data,
            self.model.name if target.name == backend.name else f"{self.model.name}-{target.name}",
            self.model.part,
        )

    def _add_accuracy(self, key: KeyBuilder, accuracy: Accuracy) -> None:
        key.parts["accuracy"] = part_of(_settings(replace(accuracy, metric=portable(accuracy.metric)), key))
        if accuracy.metric_file:
            key.add_file(accuracy.metric_file)
            key.add(key.resources.code.of_file(accuracy.metric_file))

    def _accuracy(self, context: Context) -> AccuracySpec | None:
        if not self.target.accuracy:
            return None
        several = sum(bool(target.accuracy) for target in self.model.targets) > 1
        shared = f"{SCRATCH}/source-results/{self.model.full_name}" if several else ""
        return AccuracySpec(self.target.accuracy, self.chain_to_check(context, self.target.verify or Verify()), shared)

    def chain_to_check(self, context: Context, verify: Verify) -> Chain:
        source = context.result_of(self.fetch)
        return Chain(
            source=Path(self.fetch.output),
            source_sha256=source["sha256"],
            stages=tuple(step.stage(context) for step in self.steps),
            verify=verify,
            samples=tuple(tuple(Path(self.folder, name) for name in sample) for sample in source["samples"]),
            evidence=Path(self.evidence),
        )


def _settings(table: Verify | Accuracy, key: KeyBuilder) -> list[object]:
    """The table's values for a part of `key`, to which its samples are added."""
    settings = {each.name: getattr(table, each.name) for each in fields(table)}
    settings["inputs"] = table.inputs and key.track(table.inputs)
    return [sorted(value.items()) if isinstance(value, Mapping) else value for value in settings.values()]
