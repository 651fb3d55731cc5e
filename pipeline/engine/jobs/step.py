"""The step job: one edit, from a skeleton to the next."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from pipeline.checks.chain import Stage
from pipeline.engine.actions import run_step
from pipeline.engine.code import STEP_ACTION
from pipeline.engine.jobs.base import INPUT, SKELETON_SCHEMA, Context, Reuse, SkeletonJob
from pipeline.engine.messages import StepRequest, StepResult
from pipeline.engine.provenance import public_values
from pipeline.engine.resources import KeyBuilder, Resources
from pipeline.manifest.model import StepUse
from pipeline.manifest.validation import paths_in
from pipeline.sources.command import public_arguments

_LIBRARIES = ("numpy", "onnx", "onnx-graphsurgeon", "protobuf")


@dataclass(slots=True, eq=False)
class StepJob(SkeletonJob[StepResult]):
    kind = "step"
    listed = False
    result_schema: ClassVar = SKELETON_SCHEMA | {"changed": list, "declined": list, "renamed": dict, "facts": dict}

    previous: SkeletonJob[Any]
    """The job whose model it edits."""
    step: StepUse
    label: str
    """How messages name the step."""

    @property
    def where(self) -> str:
        return self.model.as_written(self.step.where)

    @property
    def description(self) -> str:
        return f"Run {self.label}"

    def add_declared(self, key: KeyBuilder) -> None:
        code, step, info = key.resources.code, self.step, key.resources.steps[self.step.use]
        key.parts["the step"] = step.use
        if step.use == "command":
            key.add_command(step.parameters["run"], step.parameters["deps"])
        else:
            key.add_values("parameter", step.parameters, info.path_schema)
            key.add(code.of_file(info.plugin) if info.plugin else code.of_built_in(step.use))
        key.add(code.of_action((STEP_ACTION,), _LIBRARIES))

    def needed_parts(self, context: Context) -> dict[str, str]:
        return {INPUT: context.result_of(self.previous)["sha256"]}

    def run(self, context: Context, reuse: Reuse) -> StepResult:
        step, before = self.step, context.result_of(self.previous)
        plugin = context.resources.steps[step.use].plugin
        request = StepRequest(
            step.use, plugin, step.parameters, self.previous.output, self.output, before["flaws"], self.scratch
        )
        return self._call(context, run_step, request, unchanged=self.previous.files(before))

    def named_files(self, resources: Resources) -> list[str]:
        arguments = self.step.parameters["run"] if self.step.use == "command" else ()
        return [*paths_in(self.step.parameters, resources.steps[self.step.use].path_schema), *arguments]

    def provenance(self, context: Context) -> dict[str, Any]:
        step, result = self.step, context.result_of(self)
        parameters = public_values(step.parameters, context.resources.steps[step.use].path_schema)
        if step.use == "command":
            parameters["run"] = public_arguments(step.parameters["run"])
        return {
            "use": step.use,
            "parameters": parameters,
            "changes": context.resources.changes(step),
            "sha256": result["sha256"],
            "changed": result["changed"],
            "declined": result["declined"],
            "warnings": result["warnings"],
            "operators": result["operators"],
        }

    def stage(self, context: Context) -> Stage:
        """What the checks are told of this step."""
        result, changes = context.result_of(self), context.resources.changes(self.step)
        return Stage(self.label, self.step.use, Path(self.output), changes, result["renamed"], result["facts"])
