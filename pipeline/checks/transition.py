"""One step between two model files: which tensor became which, and how far values may move."""

import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from pipeline.checks.chain import Chain, Stage
from pipeline.checks.model_file import ModelFile, Values
from pipeline.checks.shapes import Shape, before_reshape, fixed_count, overlay, reshaped
from pipeline.checks.tolerance import EXACT, INT8, ROUNDING, RelativeTolerance, is_float, narrow_weight_bytes
from pipeline.graph.declared import could_equal
from pipeline.graph.elements import dtype_of
from pipeline.graph.interface import shape_of, type_name
from pipeline.onnx_io import walk
from pipeline.store.digest import hash_bytes
from pipeline.util.paths import TRIAL_PREFIX
from pipeline.util.text import some_quoted

INTERFACE_FIX = (
    "correct the step; if the change is meant, declare it with cuts = true, "
    "or in a plug-in with Effects(selects_outputs=True)"
)
_KINDS = ("float", "int")


class Transition:
    """One step, with the files before and after it: which tensor became which, and how far values may move."""

    def __init__(self, stage: Stage, before: ModelFile, after: ModelFile) -> None:
        self.stage = stage
        self.before = before
        self.after = after
        self.plugin_inputs = list(filter(before.has, stage.effects.plugin_inputs)) if self._adds_plugin() else []
        """What feeds the plug-in node that the step added, if it added one."""
        self.reference = None if self.plugin_inputs else stage.reference
        self.is_opaque = stage.changes == "results" and not self.reference and not self.plugin_inputs
        """Whether nothing says what the step's results should be."""
        self._renamed = {old: new for old, new in stage.renamed.items() if not self._takes_anothers_name(old, new)}
        self._former: dict[str, list[str]] = {}
        for old, new in self._renamed.items():
            self._former.setdefault(new, []).append(old)

    def origin(self, name: str) -> str | None:
        """The tensor before the step that held the values of `name`."""
        if name in self.after.inputs:
            return self._input_origins.get(name)
        if self.is_opaque or (self.plugin_inputs and name in self.after.uncomputable):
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
        if self.stage.changes != "precision":
            return self.before.arithmetic
        tolerance = max(self.before.arithmetic, self.after.arithmetic)
        # With no narrow type in sight, the step may have rounded weights to INT8 and stored them as floats.
        return INT8 if self.quantizes or tolerance == ROUNDING else tolerance

    @cached_property
    def quantizes(self) -> bool:
        """Whether the step brought in weights or activations of 8 bits or fewer."""
        if self.stage.changes != "precision":
            return False
        return self.calibrates or narrow_weight_bytes(self.after.model) > narrow_weight_bytes(self.before.model)

    @cached_property
    def calibrates(self) -> bool:
        """Whether the step quantized activations to fixed ranges."""
        return self.stage.changes == "precision" and _static_quantizers(self.after) > _static_quantizers(self.before)

    @property
    def cuts(self) -> bool:
        """Whether a tensor that was computed before the step is fed after it."""
        return any(origin not in self.before.inputs for origin in self._input_origins.values())

    @property
    def frees_axes(self) -> bool:
        """Whether the inputs have more free axes after the step, or axes of other names."""
        old = [axis for axis in self.before.input_axes if not isinstance(axis, int)]
        new = [axis for axis in self.after.input_axes if not isinstance(axis, int)]
        return len(new) > len(old) or not set(new) <= set(old)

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
        """How the step cut the model, or lost or moved an input or output, unless it declared that.

        Callers go by position as well as by name, so a new output may only follow the old ones.
        """
        if self.stage.effects.selects_outputs or self.is_opaque:
            return ""
        inputs = [self.origin(name) for name in self.after.inputs]
        outputs = [self.origin(value.name) for value in self.after.model.graph.output]
        if self.reference or self.plugin_inputs:  # they say which tensors there are, but not in which order
            return _reordered("inputs", self.before.inputs, inputs) or _reordered(
                "outputs", self.before.outputs, outputs
            )
        given = set(walk.input_names(self.before.model.graph))
        if inner := [origin for origin in inputs if origin and origin not in given]:
            return f"made the inner tensor {some_quoted(inner)} an input"
        if None not in inputs and (lost := [name for name in self.before.inputs if name not in inputs]):
            return f"dropped the input {some_quoted(lost)}"
        if fault := _reordered("inputs", self.before.inputs, inputs):
            return fault
        if outputs == walk.output_names(self.before.model.graph):
            return ""
        if dropped := [name for name in self.before.outputs if name not in outputs]:
            inner = [origin for origin in outputs if origin and origin not in self.before.outputs]
            instead = f", and gives the inner tensor {some_quoted(inner)} instead" if inner else ""
            return "" if None in outputs else f"dropped the output {some_quoted(dropped)}{instead}"
        names = [origin or value.name for origin, value in zip(outputs, self.after.model.graph.output, strict=True)]
        return _displaced("outputs", self.before.outputs, names)

    def former_shape(self, name: str) -> Shape | None:
        """The declared shape of the origin of input `name`, if that is an input too."""
        return self.before.input_shapes.get(self.origin(name) or "")

    def shape_before(self, name: str, required: Shape | None) -> Shape | None:
        """The shape in which to feed the origin of input `name`, for it to arrive in the `required` one."""
        shape, declared = self.former_shape(name), self.after.input_shapes[name]
        if shape is None or required is None or declared is None:
            return shape if shape is not None else required
        if self.keeps_axes(name):
            return overlay(shape, required)
        if len(shape) == len(required) and not self.stage.effects.reshapes_inputs:
            return shape
        return before_reshape(shape, required)

    def keeps_axes(self, name: str) -> bool:
        """Whether each axis of the input `name` is the same axis of its origin, whatever became of its size."""
        old, new = self.former_shape(name), self.after.input_shapes[name]
        if old is None or new is None or len(old) != len(new):
            return False
        if self.stage.effects.resizes_inputs or all(
            a == b for a, b in zip(old, new, strict=True) if isinstance(a, int)
        ):
            return True
        # A script tells nothing. One that keeps the number of values has moved or regrouped axes, and resized none.
        resizes = fixed_count(old) != fixed_count(new)
        only_frees = all(a == b for a, b in zip(old, new, strict=True) if isinstance(b, int))
        return not self.stage.effects.reshapes_inputs and not self.is_opaque and (only_frees or resizes)

    def takes_the_same(self, name: str) -> bool:
        """Whether the input `name` takes values like those of an input before the step. Only its batch may differ."""
        old, new = self.before.inputs.get(self.origin(name) or ""), self.after.inputs[name]
        if old is None or not self.reference:
            return old is not None
        kinds = {dtype is not None and is_float(dtype) for dtype in map(dtype_of, (old, new))}
        old_shape, new_shape = shape_of(old), shape_of(new)
        return len(kinds) == 1 and could_equal(old_shape and old_shape[1:], new_shape and new_shape[1:])

    def as_input(self, value: Any, name: str, shape: Shape | None) -> Any:
        """The value of the origin of input `name`, in that input's type and in `shape`. None if it has no such form."""
        return self._converted(value, self.former_shape(name) or [], self.after.inputs[name], shape)

    def feed_after(self, feed: Values) -> Values | None:
        """The feed that stands for `feed` after the step, if the step's inputs follow from it."""
        converted = {}
        for name, shape in self.after.input_shapes.items():
            if not self.takes_the_same(name) or (origin := self.origin(name)) not in feed:
                return None
            converted[name] = self.as_input(feed[origin], name, shape)
            if converted[name] is None and feed[origin] is not None:
                return None
        return converted

    def feed_before(self, feed: Values) -> Values | None:
        """The feed that stands for `feed` before the step. After a cut it names inner tensors."""
        converted = {}
        for name, value in feed.items():
            if (origin := self.origin(name)) is None:
                return None
            converted[origin] = value
            if name in self.after.inputs and (old := self.before.inputs.get(origin)):
                shape = None if self.keeps_axes(name) else shape_of(old)
                converted[origin] = self._converted(value, self.after.input_shapes[name] or [], old, shape)
                if converted[origin] is None and value is not None:
                    return None
        return converted

    def _converted(self, value: Any, declared: Shape, target: onnx.ValueInfoProto, shape: Shape | None) -> Any:
        if not isinstance(value, np.ndarray):
            return value
        dtype = dtype_of(target)
        if dtype is None or (dtype.kind == "O") != (value.dtype.kind == "O"):
            return None if dtype is not None or target.type.HasField("sequence_type") else value
        if shape is not None and not could_equal(value.shape, shape):
            sizes = reshaped(value.shape, declared, shape, only_ones=not self.stage.effects.reshapes_inputs)
            if sizes is None:
                return None
            value = value.reshape(sizes)
        with np.errstate(all="ignore"):
            return value.astype(dtype, copy=False)

    def _adds_plugin(self) -> bool:
        return bool(self.stage.effects.plugin_inputs) and len(self.after.foreign_nodes) > len(self.before.foreign_nodes)

    def _takes_anothers_name(self, old: str, new: str) -> bool:
        """Callers go by the names of inputs and outputs, so a step must declare that it trades those among them."""
        sides = self.before.inputs, self.before.outputs
        return not self.stage.effects.trades_names and any(old in side and new in side for side in sides)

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
        return found if self.reference else found | _by_position(self.before.inputs, self.after.inputs, found)

    @cached_property
    def _outputs_by_position(self) -> dict[str, str]:
        found = {name: origin for name in self.after.outputs if (origin := self._by_name(name))}
        return (
            {} if self.plugin_inputs or self.reference else _by_position(self.before.outputs, self.after.outputs, found)
        )


