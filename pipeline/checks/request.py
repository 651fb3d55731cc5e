"""What `verify` asks to be fed, checked against the source's inputs and the sizes that the steps fix."""

import math
from typing import Any

import numpy as np

from pipeline.checks.route import Route
from pipeline.checks.sizes import Shape, fixed_axes, overlay
from pipeline.checks.tolerance import is_float
from pipeline.errors import BuildError, require_known
from pipeline.graph.declared import could_equal
from pipeline.graph.elements import dtype_of
from pipeline.graph.interface import shape_of, type_name
from pipeline.manifest.model import Verify
from pipeline.onnx_io.weights import Array
from pipeline.util.text import shape_text


class Request:
    def __init__(self, verify: Verify, route: Route) -> None:
        self._verify = verify
        self._route = route
        self._inputs = route.source.inputs
        self.notes: list[str] = []
        for key in (verify.shapes, verify.ranges, verify.values):
            require_known("input in verify", key, self._inputs)
        declared = {name: shape_of(value) or [] for name, value in self._inputs.items()}
        symbols = [axis for shape in declared.values() for axis in shape if isinstance(axis, str)]
        require_known("symbolic axis in verify", verify.dims, symbols)
        self.fixed = {name: self._fixed_value(name, value) for name, value in verify.values.items()}
        self.shapes = {name: self._shape(name) for name in self._inputs}
        implied = dict(axis for name in declared for axis in fixed_axes(declared[name], self.shapes[name]))
        self.dims = {**verify.dims, **implied, **route.dims}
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
        required, fixed = self._route.shapes[0][name], self.fixed.get(name)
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
