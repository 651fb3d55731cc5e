"""The plan for comparing a run of steps: which tensors matter in each file, and which files have to be run."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.checks.guess import complete_feed
from pipeline.checks.model_file import ModelFile, Values, only
from pipeline.checks.shapes import Shape, fixed_axes
from pipeline.checks.tolerance import UserTolerance
from pipeline.checks.transition import Transition
from pipeline.graph import dataflow
from pipeline.graph.elements import dtype_of
from pipeline.graph.interface import type_name

_MOST_PROBES = 16


@dataclass(frozen=True)
class Settings:
    seed: int
    override: UserTolerance | None
    is_proved: bool
    """Whether the last file is known to give the first one's results, so that it need not be run."""


class CheckPlan:
    """What to run and compare. `transitions[i]` leads from `files[i]` to `files[i + 1]`.

    The other lists have an entry for each file.
    """

    def __init__(self, source: ModelFile, transitions: Sequence[Transition], ends: Sequence[str] | None = None) -> None:
        """`ends` are the tensors of the last file that matter, where those are not its outputs."""
        self.transitions = list(transitions)
        self.files = [source, *(transition.after for transition in transitions)]
        self._last_step = sum(not transition.after.is_emitted for transition in transitions)
        self.source, self.artifact = self.files[0], self.files[-1]
        self.ends = list(self.artifact.ends if ends is None else ends)

        self.compared: list[list[str]] = [[] for _ in self.files]
        """The tensors that become the artifact's outputs, or that are compared in their place."""
        self.fetched: list[list[str]] = [[] for _ in self.files]
        """The compared tensors, and those that a later file takes as inputs."""
        self.untraced: list[list[str]] = [[] for _ in self.files]
        """The compared tensors that have no counterpart in the file before."""
        self.shapes: list[dict[str, Shape | None]] = [{} for _ in self.files]
        """The inputs' shapes, with the sizes that later steps fix."""
        self.dims: dict[str, int] = {}
        self._trace_tensors()
        self._trace_shapes()

    @property
    def fixes_sizes(self) -> bool:
        """Whether the steps ask for sizes that the source does not declare."""
        return self.shapes[0] != self.source.input_shapes

    def checkpoints(self, *, split_by_tolerance: bool) -> list[int]:
        """The files to run if all goes well. Steps that may move values are judged alone, so the rest stays exact."""
        stops = {len(self.transitions)}
        for index, transition in enumerate(self.transitions, 1):
            moves = transition.stage.changes != "nothing" and split_by_tolerance
            if moves or transition.is_opaque or transition.plugin_inputs or self.untraced[index]:
                stops |= {index - 1, index}
        last = self._last_step
        if len(self.transitions) > last:
            if self.compared[last] != self.compared[-1]:
                stops.add(last)
            elif last and not self.transitions[last - 1].is_opaque:
                stops.discard(last)
        return sorted(stops - {0})

    def carry(self, values: Values, start: int, stop: int) -> Values:
        """What file `stop` should hold, given the `values` of file `start`. It lacks what cannot be followed."""
        for index in range(start + 1, stop + 1):
            transition, carried = self.transitions[index - 1], {}
            for name in (*self.fetched[index], *transition.after.inputs):
                if (origin := transition.origin(name)) is None or origin not in values:
                    continue
                value = values[origin]
                if name in transition.after.inputs and isinstance(value, np.ndarray):
                    value = transition.as_input(value, name, self.shapes[index][name])
                    if value is None:
                        continue
                carried[name] = value
            values = carried
        return values

    def last_feed(self, values: Values, seed: int) -> Values:
        """The last file's feed for these `values` of the first, with guesses for what cannot be followed."""
        return complete_feed(self.artifact, self.shapes[-1], self.carry(values, 0, len(self.transitions)), seed)

    def feeds_around(self, index: int, values: Values) -> list[Values]:
        """The feeds before and after `transitions[index]`, as far as they follow from the first file's `values`."""
        return [only(self.carry(values, 0, at), self.files[at].inputs) for at in (index, index + 1)]

    def input_types(self, name: str) -> list[np.dtype[Any]]:
        """The types that a source's input passes through, its own first."""
        types = [dtype_of(self.source.inputs[name])]
        for transition in self.transitions:
            successor = next((new for new in transition.after.inputs if transition.origin(new) == name), None)
            if successor is None or transition.is_opaque:
                break
            name = successor
            types.append(dtype_of(transition.after.inputs[name]))
        return list(dict.fromkeys(dtype for dtype in types if dtype is not None))

    def _trace_tensors(self) -> None:
        probes = self._probes()
        compared, feeding = list(self.ends), list[str]()
        for index in reversed(range(len(self.files))):
            file = self.files[index]
            if not file.uncomputable.isdisjoint(compared):
                compared += file.ends
            self.compared[index] = _reachable([*compared, *probes[index]], file)
            self.fetched[index] = _reachable([*self.compared[index], *feeding], file)
            if not index:
                return
            transition = self.transitions[index - 1]
            origins = {name: transition.origin(name) for name in self.compared[index]}
            self.untraced[index] = [name for name, origin in origins.items() if origin is None]
            compared = [origin for origin in origins.values() if origin is not None]
            if transition.is_opaque or (self.untraced[index] and not transition.plugin_inputs):
                compared += transition.before.ends
            feeding = [origin for name in (*feeding, *file.inputs) if (origin := transition.origin(name)) is not None]

    def _probes(self) -> list[list[str]]:
        """Inner tensors that show a fault where outputs may not: what goes into an ArgMax or a plug-in."""
        found: list[list[str]] = [[] for _ in self.files]
        source = self.source
        if self._last_step:
            discrete = not any("float" in type_name(value.type) for value in source.outputs.values())
            nodes = source.decisions if discrete else []
            hidden = dataflow.downstream(source.model.graph, nodes)
            read = [name for node in nodes for name in node.input[:1] if name not in hidden]
            found[0] = [name for name in dict.fromkeys(read) if name in source.varying][-_MOST_PROBES:]
        for index, transition in enumerate(self.transitions[: self._last_step]):
            found[index] += transition.plugin_inputs
            found[index + 1] = [successor for name in found[index] if (successor := transition.successor(name))]
        return found

    def _trace_shapes(self) -> None:
        self.shapes[-1] = self.artifact.input_shapes
        for index in reversed(range(len(self.transitions))):
            transition = self.transitions[index]
            declared = transition.before.input_shapes
            shapes = self.shapes[index] = dict(declared)
            for name, required in self.shapes[index + 1].items():
                if (origin := transition.origin(name)) is not None and origin in shapes:
                    shapes[origin] = transition.shape_before(name, required)
                    for axis, size in fixed_axes(declared[origin], shapes[origin]):
                        self.dims.setdefault(axis, size)


def _reachable(names: list[str], file: ModelFile) -> list[str]:
    return [name for name in dict.fromkeys(names) if name not in file.uncomputable]
