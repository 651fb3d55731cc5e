"""The step job: one edit, from a skeleton to the next."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from pipeline.checks.chain import Stage
from pipeline.engine.jobs.base import INPUT, Context, Reuse, SkeletonJob
from pipeline.engine.keys import Inputs, part_of
from pipeline.engine.own_code import STEP_CODE, backend_code
from pipeline.engine.provenance import public_values
from pipeline.engine.resources import KeyBuilder, Resources
from pipeline.errors import NoEqual
from pipeline.manifest.model import StepUse, Target
from pipeline.manifest.validation import paths_in
from pipeline.plugins.references import StepReference, stage_of
from pipeline.search import cure_opset
from pipeline.sources.redaction import public_arguments
from pipeline.util.paths import portable
from pipeline.work import run_step
from pipeline.work.messages import FOLLOWING_BACKEND, LOWER, StepRequest, StepResult, StepSetting

T = TypeVar("T")
_LIBRARIES = ("numpy", "onnx", "onnx-graphsurgeon", "protobuf")


@dataclass(slots=True, eq=False)
class StepJob(SkeletonJob[StepResult]):
    kind = "step"
    listed = False
    result_type = StepResult

    previous: SkeletonJob[Any]
    """The job whose model it edits."""
    step: StepUse
    label: str
    """How messages name the step."""
    follows: Target | None = None
    """The target whose backend is the step's. `lower` heeds its options and `allow`."""

    @property
    def where(self) -> str:
        where, part = self.model.as_written(self.step.where), self.model.part
        return f'{where}, on part "{part}"' if part and "parts" not in self.step.keys else where

    @property
    def description(self) -> str:
        return f"Run {self.label}"

    def add_declared(self, key: KeyBuilder) -> None:
        key.add(self._shared(key.resources, "inputs", self._own_inputs))
        if self.step.use == LOWER:
            self._add_setting(key)
        elif self.step.use in FOLLOWING_BACKEND and (name := self.step.parameters.get("backend")):
            backend = key.resources.backends[name]
            key.parts["the backend's precision"] = backend.form
            if self.step.use in backend.converter_steps:
                key.parts["left to the converter"] = str(self.follows is not None)

    def _shared(self, resources: Resources, question: str, work_out: Callable[[Resources], T]) -> T:
        """A large zoo repeats the same few steps, and a run with nothing to do spends much of its time on them."""
        return resources.answer(question, f"{self.step.use} {self.step.parameters}", lambda: work_out(resources))

    def _own_inputs(self, resources: Resources) -> Inputs:
        code, step, info = resources.code, self.step, resources.steps[self.step.use]
        key = KeyBuilder(resources=resources)
        key.parts["the step"] = step.use
        if step.use == "command":
            key.add_command(step.parameters["run"], step.parameters["deps"])
            key.parts["cuts"] = str(step.parameters["cuts"])
        else:
            key.add_values("parameter", step.parameters, info.path_schema)
            key.add(code.of_file(info.plugin) if info.plugin else code.of_built_in(step.use))
        key.add(code.of_own(STEP_CODE, _LIBRARIES))
        return key

    def _add_setting(self, key: KeyBuilder) -> None:
        resources, name = key.resources, self.step.parameters.get("backend")
        home = resources.backends[name].home if name and not resources.backends[name].plugin else ""
        key.parts["the backend's code"] = part_of(resources.code.of_own(backend_code(home)).parts)
        key.parts["the list of plug-ins"] = part_of(list(map(portable, resources.manifest.plugins)))
        for plugin in resources.manifest.plugins:  # any of them may hold a rule
            key.add(resources.code.of_file(plugin))
        if target := self.follows:
            key.add_values("option", target.options, resources.backends[target.backend].options)
            key.parts["allow"] = part_of(target.allow)

    def _setting(self, resources: Resources) -> StepSetting | None:
        target, plugins = self.follows, resources.manifest.plugins
        if self.step.use not in FOLLOWING_BACKEND:
            return None
        return StepSetting(plugins, target.options, target.allow, is_targets=True) if target else StepSetting(plugins)

    def needed_parts(self, context: Context) -> dict[str, str]:
        return {INPUT: context.result_of(self.previous)["sha256"]}

    def run(self, context: Context, reuse: Reuse) -> StepResult:
        step, before = self.step, context.result_of(self.previous)
        plugin = context.resources.steps[step.use].plugin
        files, setting = (self.previous.output, self.output), self._setting(context.resources)
        request = StepRequest(step.use, plugin, step.parameters, *files, before["flaws"], self.scratch, setting)
        try:
            return self._call(context, run_step, request, unchanged=self.previous.files(before))
        except NoEqual as error:
            raise context.resources.workers.call(cure_opset, error, request) from None

    def named_files(self, resources: Resources) -> list[str]:
        arguments = self.step.parameters["run"] if self.step.use == "command" else ()
        return [*paths_in(self.step.parameters, resources.steps[self.step.use].path_schema), *arguments]

    def _public_parameters(self, resources: Resources) -> dict[str, Any]:
        step = self.step
        parameters = public_values(step.parameters, resources.steps[step.use].path_schema)
        if step.use == "command":
            parameters["run"] = public_arguments(step.parameters["run"])
        return parameters

    def provenance(self, context: Context) -> dict[str, Any]:
        step, result = self.step, context.result_of(self)
        return {
            "use": step.use,
            "parameters": self._shared(context.resources, "public parameters", self._public_parameters),
            "changes": context.resources.changes(step),
            "sha256": result["sha256"],
            "changed": result["changed"],
            "declined": result["declined"],
            "warnings": result["warnings"],
            "operators": result["operators"],
        }

    def stage(self, context: Context) -> Stage:
        """What the checks are told of this step."""
        resources, step = context.resources, self.step
        reference = StepReference(step.use, resources.steps[step.use].plugin, step.parameters)
        return stage_of(self.label, Path(self.output), resources.changes(step), context.result_of(self), reference)

    def stage_key(self, context: Context) -> dict[str, Any]:
        """The same for the check's key, in which a reference stands for the step's code and parameters."""
        stage, result, key = self.stage(context), context.result_of(self), KeyBuilder(resources=context.resources)
        if stage.reference:
            self.add_declared(key)
        if stage.effects.same_as:
            key.add(context.resources.code.of_built_in(stage.effects.same_as))
        return vars(stage) | {"path": result["sha256"], "effects": vars(stage.effects), "reference": key.parts}
