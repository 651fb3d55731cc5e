"""The plan of a check: which tensor became which at each step, what to compare, and which files to run."""

from collections.abc import Collection, Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.checks.chain import Chain, Stage
from pipeline.checks.model_file import ModelFile, Values
from pipeline.checks.shapes import Shape, before_reshape, fixed_axes, overlay, reshaped
from pipeline.checks.tolerance import EXACT, INT8, ROUNDING, RelativeTolerance, narrow_weight_bytes
from pipeline.graph import dataflow
from pipeline.graph.declared import could_equal
from pipeline.graph.elements import dtype_of
from pipeline.graph.interface import shape_of, type_name
from pipeline.onnx_io import walk
from pipeline.store.digest import hash_bytes
from pipeline.util.paths import TRIAL_PREFIX
from pipeline.util.text import some_quoted

# Not imported from the step, so that a mistake there cannot hide itself here.
NMS_OUTPUTS = ("num_detections", "nmsed_boxes", "nmsed_scores", "nmsed_classes")
_NMS_SETTINGS: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(("kind", "boxes", "scores", "anchors"), (str,)),
    **dict.fromkeys(("max_detections", "max_classes_per_detection", "background_label_id"), (int,)),
    **dict.fromkeys(("iou_threshold", "score_threshold", "y_scale", "x_scale", "h_scale", "w_scale"), (int, float)),
    "per_class": (bool,),
}
_KINDS = ("float", "int")


class Transition:
    """One step, with the files before and after it: which tensor became which, and how far values may move."""

    def __init__(self, stage: Stage, before: ModelFile, after: ModelFile) -> None:
        self.stage = stage
        self.before = before
        self.after = after
        self.nms = _nms_settings(stage.facts.get("nms"), before)
        self.chooses_outputs = stage.use in ("set_outputs", "extract") or stage.changes == "results"
        self._renamed = {old: new for old, new in stage.renamed.items() if not self._takes_anothers_name(old, new)}
        self._former: dict[str, list[str]] = {}
        for old, new in self._renamed.items():
            self._former.setdefault(new, []).append(old)

    def origin(self, name: str) -> str | None:
        """The tensor before the step that held the values of `name`."""
        if name in self.after.inputs:
            return self._input_origins.get(name)
        if self.stage.changes == "results" or (self.nms and name in self.after.outputs and name in NMS_OUTPUTS):
            return None
        return self._by_name(name) or self._outputs_by_position.get(name)

    def successor(self, name: str) -> str | None:
        """The tensor after the step that holds the values of `name`."""
        for candidate in (self._renamed.get(name, name), name):
            if self.after.has(candidate) and self.origin(candidate) == name:
                return candidate
        return None

    @cached_property
    def tolerance(self) -> RelativeTolerance:
        if self.stage.changes == "nothing":
            return EXACT
        if self.stage.changes == "rounding":
            return self.before.arithmetic
        tolerance = max(self.before.arithmetic, self.after.arithmetic)
        # With no narrow type in sight, the step may have rounded weights to INT8 and stored them as floats.
        quantized = narrow_weight_bytes(self.after.model) > narrow_weight_bytes(self.before.model)
        return INT8 if quantized or tolerance == ROUNDING else tolerance

    def undeclared_retyping(self) -> str:
        """How an output's type changed, if the step had no right to change it."""
        for name, value in self.after.outputs.items():
            old = self.before.outputs.get(self.origin(name) or "")
            if old is None or name in self.after.inputs:
                continue
            was, now = type_name(old.type), type_name(value.type)
            if was != now and (
                self.stage.changes == "nothing" or not any(kind in was and kind in now for kind in _KINDS)
            ):
                return f'output "{name}" is {now} instead of {was}'
        return ""

    def undeclared_selection(self) -> str:
        """How the step lost or reordered outputs, if it brought in no other and so cannot have meant to choose."""
        origins = [self.origin(name) for name in self.after.outputs]
        if self.chooses_outputs or len(origins) > len(self.before.outputs) or set(origins) - self.before.outputs.keys():
            return ""
        if dropped := self.dropped_outputs():
            return f"dropped the output {some_quoted(dropped)}"
        for place, (old, origin) in enumerate(zip(self.before.outputs, dict.fromkeys(origins), strict=True), 1):
            if origin != old:
                return f'swapped outputs: "{origin}" stands in place {place}, instead of "{old}"'
        return ""

    def dropped_outputs(self) -> list[str]:
        origins = set(map(self.origin, self.after.outputs))
        return [name for name in self.before.outputs if name not in origins]

    def shape_before(self, name: str, required: Shape | None) -> Shape | None:
        """The shape in which to feed the origin of input `name`, for it to arrive in the `required` one."""
        shape, declared = shape_of(self.before.inputs[self._input_origins[name]]), shape_of(self.after.inputs[name])
        if shape is None or required is None or declared is None:
            return shape if shape is not None else required
        if len(shape) == len(required):
            kept = all(old == new for old, new in zip(shape, declared, strict=True) if isinstance(old, int))
            if kept or self.stage.use == "set_input_shapes":
                return overlay(shape, required)
            if self.stage.use != "reshape_input":
                return shape
        return before_reshape(shape, required)

    def _takes_anothers_name(self, old: str, new: str) -> bool:
        """Callers go by the names of inputs and outputs, so only `rename` may trade those among each other."""
        sides = self.before.inputs, self.before.outputs
        return self.stage.use != "rename" and any(old in side and new in side for side in sides)

    def _by_name(self, name: str) -> str | None:
        while True:
            kept = [name] if self._renamed.get(name, name) == name else []
            candidates = [*kept, *self._former.get(name, ()), name]
            # A tensor that took the name of an output, which moved on under another, claims to be that output.
            outputs = [old for old in candidates[:-1] if old in self.before.outputs and name in self.after.outputs]
            if found := next(filter(self.before.has, outputs + candidates), None):
                return found
            node = self.after.producers.get(name)
            if node is None or node.op_type != "Identity" or not walk.is_standard(node):
                return None
            name = node.input[0]

    @cached_property
    def _input_origins(self) -> dict[str, str]:
        found = {}
        for name in self.after.inputs:
            fed = [old for old in (*self._former.get(name, ()), name) if old in self.before.inputs]
            if origin := fed[0] if fed else self._by_name(name):
                found[name] = origin
        return found | _by_position(self.before.inputs, self.after.inputs, found)

    @cached_property
    def _outputs_by_position(self) -> dict[str, str]:
        found = {name: origin for name in self.after.outputs if (origin := self._by_name(name))}
        return {} if self.nms else _by_position(self.before.outputs, self.after.outputs, found)


