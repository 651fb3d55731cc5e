"""What `verify` asks to be fed, for any file of a chain."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from pipeline.checks.model_file import ModelFile
from pipeline.checks.plan import CheckPlan
from pipeline.checks.shapes import Shape, fixed_axes, overlay
from pipeline.checks.tolerance import is_float
from pipeline.checks.transition import Transition
from pipeline.errors import BuildError, require_known
from pipeline.graph.declared import could_equal
from pipeline.graph.elements import dtype_of
from pipeline.graph.interface import shape_of, type_name
from pipeline.manifest.model import Verify
from pipeline.onnx_io.weights import Array
from pipeline.util.text import shape_text


class InputSettings:
    """What `verify` asks to be fed, checked against the source's inputs and the sizes that the steps fix."""

    def __init__(self, verify: Verify, plan: CheckPlan) -> None:
        self._verify = verify
        self._plan = plan
        self._inputs = plan.source.inputs
        self.notes: list[str] = []
        declared = plan.source.input_shapes
        self.fixed = {name: self._fixed_value(name, value) for name, value in verify.values.items()}
        self.shapes = {name: self._shape(name) for name in self._inputs}
        implied = dict(axis for name in declared for axis in fixed_axes(declared[name], self.shapes[name]))
        self.dims = {**verify.dims, **implied, **plan.dims}
        for name, (low, high) in verify.ranges.items():
            self._check_range(name, low, high)

    def _fixed_value(self, name: str, written: Any) -> Array:
        dtype = dtype_of(self._inputs[name])
        try:
            with np.errstate(all="ignore"):
                plain = np.array(written)
                value = plain.astype(dtype)
            textual = plain.dtype.kind not in "biuf"
            if dtype is not None and textual == (dtype.kind == "O") and (is_float(dtype) or (value == plain).all()):
                return value
        except (ValueError, TypeError, OverflowError):
            pass
        raise BuildError(
            f'verify.values gives "{name}" a value that is no {type_name(self._inputs[name].type)} tensor',
            fix="give one value of the input's type, or nested lists of them in its shape",
        )

    def _shape(self, name: str) -> Shape | None:
        """The user's shape, but with the sizes that a step fixed."""
        required, fixed = self._plan.shapes[0][name], self.fixed.get(name)
        listed = fixed is not None and fixed.ndim
        asked = list(fixed.shape) if fixed is not None and listed else self._verify.shapes.get(name)
        if asked is None or could_equal(asked, required):
            return required if asked is None else list(asked)
        assert required is not None
        if listed or not could_equal(asked, shape_of(self._inputs[name])) or len(asked) != len(required):
            raise BuildError(
                f'verify gives "{name}" the shape {asked}, and that input takes {shape_text(required)}',
                fix="give the source's own rank and fixed sizes",
            )
        self.notes.append(f'a step fixed "{name}" to {shape_text(required)}, which wins over verify.shapes')
        return overlay(list(asked), required)

    def _check_range(self, name: str, low: float, high: float) -> None:
        dtype = dtype_of(self._inputs[name])
        if dtype is None or dtype.kind == "O":
            valid = False
        elif dtype.kind in "iu":
            valid = np.iinfo(dtype).min <= low <= high <= min(np.iinfo(dtype).max, 2**63 - 1)
            valid = valid and math.ceil(low) <= high
        else:
            valid = low <= high and math.isfinite(high - low) and (is_float(dtype) or math.ceil(low) <= high)
        if not valid:
            kind = type_name(self._inputs[name].type)
            raise BuildError(
                f'verify.ranges gives "{name}" [{low:g}, {high:g}], which is no range of {kind}',
                fix="give the lowest and the highest value, both within the input's type",
            )


def settings_after(verify: Verify, source: ModelFile, steps: Sequence[Transition]) -> Verify:
    """The part of `verify` that applies to the file after `steps`, under the names that the inputs have there.

    An entry follows its input for as long as that takes the same values. One that names no input of the source is meant
    for an input that a step brought in.
    """
    file = steps[-1].after if steps else source
    keys = {name: name for name in source.inputs}
    for step in steps:
        followed = {name: keys.get(step.origin(name) or "") for name in step.after.inputs if step.takes_the_same(name)}
        keys = {name: name for name in step.after.inputs if name not in source.inputs}
        keys |= {name: key for name, key in followed.items() if key}

    def applying(table: Mapping[str, Any], shape: Callable[[Any], Sequence[int] | None]) -> dict[str, Any]:
        entries = {name: table[key] for name, key in keys.items() if key in table}
        if not steps:
            return entries
        return {name: each for name, each in entries.items() if could_equal(shape(each), file.input_shapes[name])}

    return replace(
        verify,
        shapes=applying(verify.shapes, list),
        ranges=applying(verify.ranges, lambda _: None),
        values=applying(verify.values, lambda value: np.array(value, object).shape or None),
        dims={axis: size for axis, size in verify.dims.items() if axis in file.input_axes},
    )


def require_known_names(verify: Verify, files: Sequence[ModelFile], artifact: ModelFile) -> None:
    """Raise unless `verify` speaks only of the inputs of `files`, and of their axes or the artifact's."""
    for table in (verify.shapes, verify.ranges, verify.values):
        require_known("input in verify", table, [name for file in files for name in file.inputs])
    axes = (axis for file in (*files, artifact) for axis in file.input_axes)
    require_known("symbolic axis in verify", verify.dims, [axis for axis in axes if isinstance(axis, str)])
