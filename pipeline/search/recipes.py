"""The steps that are worth trying on a model, for its backend."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Any, Literal, Protocol

import onnx

from pipeline.data.decoder import cache_of
from pipeline.graph.initializers import OVERRIDABLE_FROM_IR
from pipeline.graph.interface import fed_inputs
from pipeline.graph.quantization.layers import WEIGHT_AT
from pipeline.graph.quantization.precision import NARROWING_STEPS, Precision
from pipeline.manifest.model import StepUse
from pipeline.search.kept_layers.search import Layer

Goal = Literal["speed", "size"]
KEY = "keep_nodes"
PROPOSED_STEPS = (*NARROWING_STEPS, "fold_constants", "slim", "set_input_shapes")

_OTHER_METHODS = ("mse", "percentile", "entropy")
_NEGLIGIBLE_SHARE = 0.1


class StepMaker(Protocol):
    def __call__(self, use: str, /, **given: Any) -> StepUse:
        """The step as the manifest would give it to this target."""


@dataclass(frozen=True)
class Recipe:
    name: str
    steps: tuple[StepUse, ...] = ()
    """If one of them narrows the model, it is the last."""
    alternatives: tuple["Recipe", ...] = ()
    """Those that give the same graph with other numbers in it, and so take the same time."""

    @property
    def narrowing(self) -> StepUse | None:
        return self.steps[-1] if self.steps and self.steps[-1].use in NARROWING_STEPS else None

    @property
    def kept(self) -> list[str]:
        return list(self.narrowing.parameters[KEY]) if self.narrowing else []

    def with_parameters(self, **parameters: Any) -> "Recipe":
        *first, last = self.steps
        return Recipe(self.name, (*first, replace(last, parameters={**last.parameters, **parameters})))

    def after(self, earlier: "Recipe") -> "Recipe":
        """With the steps of `earlier` ahead of the one that narrows."""
        if not self.narrowing:
            return Recipe(earlier.name, (*self.steps, *earlier.steps))
        return Recipe(f"{earlier.name}, {self.name}", (*self.steps[:-1], *earlier.steps, self.narrowing))


UNNARROWED = Recipe("not narrowed")


def preparation(model: onnx.ModelProto, make: StepMaker) -> tuple[StepUse, ...]:
    """Old exporters list every weight as an input, and no step may round those. Any other default is the caller's."""
    graph = model.graph
    stored = {tensor.name for tensor in graph.initializer}
    has_weights = any(node.op_type in WEIGHT_AT and stored.intersection(node.input) for node in graph.node)
    if model.ir_version >= OVERRIDABLE_FROM_IR and has_weights and stored <= {value.name for value in graph.input}:
        return (make("fold_constants", freeze_inputs=True),)
    return ()


def narrowings(
    model: onnx.ModelProto,
    make: StepMaker,
    precision: Precision,
    goal: Goal,
    layers: Sequence[Layer],
    calibration: dict[str, Any],
) -> Iterator[Recipe]:
    """The likeliest winner first, since each later one is dropped as soon as it is seen to lose.

    `layers` are those with weights, if any is a convolution. `calibration` has the parameters for the samples.
    """
    first = preparation(model, make)

    if first:
        yield Recipe("constant weights", first)

    def recipe(name: str, use: str, **given: Any) -> Recipe:
        return Recipe(name, (*first, make(use, **given)))

    methods = [recipe(f"static INT8, {method}", "quantize", **calibration, method=method) for method in _OTHER_METHODS]
    static = [replace(recipe("static INT8", "quantize", **calibration), alternatives=tuple(methods))]
    dynamic = [recipe("dynamic INT8", "quantize")]
    weights = [recipe(f"{bits}-bit weights", "quantize_weights", bits=bits) for bits in (8, 4)]
    if precision.form == "tensorrt":
        dynamic, weights = [], []
    elif cache_of({value.name: value for value in fed_inputs(model.graph)}):
        static = []  # no fixed range holds a decoder's activations, and calibrating one is slow
    if precision.converter:
        weights = []
    convolutions = sum(layer.saving for layer in layers if layer.operator.startswith("Conv"))
    is_convolutional = convolutions > (1 - _NEGLIGIBLE_SHARE) * sum(layer.saving for layer in layers)
    if is_convolutional:  # without calibration a convolution is only stored narrow
        yield from [*static, *dynamic] if goal == "size" else static
    elif goal == "size":
        yield from [*reversed(weights), *dynamic, *static]
    elif precision.form == "openvino":
        yield from [*static, *weights, *dynamic]
    else:
        yield from [*dynamic, *static, *weights]
    yield Recipe("FP16", (*first, make("to_fp16")))


def simplifications(make: StepMaker, present: Sequence[StepUse], shapes: dict[str, list[int]]) -> Iterator[Recipe]:
    """`present` are the steps that the target has, and `shapes` those to which its inputs may be fixed."""
    simplify = make("slim" if find_spec("onnxslim") else "fold_constants")
    if shapes:
        yield Recipe(f"fixed shapes, {simplify.use}", (make("set_input_shapes", shapes=shapes), simplify))
    elif all(step.use != simplify.use for step in present):
        yield Recipe(simplify.use, (simplify,))