def _nms_settings(fact: Any, before: ModelFile) -> Mapping[str, Any] | None:
    """The settings of an NMS tail, if `fact` is that. A plug-in may keep anything under the same key."""
    if not isinstance(fact, dict) or any(type(fact.get(key)) not in types for key, types in _NMS_SETTINGS.items()):
        return None
    return fact if all(before.has(fact[role]) for role in NMS_INPUTS) else None


def _by_position(old: Iterable[str], new: Collection[str], found: Mapping[str, str]) -> dict[str, str]:
    """Pair the names that came with those that went, if there are as many: scripts rename without telling."""
    taken = set(found.values())
    went, came = [name for name in old if name not in taken], [name for name in new if name not in found]
    return dict(zip(came, went, strict=True)) if len(came) == len(went) else {}


def trace(transitions: Iterable[Transition], name: str) -> str | None:
    """The tensor before the first of `transitions` that held the values of `name`, a tensor after the last."""
    for transition in reversed(list(transitions)):
        origin = transition.origin(name)
        if origin is None:
            return None
        name = origin
    return name


def coarsest(transitions: Iterable[Transition]) -> RelativeTolerance:
    """How far values may move over all of `transitions`. Nothing is compared across a step that changes the results."""
    return max(
        (transition.tolerance for transition in transitions if transition.stage.changes != "results"), default=EXACT
    )


NMS_INPUTS = ("boxes", "scores", "anchors")
_MOST_PROBES = 16


