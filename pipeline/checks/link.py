"""One step between two snapshots: which tensor became which, and how far values may move."""

from collections.abc import Collection, Iterable, Mapping
from functools import cached_property
from typing import Any

from pipeline.checks import precision, sizes
from pipeline.checks.chain import Stage
from pipeline.checks.sizes import Shape
from pipeline.checks.snapshot import Snapshot
from pipeline.checks.tolerance import EXACT, INT8, ROUNDING, Grade
from pipeline.graph.interface import shape_of, type_name
from pipeline.onnx_io import walk
from pipeline.util.text import some_quoted

# The check takes nothing from the step that it judges, not even these names.
NMS_OUTPUTS = ("num_detections", "nmsed_boxes", "nmsed_scores", "nmsed_classes")
_KINDS = ("float", "int")


class Link:
    def __init__(self, stage: Stage, before: Snapshot, after: Snapshot) -> None:
        self.stage = stage
        self.before = before
        self.after = after
        self.nms: Mapping[str, Any] | None = stage.facts.get("nms")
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
        for candidate in (self._renamed.get(name, name), name):
            if self.after.has(candidate) and self.origin(candidate) == name:
                return candidate
        return None

    @cached_property
    def grade(self) -> Grade:
        if self.stage.changes == "nothing":
            return EXACT
        if self.stage.changes == "rounding":
            return self.before.arithmetic
        grade = max(self.before.arithmetic, self.after.arithmetic)
        # With no narrow type in sight, the step may have rounded weights to INT8 and stored them as floats.
        quantized = precision.narrow_weight_bytes(self.after.model) > precision.narrow_weight_bytes(self.before.model)
        return INT8 if quantized or grade == ROUNDING else grade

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
                return sizes.overlay(shape, required)
            if self.stage.use != "reshape_input":
                return shape
        return sizes.before_reshape(shape, required)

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


def _by_position(old: Iterable[str], new: Collection[str], found: Mapping[str, str]) -> dict[str, str]:
    """Pair the names that came with those that went, if there are as many: scripts rename without telling."""
    taken = set(found.values())
    went, came = [name for name in old if name not in taken], [name for name in new if name not in found]
    return dict(zip(came, went, strict=True)) if len(came) == len(went) else {}


def trace(links: Iterable[Link], name: str) -> str | None:
    """The tensor before the first of `links` that held the values of `name`, a tensor after the last."""
    for link in reversed(list(links)):
        origin = link.origin(name)
        if origin is None:
            return None
        name = origin
    return name


def coarsest(links: Iterable[Link]) -> Grade:
    """How far values may move over all of `links`. Nothing is compared across a step that changes the results."""
    return max((link.grade for link in links if link.stage.changes != "results"), default=EXACT)
