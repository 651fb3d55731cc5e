"""Finding a step by its name or its function, with no manifest needed."""

import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pipeline.api import Changes, Step, declaration
from pipeline.cli.common.known_steps import zoo_plugins
from pipeline.cli.common.parameters import conformed
from pipeline.engine.code import built_in_names
from pipeline.engine.step_registry import plugin_steps, require_plugin
from pipeline.errors import BuildError, nearest, no_file, unknown
from pipeline.manifest.schema import COMMAND_STEP, of_parameters
from pipeline.manifest.sources import check_arguments
from pipeline.manifest.validation import Schema, map_paths
from pipeline.plugins.signature import parameter_schema
from pipeline.plugins.steps import BUILT_IN, describe_plugin, find_step
from pipeline.work.messages import FOLLOWING_BACKEND, StepSetting


@dataclass(frozen=True)
class ResolvedStep:
    """A step that was found by its name or its function."""

    name: str
    step: Step | None
    """None for the step `command`, which runs a program and has no Python function."""
    setting: StepSetting | None = None

    @property
    def runnable(self) -> Step | str:
        """What to pass to `Workspace.edit`: a user's step itself, or a built-in step's name."""
        is_users = self.step and not self.step.function.__module__.startswith(f"{BUILT_IN}.")
        return self.step if self.step and is_users else self.name

    @property
    def schema(self) -> Schema:
        return of_parameters(self.name, parameter_schema(self.step) if self.step else COMMAND_STEP)

    def parameters(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Validate the given values, and fill in the defaults."""
        values = conformed(given, self.schema)
        map_paths(values, self.schema, _require_file)
        return values if self.step else values | {"run": _arguments(values["run"])}

    def changes(self, parameters: Mapping[str, Any]) -> Changes:
        return self.step.changes if self.step else parameters["changes"]


def resolve_step(step: object, plugins: Sequence[str] = ()) -> ResolvedStep:
    """Look a name up among the built-in steps, and in `plugins` or else the plug-ins of the zoo in this folder."""
    if declared := declaration(step):
        return ResolvedStep(declared.name, declared)
    if not isinstance(step, str):
        raise BuildError(
            f"{getattr(step, '__name__', repr(step))} is no step", fix="give a step's name, or a function with @step"
        )
    names = ["command", *built_in_names()]
    searched = plugins or ([] if step in names else zoo_plugins())
    theirs = plugin_steps(searched, lambda plugin: describe_plugin(require_plugin(plugin)))
    if step in theirs:
        return ResolvedStep(step, find_step(step, theirs[step][0]))
    if step not in names:
        error = unknown("step", step, [*names, *theirs])
        error.fix += "" if searched or nearest(step, names) else "; for a step of your own, name its plug-in file"
        raise error
    setting = StepSetting(tuple(plugins or zoo_plugins())) if step in FOLLOWING_BACKEND else None
    return ResolvedStep(step, None if step == "command" else find_step(step, ""), setting)


def _require_file(path: str) -> str:
    if not os.path.exists(path):
        raise no_file(path, "correct the path")
    return path


def _arguments(run: list[str]) -> list[str]:
    """A command that is given in one piece is split as a shell would split it."""
    check_arguments(run)
    try:
        return shlex.split(run[0]) if len(run) == 1 else run
    except ValueError as error:
        raise BuildError(f"the command cannot be split: {error}", fix="give it as a list of arguments") from None
