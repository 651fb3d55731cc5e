"""Finding the steps that make a model pass a backend's rules, by trying each and reviewing again."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pipeline.backends import runner
from pipeline.backends.base import TargetModel
from pipeline.backends.findings import Review
from pipeline.backends.registry import BUILT_IN, BackendInfo, built_in
from pipeline.cli.common.known_steps import known_backends
from pipeline.cli.common.options import backend_named
from pipeline.cli.common.parameters import conformed
from pipeline.cli.common.step_lookup import resolve_step
from pipeline.cli.common.workspace import StoredModel, Workspace
from pipeline.engine.backend_plugins import describe, find_backend
from pipeline.errors import BuildError
from pipeline.manifest.load import step_parts
from pipeline.manifest.model import StepEntry
from pipeline.onnx_io.reader import read_skeleton
from pipeline.util.toml_text import toml_value

_MOST_STEPS = 12


@dataclass
class Cure:
    before: Review
    after: Review
    """Of the model once `steps` have run."""
    steps: list[StepEntry] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    """Why the steps that were proposed for what is still broken did not help."""

    @property
    def remarks(self) -> list[str]:
        """What is left for the user to see to."""
        fixes_sizes = any(step_parts(entry)[0] == "set_input_shapes" for entry in self.steps)
        guesses = ["the sizes in set_input_shapes are guesses: set those that you will feed"] * fixes_sizes
        uncured = [f"no step cures [{each.rule}] {each.summary}; cure: {each.cure}" for each in self.after.broken]
        return [*guesses, *uncured, *(self.failures if uncured else ())]


def resolve_backend(word: str, plugins: Sequence[str]) -> BackendInfo:
    """Look a name up among the built-in backends, and in `plugins` or else the plug-ins of the zoo in this folder."""
    if word in BUILT_IN and not plugins:
        return describe(built_in(word))
    with known_backends(plugins) as backends:
        return backend_named(word, backends)


def cure(workspace: Workspace, stored: StoredModel, backend: BackendInfo, options: Mapping[str, Any]) -> Cure:
    settled = conformed(options, backend.options)
    plugin = find_backend(backend.name, backend.plugin) if backend.plugin else None

    def review(each: StoredModel) -> Review:
        model = read_skeleton(each.path)
        return runner.review(TargetModel(backend.name, model, each.path, None, settled, (), None, plugin=plugin))

    first = review(stored)
    found = Cure(first, first)
    while len(found.steps) < _MOST_STEPS and (edited := _advance(workspace, stored, review, found)):
        stored = edited
    return found


def _advance(
    workspace: Workspace, stored: StoredModel, review: Callable[[StoredModel], Review], found: Cure
) -> StoredModel | None:
    """Add the first of the proposed steps that changes what the backend has to say."""
    found.failures = []
    for entry in [*found.after.steps, *found.after.advised]:
        name, given = step_parts(entry)
        try:
            edited = workspace.edit(stored, name, resolve_step(name).parameters(given))
        except BuildError as error:
            found.failures.append("; ".join([f"{toml_value(entry)} was tried: {error.what}", *error.details[:3]]))
            continue
        now = review(edited)
        if (now.broken, now.warnings) == (found.after.broken, found.after.warnings):
            found.failures.append(f"{toml_value(entry)} was tried, and did not help")
            continue
        found.steps.append(entry)
        found.after = now
        return edited
    return None
