"""What to do about a broken rule: in words, and as steps that can be appended to the target as they stand."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import onnx

from pipeline.api import Report
from pipeline.backends.analysis import Dependence, inlined
from pipeline.backends.base import TargetModel
from pipeline.checks.guess import Guess, choose_sizes
from pipeline.errors import DeclinedNode
from pipeline.graph import declared
from pipeline.graph.index import Node
from pipeline.graph.interface import fed_inputs, shape_of
from pipeline.manifest.model import StepEntry
from pipeline.onnx_io.weights import weights_in
from pipeline.util.text import quoted

REPLACE = "replace it in a step of your own, or cut it off with set_outputs (prune = true) or extract"

_IMAGE_SIDE, _SEQUENCE_LENGTH = 224, 128


class Cure(NamedTuple):
    words: str
    steps: tuple[StepEntry, ...] = ()


def dynamic_inputs(model: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    inputs = fed_inputs(model.graph)
    return [value for value in inputs if value.type.HasField("tensor_type") and not declared.is_static(value.type)]


def guessed_shapes(inputs: Iterable[onnx.ValueInfoProto]) -> dict[str, list[int]]:
    """A first size for each free axis, for the user to correct."""
    shapes = {value.name: shape_of(value) for value in inputs}
    image = any(shape and (len(shape) == 4 or (len(shape) == 3 and 3 in shape)) for shape in shapes.values())
    sizes = choose_sizes(shapes, {}, Guess(batch=1, length=_IMAGE_SIDE if image else _SEQUENCE_LENGTH))
    return {name: sizes[name] for name in shapes}


def fixed_shapes(model: onnx.ModelProto) -> Cure:
    """A set_input_shapes step. It uses `dims` if every free axis has a name with one size, and else `shapes`."""
    inputs = dynamic_inputs(model)
    shapes = guessed_shapes(inputs)
    axes = [
        (axis, size)
        for value in inputs
        for axis, size in zip(shape_of(value) or [None], shapes[value.name], strict=False)
        if not isinstance(axis, int)
    ]
    dims = dict(axes)
    by_name = None not in dims and len(dims) == len(set(axes))
    step = {"use": "set_input_shapes", **({"dims": dims} if by_name else {"shapes": shapes})}
    return Cure("set_input_shapes, with the sizes that you will feed; those shown are guesses", (step,))


def folding(model: onnx.ModelProto, dependences: Sequence[Dependence]) -> Cure:
    """The steps that turn tensors of these dependences into constants. None of them may depend on data."""
    cure = Cure("fold_constants", ("fold_constants",))
    if Dependence.DEFAULTS in dependences:
        cure = Cure("fold_constants with freeze_inputs = true", ({"use": "fold_constants", "freeze_inputs": True},))
    if max(dependences) >= Dependence.SHAPES and dynamic_inputs(model):
        return Cure(f"{cure.words}, after set_input_shapes", (*fixed_shapes(model).steps, *cure.steps))
    return cure


def without_zipmaps(model: onnx.ModelProto) -> Cure | None:
    """scikit-learn's classifiers end in a ZipMap, which only pairs each column of a tensor with its class."""
    scores: dict[str, str] = {}
    for node in model.graph.node:
        if node.op_type == "ZipMap" or (node.op_type == "Identity" and node.input[0] in scores):
            scores[node.output[0]] = scores.get(node.input[0], node.input[0])
    outputs = [value.name for value in model.graph.output]
    if not (tensors := [scores[name] for name in outputs if name in scores]):
        return None
    step = {"use": "set_outputs", "outputs": [scores.get(name, name) for name in outputs], "prune": True}
    return Cure(f"set_outputs, to give {quoted(tensors)}, with a column for each class, in place of ZipMap's", (step,))


def try_step(
    target: TargetModel, step: Callable[[Any], Report], nodes: Sequence[Node], does: str, otherwise: str
) -> list[tuple[Cure, list[Node]]]:
    """Run a graph step on a copy, and offer it for the nodes that it does not decline; `otherwise` for the rest."""
    from pipeline.graph.surgeon.importing import import_model

    with weights_in(target.skeleton.parent):
        report = step(import_model(inlined(target.model)))
    name = step.__name__
    declines = {each.node: each for each in reversed(report.declined) if isinstance(each, DeclinedNode)}
    cured, declined, reason = [], [], ""
    for node in nodes:
        own = declines.get(node.label, "")
        if report.changed and not own:
            cured.append(node)
        else:
            declined.append(node)
            reason = reason or own
    why = f"{name} does not apply{f' to {reason}' if reason else ''}"
    groups = [(Cure(f"{name}, which {does}", (name,)), cured), (Cure(f"{otherwise}; {why}"), declined)]
    return [(cure, group) for cure, group in groups if group]
