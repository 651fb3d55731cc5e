"""The piece of a model that holds a step's edit, between tensors that are the same before and after the step."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from pipeline.checks.baseline import Baseline
from pipeline.checks.edits import Edit
from pipeline.checks.model_file import Values
from pipeline.checks.plan import CheckPlan, Settings
from pipeline.checks.proof import is_plain
from pipeline.checks.tolerance import arrays_in, is_float, measure
from pipeline.checks.transition import Transition
from pipeline.graph import dataflow
from pipeline.runtimes.refusal import Refused
from pipeline.util.process import ChildDied

_LINEAR = {"Conv", "ConvTranspose", "MatMul", "Gemm"}


@dataclass(frozen=True)
class Excerpt:
    """Its tensors go by their names after the step."""

    step: Transition
    edit: Edit
    starts: list[str]
    """The inputs, and the results of the last linear layers before the edit."""
    ends: list[str]
    """The first tensors behind the edit on which both files agree, or else the last ones."""
    samples: tuple[Values, Values]
    """A feed and those tensors, before and after the step."""


def excerpts(plan: CheckPlan, baseline: Baseline, steps: Sequence[Transition], settings: Settings) -> Iterator[Excerpt]:
    """One for each of the plan's `steps` that edits nodes, and whose files both run on the baseline's first sample."""
    for index, step in enumerate(plan.transitions):
        if step not in steps or step.is_opaque or step.plugin_inputs or is_plain(step):
            continue
        feeds = plan.feeds_around(index, baseline.samples[0])
        if [len(feed) for feed in feeds] == [len(step.before.inputs), len(step.after.inputs)]:
            with suppress(Refused, ChildDied):
                if found := _excerpt(step, plan.compared[index + 1], feeds, settings):
                    yield found


def _excerpt(step: Transition, last: Sequence[str], feeds: Sequence[Values], settings: Settings) -> Excerpt | None:
    before, after, graph = step.before, step.after, step.after.model.graph
    edit = Edit(step, last)
    written = [name for node in edit.nodes for name in node.output if name]
    # A layer that reads no weight, as in attention, may be bounded by what it reads.
    layers = (node for node in graph.node if node.op_type in _LINEAR and node.input[1] not in after.varying)
    linear = {node.output[0] for node in layers if node.output[0] in after.varying}
    read = {name for node in edit.nodes for name in dataflow.reads(node)}
    read |= {name for node in dataflow.upstream(graph, read, linear) for name in dataflow.reads(node)}
    nearest = sorted(linear & read)
    origins = {
        name: origin
        for name in (*nearest, *(name for name in written if name in after.varying), *last)
        if (origin := step.origin(name)) in before.producers and name in after.producers
        if origin and origin not in before.uncomputable and name not in after.uncomputable
    }
    if not (written and origins):
        return None
    old = before.run([feeds[0]], list(dict.fromkeys(origins.values())))[0]
    new = after.run([feeds[1]], list(origins))[0]
    tolerance = settings.override or step.tolerance
    agreeing = {name for name, origin in origins.items() if not measure(old[origin], new[name], tolerance).fault}
    touched = dataflow.downstream(graph, edit.nodes, agreeing)
    ends = [name for name in origins if name in touched and name in agreeing]
    starts = [name for name in nearest if name in agreeing and is_float(new[name].dtype)]
    starts += [name for name in after.inputs if _is_fed_alike(old.get(step.origin(name) or ""), new[name])]
    return Excerpt(step, edit, starts, ends, (old, new)) if ends else None


def _is_fed_alike(old: object, new: object) -> bool:
    return (
        isinstance(old, np.ndarray)
        and isinstance(new, np.ndarray)
        and old.shape == new.shape
        and (old.dtype == new.dtype or not is_float(new.dtype))
    )


def shows_the_edit(excerpt: Excerpt) -> bool:
    """Whether the files agree right behind the edit, on values that a wrong edit would hardly give."""
    arrays = [arrays_in(excerpt.samples[1][name]) for name in excerpt.ends]
    return all(
        any(is_float(array.dtype) and len(np.unique(array[np.isfinite(array)])) > 2 for array in each)
        for each in arrays
    )
