"""What the jobs that take a target's last model to its backend have in common."""

import contextlib
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pipeline.backends.narrowing import Narrowing, is_left_to, narrowing_after
from pipeline.backends.registry import MODEL_FILE, BackendInfo
from pipeline.checks.chain import Chain
from pipeline.engine.jobs.base import INPUT, AnyJob, Context, Job, R, SkeletonJob
from pipeline.engine.jobs.fetch import FetchJob
from pipeline.engine.jobs.step import StepJob
from pipeline.engine.keys import key_of, part_of
from pipeline.engine.resources import KeyBuilder, Resources
from pipeline.errors import BrokenRules, BuildError
from pipeline.manifest.model import Budget, Model, Target, Verify
from pipeline.manifest.validation import paths_in
from pipeline.runtimes.refusal import Refused, WrongResults
from pipeline.search import cure_target
from pipeline.util.paths import BASELINES, SCRATCH, evidence_file
from pipeline.util.process import Arguments, ChildDied
from pipeline.work.messages import ArtifactSpec, ConvertResult
from pipeline.work.target import TargetSpec

_LIBRARIES = ("numpy", "onnx", "protobuf")


@dataclass(slots=True, eq=False)
class TargetJob(Job[R]):
    listed = False

    target: Target
    fetch: FetchJob
    steps: Sequence[StepJob]
    """The model's own, and then the target's."""

    @property
    def last(self) -> SkeletonJob[Any]:
        """The job whose model ships."""
        return self.steps[-1] if self.steps else self.fetch

    @property
    def verify(self) -> Verify | None:
        """Guesses leave calibrated ranges, so a calibrated model gets its gate's inputs unless `verify` has its own."""
        verify, gate = self.target.verify, self.target.accuracy
        if not (verify and gate and gate.is_gate) or verify.inputs or verify.steers_guesses:
            return verify
        is_calibrated = any(step.parameters.get("calibration") for step in (*self.model.steps, *self.target.steps))
        return replace(verify, inputs=gate.inputs) if is_calibrated else verify

    @property
    def chain_jobs(self) -> list[AnyJob]:
        """Its fetch and its steps."""
        return [self.fetch, *self.steps]

    @property
    def where(self) -> str:
        part = ["parts", self.model.part] if self.model.part else []
        return self.model.where("targets", self.target.name, *part)

    def backend(self, resources: Resources) -> BackendInfo:
        return resources.backends[self.target.backend]

    def named_files(self, resources: Resources) -> list[str]:
        return list(paths_in(self.target.options, self.backend(resources).options))

    def add_declared(self, key: KeyBuilder) -> None:
        self.add_artifact(key)
        key.add_backend_code(self.backend(key.resources), _LIBRARIES)

    def add_artifact(self, key: KeyBuilder) -> None:
        """Add the settings that shape the artifact's files, which are in the emit job's key too."""
        target, backend = self.target, self.backend(key.resources)
        key.parts |= {"the backend": target.backend, "external_data": str(target.external_data)}
        key.parts |= {"the part": self.model.part} if self.model.part else {}
        key.parts["allow"] = part_of(target.allow)
        key.add_values("option", target.options, backend.options)
        key.parts |= key.resources.code.versions(backend.writer_libraries(target.options))
        for number, job in enumerate(self.steps if backend.converter_steps else (), 1):
            if is_left_to(backend.name, backend.converter_steps, job.step):
                schema = key.resources.steps[job.step.use].path_schema
                key.add_values(f"step {number} ({job.step.use}), parameter", job.step.parameters, schema)

    def model_parts(self, context: Context) -> dict[str, str]:
        """The model that ships, as parts of a key."""
        result = context.result_of(self.last)
        return {INPUT: result["sha256"] + self.last.original(result)}

    def converted(self, context: Context) -> ConvertResult | None:
        return None

    def artifact(self, context: Context) -> ArtifactSpec:
        target, backend = self.target, self.backend(context.resources)
        original = self.last.original(context.result_of(self.last))
        narrowing: tuple[Narrowing, ...] = ()
        for job in self.steps:
            narrowing = narrowing_after(narrowing, job.step, backend.name, backend.converter_steps)
        return ArtifactSpec(
            backend.name,
            backend.plugin,
            self.last.output,
            original and f"{self.folder}/{original}",
            target.options,
            target.allow,
            target.external_data,
            self.model.name if target.name == backend.name else f"{self.model.name}-{target.name}",
            self.model.part,
            converted=self.converted(context),
            narrowing=narrowing,
        )

    def spec(self, context: Context) -> TargetSpec:
        target, resources, source = self.target, context.resources, context.result_of(self.fetch)
        chain = Chain(
            source=Path(self.fetch.output),
            source_sha256=source["sha256"],
            stages=tuple(step.stage(context) for step in self.steps),
            verify=self.verify or Verify(),
            samples=tuple(tuple(Path(self.folder, name) for name in sample) for sample in source["samples"]),
            evidence=Path(evidence_file(self.model.full_name, target.name)),
            is_flawed=bool(source["flaws"]),
        )
        return TargetSpec(
            self.artifact(context),
            chain,
            self.scratch,
            verify=bool(target.verify),
            accuracy=target.accuracy,
            gated_across_parts=target.gated_across_parts,
            require_verified=resources.manifest.require_verified,
            source_results=source_results_of(self.model),
            plugins=resources.manifest.plugins,
            budget=Budget(threads=target.budget.threads) if self.model.part else target.budget,
            baselines=self._baselines(context),
        )

    def spec_to_time(self, context: Context, threads: int | None) -> TargetSpec:
        return replace(self.spec(context), budget=Budget(threads=threads))

    def _baselines(self, context: Context) -> str:
        """Only a converter's files are worth keeping. They go by its version and by our code that calls it."""
        resources, backend = context.resources, self.backend(context.resources)
        if backend.plugin or MODEL_FILE in map(os.path.basename, backend.own_files):
            return ""
        key = KeyBuilder(resources=resources)
        key.add_backend_code(backend, backend.libraries)
        return f"{BASELINES}/{self.model.name}/{backend.name}/{key_of(key.parts)[:24]}"

    def _call_or_seek_cure(self, context: Context, action: Callable[[*Arguments], R], *arguments: *Arguments) -> R:
        """If the backend does not take the model, the error names the steps that cured a copy."""
        try:
            return self._call(context, action, *arguments)
        except (BrokenRules, Refused, WrongResults) as error:
            failure: BuildError = error
        with contextlib.suppress(ChildDied):
            failure = context.resources.workers.call(cure_target, failure, self.spec(context))
        raise failure


def source_results_of(model: Model) -> str:
    """The folder that keeps the source's results on the gate's samples, if several targets need them."""
    gated = [target for target in model.targets if target.accuracy]
    return f"{SCRATCH}/source-results/{model.full_name}" if len(gated) > 1 else ""
