"""The plan of a check: which tensors matter in each file of the chain, and which files have to be run."""

from pathlib import Path
from typing import Any

import numpy as np

from pipeline.checks import sizes
from pipeline.checks.chain import Chain, Stage
from pipeline.checks.link import Link
from pipeline.checks.sizes import Shape
from pipeline.checks.snapshot import Snapshot, Values
from pipeline.graph import dataflow
from pipeline.graph.declared import could_equal
from pipeline.graph.elements import dtype_of
from pipeline.graph.interface import shape_of, type_name
from pipeline.store.digest import hash_bytes
from pipeline.util.paths import TRIAL_PREFIX

NMS_INPUTS = ("boxes", "scores", "anchors")
_MOST_WITNESSES = 16


class Route:
    """`links[i]` leads from `snapshots[i]` to `snapshots[i + 1]`, and the other lists go with `snapshots`."""

    def __init__(self, chain: Chain, artifact: Path) -> None:
        scratch = chain.source.with_name(f"{TRIAL_PREFIX}{hash_bytes(bytes(chain.evidence.absolute()))[:16]}.part")
        stages = list(chain.stages)
        self.snapshots = [Snapshot(chain.source, scratch, source_sha256=chain.source_sha256)]
        self.snapshots += [Snapshot(stage.path, scratch) for stage in stages]
        self._last_step = len(stages)
        last = stages[-1].path if stages else chain.source
        if artifact != last and not self.snapshots[-1].foreign_nodes:
            stages.append(Stage("writing the artifact", "", artifact, "nothing", {}, {}))
            self.snapshots.append(Snapshot(last, scratch, emitted=artifact))
        self.links = [Link(*each) for each in zip(stages, self.snapshots, self.snapshots[1:], strict=False)]
        self.source, self.artifact = self.snapshots[0], self.snapshots[-1]

        self.compared: list[list[str]] = [[] for _ in self.snapshots]
        """The tensors that the artifact's results stand on."""
        self.fetched: list[list[str]] = [[] for _ in self.snapshots]
        """Those, and the ones that feed a later file."""
        self.untraced: list[list[str]] = [[] for _ in self.snapshots]
        """The compared tensors that the step before brought in."""
        self.shapes: list[dict[str, Shape | None]] = [{} for _ in self.snapshots]
        """The inputs' shapes, with the sizes that later steps fix."""
        self.dims: dict[str, int] = {}
        self._trace_tensors()
        self._trace_shapes()

    def checkpoints(self, *, split_by_grade: bool) -> list[int]:
        """The files to run if all goes well. Steps that may move values are judged alone, so the rest stays exact."""
        stops = {len(self.links)}
        for index, link in enumerate(self.links, 1):
            changes = link.stage.changes
            if changes == "results" or self.untraced[index] or link.nms or (changes != "nothing" and split_by_grade):
                stops |= {index - 1, index}
        last = self._last_step
        if len(self.links) > last:
            as_emitted = self.compared[last] == self.compared[-1]
            if not as_emitted or (last and self.links[last - 1].nms):
                stops.add(last)
            elif last and self.links[last - 1].stage.changes != "results":
                stops.discard(last)
        return sorted(stops - {0})

    def carry(self, values: Values, start: int, stop: int) -> Values:
        """What file `stop` should hold, given the `values` of file `start`. It lacks what cannot be followed."""
        for index in range(start + 1, stop + 1):
            link, carried = self.links[index - 1], {}
            for name in (*self.fetched[index], *link.after.inputs):
                if (origin := link.origin(name)) is None or origin not in values:
                    continue
                value = values[origin]
                if name in link.after.inputs and isinstance(value, np.ndarray):
                    value = _as_input(value, link, name, self.shapes[index][name])
                    if value is None:
                        continue
                carried[name] = value
            values = carried
        return values

    def input_types(self, name: str) -> list[np.dtype[Any]]:
        """The types that a source's input passes through, its own first."""
        types = [dtype_of(self.source.inputs[name])]
        for link in self.links:
            heir = next((new for new in link.after.inputs if link.origin(new) == name), None)
            if heir is None or link.stage.changes == "results":
                break
            name = heir
            types.append(dtype_of(link.after.inputs[name]))
        return list(dict.fromkeys(dtype for dtype in types if dtype is not None))

    def _trace_tensors(self) -> None:
        witnesses = self._witnesses()
        compared, feeding = list(self.artifact.ends), list[str]()
        for index in reversed(range(len(self.snapshots))):
            snapshot = self.snapshots[index]
            if not snapshot.out_of_reach.isdisjoint(compared):
                compared += snapshot.ends
            self.compared[index] = _reachable([*compared, *witnesses[index]], snapshot)
            self.fetched[index] = _reachable([*self.compared[index], *feeding], snapshot)
            if not index:
                return
            link = self.links[index - 1]
            origins = {name: link.origin(name) for name in self.compared[index]}
            self.untraced[index] = [name for name, origin in origins.items() if origin is None]
            compared = [origin for origin in origins.values() if origin is not None]
            if link.stage.changes == "results" or (self.untraced[index] and not link.nms):
                compared += link.before.ends
            feeding = [origin for name in (*feeding, *snapshot.inputs) if (origin := link.origin(name)) is not None]

    def _witnesses(self) -> list[list[str]]:
        """Inner tensors that show a fault where outputs may not: what goes into an NMS, an ArgMax or a Dropout."""
        found: list[list[str]] = [[] for _ in self.snapshots]
        source = self.source
        if self._last_step:
            discrete = not any("float" in type_name(value.type) for value in source.outputs.values())
            nodes = source.random_nodes + (source.decisions if discrete else [])
            hidden = dataflow.downstream(source.model.graph, nodes)
            read = [name for node in nodes for name in node.input[:1] if name not in hidden]
            found[0] = [name for name in dict.fromkeys(read) if name in source.varying][-_MOST_WITNESSES:]
        for index, link in enumerate(self.links[: self._last_step]):
            if link.nms:
                found[index] += [link.nms[role] for role in NMS_INPUTS]
            found[index + 1] = [heir for name in found[index] if (heir := link.successor(name))]
        return found

    def _trace_shapes(self) -> None:
        self.shapes[-1] = {name: shape_of(value) for name, value in self.artifact.inputs.items()}
        for index in reversed(range(len(self.links))):
            link = self.links[index]
            declared = {name: shape_of(value) for name, value in link.before.inputs.items()}
            shapes = self.shapes[index] = dict(declared)
            for name, required in self.shapes[index + 1].items():
                if (origin := link.origin(name)) is not None and origin in shapes:
                    shapes[origin] = link.shape_before(name, required)
                    for axis, size in sizes.fixed_axes(declared[origin], shapes[origin]):
                        self.dims.setdefault(axis, size)


def _reachable(names: list[str], snapshot: Snapshot) -> list[str]:
    return [name for name in dict.fromkeys(names) if name not in snapshot.out_of_reach]


def _as_input(value: Any, link: Link, name: str, shape: Shape | None) -> Any:
    """`value` in the type and shape of the input `name`, or None if it has no such form."""
    dtype = dtype_of(link.after.inputs[name])
    if dtype is None or (dtype.kind == "O") != (value.dtype.kind == "O"):
        return None if dtype is not None or link.after.inputs[name].type.HasField("sequence_type") else value
    if shape is not None and not could_equal(value.shape, shape):
        former = link.before.inputs.get(link.origin(name) or "")
        only_ones = link.stage.use != "reshape_input"
        new_sizes = sizes.reshaped(value.shape, (former and shape_of(former)) or [], shape, only_ones=only_ones)
        if new_sizes is None:
            return None
        value = value.reshape(new_sizes)
    with np.errstate(all="ignore"):
        return value.astype(dtype, copy=False)
