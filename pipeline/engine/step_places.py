"""Where among a target's steps a search's own go, and how they are written."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from pipeline.engine.jobs.check import CheckJob
from pipeline.engine.jobs.emit import EmitJob
from pipeline.engine.searching import Slot, steps_of
from pipeline.graph.quantization.precision import NARROWING_STEPS
from pipeline.manifest.data_kinds import DataSet, ImageFolder
from pipeline.manifest.document import checked
from pipeline.manifest.editing import Splice, written_value
from pipeline.manifest.load import with_backend
from pipeline.manifest.model import Accuracy, StepUse
from pipeline.manifest.places import Keys
from pipeline.plugins.steps import describe_built_in
from pipeline.search.recipes import PROPOSED_STEPS

Entry = dict[str, Any]


class StepMaking:
    """From a built-in step's name and parameters to what the manifest would make of them, and back."""

    def __init__(self, check: CheckJob) -> None:
        self._backend, self._keys = check.target.backend, _own_list(check)
        self._schemas = {use: found["schema"] for use, found in describe_built_in(PROPOSED_STEPS).items()}

    def __call__(self, use: str, /, **given: Any) -> StepUse:
        schema = self._schemas[use]
        samples = {"calibration": str(given["calibration"])} if "calibration" in given else {}
        parameters = checked(with_backend(given | samples, schema, self._backend), schema, self._keys)
        return StepUse(use, parameters | {name: given[name] for name in samples}, self._keys)

    def entry(self, step: StepUse) -> Entry:
        usual = self(step.use).parameters
        given = {name: value for name, value in step.parameters.items() if value != usual.get(name)}
        return {"use": step.use} | given | {name: str(given[name]) for name in given.keys() & {"calibration"}}

    @staticmethod
    def calibration(slot: Slot, accuracy: Accuracy) -> str | DataSet:
        """The gate's samples, as a step in that slot gets them."""
        data = accuracy.inputs
        if isinstance(data, ImageFolder) and any(
            step.use == "preprocess" for step in steps_of(slot.check)[slot.stop :]
        ):
            data = replace(data, frames=None)
        return replace(data, part=slot.check.model.part) if isinstance(data, DataSet) else data


def slot_of(check: CheckJob, emit: EmitJob, *, may_be_shared: bool) -> Slot:
    """That of the target's last narrowing step, or else the end.

    A step stays that serves other targets or changes the interface. One that all parts share gives way if it is their
    last, and if `may_be_shared`.
    """
    steps, own = steps_of(check), _own_list(check)
    shared_list = ["models", emit.model.name, "targets", emit.target.name, "steps"]
    shared = [*shared_list, len(_listed(emit, shared_list)) - 1]
    is_everyones_last = all(list(steps_of(each)[-1].keys) == shared for each in emit.checks if steps_of(each))
    for at, step in reversed(list(enumerate(steps))):
        keys = list(step.keys)
        is_replaceable = keys[:-1] == own or (may_be_shared and keys == shared and is_everyones_last)
        if step.use in NARROWING_STEPS and step.parameters.get("keep_io", True) and is_replaceable:
            return Slot(check, at, at + 1)
    return Slot(check, len(steps), len(steps))


def splices_for(
    emit: EmitJob, entries: Mapping[Slot, Sequence[Entry]], unchanged: Collection[Slot] = ()
) -> list[Splice]:
    splices: list[Splice] = []
    for slot, new in entries.items():
        own, replaced = _own_list(slot.check), steps_of(slot.check)[slot.start : slot.stop]
        *home, position = replaced[0].keys if replaced else (*own, len(_listed(emit, own)))
        start = int(position)
        if home == own:
            if slot not in unchanged:
                splices.append(Splice(own, _written_at(emit, own), start, start + len(replaced), new))
            continue
        if (removal := Splice(home, _written_at(emit, home), start, start + 1, [])) not in splices:
            splices.append(removal)
        splices += [Splice(own, _written_at(emit, own), 0, 0, new)] if new else []
    return splices


def _own_list(check: CheckJob) -> list[str | int]:
    part = ["parts", check.model.part] if check.model.part else []
    return ["models", check.model.name, "targets", check.target.name, *part, "steps"]


def _written_at(emit: EmitJob, keys: Keys) -> Keys:
    """Empty if that list is written nowhere."""
    written = list(emit.model.origin.trace(keys)[0] if emit.model.origin else keys)
    try:
        written_value(written)
    except KeyError:
        return []
    return written


def _listed(emit: EmitJob, keys: Keys) -> list[Any]:
    written = _written_at(emit, keys)
    return list(written_value(written)) if written else []
