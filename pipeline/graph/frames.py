"""How `preprocess` fits a frame to the model's input, and the record of that which a later step can undo it by."""

import json
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from typing import Any

from pipeline.errors import BuildError
from pipeline.graph.builder import integers
from pipeline.onnx_io.weights import Array
from pipeline.util.fitting import covered

METADATA_KEY = "zoomake.preprocess"


@dataclass(frozen=True)
class Framing:
    input: str
    layout: str
    """Of the frames."""
    fit: str
    crop_fraction: float
    height: int | None
    """Of the model's own input. None for an axis that is not resized."""
    width: int | None

    @classmethod
    def recorded(cls, metadata: Mapping[str, str]) -> "Framing":
        try:
            return cls(**json.loads(metadata[METADATA_KEY]))
        except (KeyError, TypeError, ValueError):
            raise BuildError("the model has no record of its frames", fix="put the step preprocess first") from None

    def record(self) -> str:
        return json.dumps(asdict(self))

    def axes(self, rank: int) -> list[int]:
        """Those of a frame's height and width."""
        return [rank - 3, rank - 2] if self.layout == "nhwc" else [rank - 2, rank - 1]

    def add_placement(self, add: Callable[..., Any], frame: Any) -> tuple[Any, Any]:
        """`fitting.placement` in nodes, for a crop or a letterbox: from a frame's two sizes, the sizes and offsets."""
        assert self.height and self.width
        model, two = integers(self.height, self.width), integers(2)
        other = add("Gather", frame, integers(1, 0))

        def at_least(sizes: Any, bound: Array) -> Any:  # Max takes integers only from opset 12 on
            return add("Where", add("Less", sizes, bound), bound, sizes)

        if self.fit == "crop":
            cover = integers(covered(self.height, self.crop_fraction), covered(self.width, self.crop_fraction))
            sizes = at_least(add("Div", add("Mul", frame, cover[::-1].copy()), other), cover)
        else:
            rounded = add("Div", add("Add", add("Mul", frame, 2 * model[::-1]), other), add("Mul", other, two))
            sizes = at_least(add("Where", add("Less", rounded, model), rounded, model), integers(1))
        return sizes, add("Div", add("Sub", model, sizes), two)  # Div rounds towards 0