def transitions_of(chain: Chain, artifact: Path | None = None) -> tuple[ModelFile, list[Transition]]:
    """The chain's source, and its steps. Writing `artifact` counts as a last step, unless that is a step's own file."""
    scratch = f"{TRIAL_PREFIX}{hash_bytes(bytes(chain.evidence.absolute()))[:16]}.part"
    stages = list(chain.stages)
    files = [ModelFile(chain.source, scratch, source_sha256=chain.source_sha256)]
    files += [ModelFile(stage.path, scratch) for stage in stages]
    last = stages[-1].path if stages else chain.source
    if artifact and artifact != last and not files[-1].foreign_nodes:
        stages.append(Stage("writing the artifact", artifact))
        files.append(ModelFile(last, scratch, emitted=artifact))
    transitions = [Transition(*each) for each in zip(stages, files, files[1:], strict=False)]
    _assign_streams(files[0], transitions)
    return files[0], transitions


def _assign_streams(source: ModelFile, transitions: Sequence[Transition]) -> None:
    """Give each random node the same draws in every file. One whose name is lost is followed by its position."""
    seeds = itertools.count()
    source.streams = {name: next(seeds) for name in source.random_outputs}
    for transition in transitions:
        old, names = transition.before.streams, transition.after.random_outputs
        former = {new: name for name, new in transition.stage.renamed.items()}
        found = {name: origin for name in names if (origin := former.get(name, name)) in old}
        found |= _by_position(old, names, found)
        transition.after.streams = {name: old[found[name]] if name in found else next(seeds) for name in names}


def _reordered(side: str, old: Collection[str], new: Sequence[str | None]) -> str:
    """How the order changed among the names that both have."""
    kept = dict.fromkeys(name for name in new if name is not None and name in old)
    return _displaced(side, [name for name in old if name in kept], kept)


def _displaced(side: str, old: Iterable[str], new: Iterable[str]) -> str:
    for place, (was, now) in enumerate(zip(old, new, strict=False), 1):
        if was != now:
            return f'swapped {side}: "{now}" stands in place {place}, instead of "{was}"'
    return ""


def _static_quantizers(file: ModelFile) -> int:
    return sum(node.op_type == "QuantizeLinear" for node in walk.nodes(file.model))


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
    """How far values may move over all of `transitions`. Nothing is compared across an opaque step."""
    return max((transition.tolerance for transition in transitions if not transition.is_opaque), default=EXACT)


def labels(transitions: Iterable[Transition]) -> str:
    return " or ".join(transition.stage.label for transition in transitions)