class CheckPlan:
    """What to run and compare. `transitions[i]` leads from `files[i]` to `files[i + 1]`.

    The other lists have an entry for each file.
    """

    def __init__(self, chain: Chain, artifact: Path) -> None:
        scratch = chain.source.with_name(f"{TRIAL_PREFIX}{hash_bytes(bytes(chain.evidence.absolute()))[:16]}.part")
        stages = list(chain.stages)
        self.files = [ModelFile(chain.source, scratch, source_sha256=chain.source_sha256)]
        self.files += [ModelFile(stage.path, scratch) for stage in stages]
        self._last_step = len(stages)
        last = stages[-1].path if stages else chain.source
        if artifact != last and not self.files[-1].foreign_nodes:
            stages.append(Stage("writing the artifact", "", artifact, "nothing", {}, {}))
            self.files.append(ModelFile(last, scratch, emitted=artifact))
        self.transitions = [Transition(*each) for each in zip(stages, self.files, self.files[1:], strict=False)]
        self.source, self.artifact = self.files[0], self.files[-1]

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

    def checkpoints(self, *, split_by_tolerance: bool) -> list[int]:
        """The files to run if all goes well. Steps that may move values are judged alone, so the rest stays exact."""
        stops = {len(self.transitions)}
        for index, transition in enumerate(self.transitions, 1):
            changes = transition.stage.changes
            if (
                changes == "results"
                or self.untraced[index]
                or transition.nms
                or (changes != "nothing" and split_by_tolerance)
            ):
                stops |= {index - 1, index}
        last = self._last_step
        if len(self.transitions) > last:
            as_emitted = self.compared[last] == self.compared[-1]
            if not as_emitted or (last and self.transitions[last - 1].nms):
                stops.add(last)
            elif last and self.transitions[last - 1].stage.changes != "results":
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
                    value = _as_input(value, transition, name, self.shapes[index][name])
                    if value is None:
                        continue
                carried[name] = value
            values = carried
        return values

    def input_types(self, name: str) -> list[np.dtype[Any]]:
        """The types that a source's input passes through, its own first."""
        types = [dtype_of(self.source.inputs[name])]
        for transition in self.transitions:
            successor = next((new for new in transition.after.inputs if transition.origin(new) == name), None)
            if successor is None or transition.stage.changes == "results":
                break
            name = successor
            types.append(dtype_of(transition.after.inputs[name]))
        return list(dict.fromkeys(dtype for dtype in types if dtype is not None))

    def _trace_tensors(self) -> None:
        probes = self._probes()
        compared, feeding = list(self.artifact.ends), list[str]()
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
            if transition.stage.changes == "results" or (self.untraced[index] and not transition.nms):
                compared += transition.before.ends
            feeding = [origin for name in (*feeding, *file.inputs) if (origin := transition.origin(name)) is not None]

    def _probes(self) -> list[list[str]]:
        """Inner tensors that show a fault where outputs may not: what goes into an NMS, an ArgMax or a Dropout."""
        found: list[list[str]] = [[] for _ in self.files]
        source = self.source
        if self._last_step:
            discrete = not any("float" in type_name(value.type) for value in source.outputs.values())
            nodes = source.random_nodes + (source.decisions if discrete else [])
            hidden = dataflow.downstream(source.model.graph, nodes)
            read = [name for node in nodes for name in node.input[:1] if name not in hidden]
            found[0] = [name for name in dict.fromkeys(read) if name in source.varying][-_MOST_PROBES:]
        for index, transition in enumerate(self.transitions[: self._last_step]):
            if transition.nms:
                found[index] += [transition.nms[role] for role in NMS_INPUTS]
            found[index + 1] = [successor for name in found[index] if (successor := transition.successor(name))]
        return found

    def _trace_shapes(self) -> None:
        self.shapes[-1] = {name: shape_of(value) for name, value in self.artifact.inputs.items()}
        for index in reversed(range(len(self.transitions))):
            transition = self.transitions[index]
            declared = {name: shape_of(value) for name, value in transition.before.inputs.items()}
            shapes = self.shapes[index] = dict(declared)
            for name, required in self.shapes[index + 1].items():
                if (origin := transition.origin(name)) is not None and origin in shapes:
                    shapes[origin] = transition.shape_before(name, required)
                    for axis, size in fixed_axes(declared[origin], shapes[origin]):
                        self.dims.setdefault(axis, size)


def _reachable(names: list[str], file: ModelFile) -> list[str]:
    return [name for name in dict.fromkeys(names) if name not in file.uncomputable]


def _as_input(value: Any, transition: Transition, name: str, shape: Shape | None) -> Any:
    """`value` in the type and shape of the input `name`, or None if it has no such form."""
    dtype = dtype_of(transition.after.inputs[name])
    if dtype is None or (dtype.kind == "O") != (value.dtype.kind == "O"):
        return None if dtype is not None or transition.after.inputs[name].type.HasField("sequence_type") else value
    if shape is not None and not could_equal(value.shape, shape):
        former = transition.before.inputs.get(transition.origin(name) or "")
        only_ones = transition.stage.use != "reshape_input"
        new_sizes = reshaped(value.shape, (former and shape_of(former)) or [], shape, only_ones=only_ones)
        if new_sizes is None:
            return None
        value = value.reshape(new_sizes)
    with np.errstate(all="ignore"):
        return value.astype(dtype, copy=False)
