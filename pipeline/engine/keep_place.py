"""Where in the manifest a target's `keep_nodes` goes, and which other targets then get it too."""

from collections.abc import Sequence
from dataclasses import dataclass

from pipeline.engine.jobs.check import CheckJob
from pipeline.engine.jobs.step import StepJob
from pipeline.engine.zoo import Zoo
from pipeline.errors import BuildError
from pipeline.manifest.editing import require_unedited, set_step_list, written_value
from pipeline.manifest.expansion import placeholder
from pipeline.manifest.load import step_parts
from pipeline.manifest.model import Manifest
from pipeline.manifest.places import Keys, place
from pipeline.search.recipes import KEY
from pipeline.util.text import shortened
from pipeline.util.toml_text import toml_pairs

_DRY_RUN = "; or run with --dry-run, and put the list where you want it"


@dataclass(frozen=True)
class KeepPlace:
    manifest: Manifest
    model: str
    keys: Keys
    """Where the step is written, which may be in a template."""
    others: dict[str, StepJob]
    """The model's other targets that have their step from that text, each with its job."""

    def write(self, names: Sequence[str]) -> list[str]:
        """Returns what to tell the user."""
        fix = f"run tune again, or give the step this yourself: {toml_pairs({KEY: names})}"
        require_unedited(self.manifest, self.model, fix)
        set_step_list(self.keys, KEY, names, self.model)
        lines = [f"wrote {KEY} into {place(['models', self.model, *self.keys[2:]])}"]
        if self.keys[0] == "templates":
            lines.append(f'the template "{self.keys[1]}" is unchanged: the model now has its own copy of the steps')
        if self.others:
            lines.append(f"that step also serves {shortened(list(self.others))}, which tune did not measure")
        return lines


def keep_place(zoo: Zoo, check: CheckJob, tuned: StepJob) -> KeepPlace:
    """Raises if one list cannot suit all that the step's text serves."""
    keys = _written_at(check, check.steps.index(tuned))
    others = {
        target_name(job): step
        for job in zoo.jobs.values()
        if isinstance(job, CheckJob) and job is not check and job.model.name == check.model.name
        for at, step in enumerate(job.steps)
        if _written_at(job, at) == keys
    }
    use, where = tuned.step.use, place(keys)
    if parts := [name for name, step in others.items() if step.model.part != check.model.part]:
        raise BuildError(
            f"this {use} runs on every part, and one part's nodes are not another's",
            details=[f"it also serves {shortened(parts)}"],
            where=where,
            fix=f'move it into each part\'s steps, as in parts.{check.model.part}.steps = ["{use}"]{_DRY_RUN}',
        )
    name, given = step_parts(written_value(keys))
    if axis := placeholder(name) or placeholder(given.get(KEY)):
        raise BuildError(
            f'the axis "{axis}" of the matrix fills this step in, so it has no place for a list',
            where=where,
            fix=f'let the axis hold lists of whole steps, as in {axis} = {{ LABEL = ["{use}"] }}{_DRY_RUN}',
        )
    if unlike := [name for name, step in others.items() if _as_given(step) != _as_given(tuned)]:
        raise BuildError(
            f"this {use} also serves targets that give it other parameters, and so need another list",
            details=[f"they are {shortened(unlike)}"],
            where=where,
            fix=f'let the matrix hold lists of whole steps, as in AXIS = {{ LABEL = ["{use}"] }}{_DRY_RUN}',
        )
    return KeepPlace(zoo.manifest, check.model.name, keys, others)


def target_name(check: CheckJob) -> str:
    return f"{check.model.full_name}:{check.target.name}"


def _as_given(job: StepJob) -> dict[str, object]:
    """A model's step is one text, though each target fills in its own backend."""
    return {name: value for name, value in job.step.parameters.items() if name != "backend"}


def _written_at(check: CheckJob, position: int) -> Keys:
    """Targets that begin alike share a job, which knows only the first one's place, so this asks the manifest."""
    model = check.model
    keys = [*model.steps, *check.target.steps][position].where.keys
    return list(model.origin.trace(keys)[0] if model.origin else keys)
