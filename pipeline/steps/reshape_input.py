import math
from collections.abc import Sequence

import numpy as np
import onnx

from pipeline.api import Effects, Report, step
from pipeline.errors import BuildError, named_or_only
from pipeline.graph import declared, names, value_info
from pipeline.graph.builder import Builder
from pipeline.graph.interface import Dimension, fed_inputs, shape_of
from pipeline.onnx_io import walk
from pipeline.util.text import shape_text


@step(weights=False, cleanup=False)
def reshape_input(
    model: onnx.ModelProto,
    *,
    input: str | None = None,
    shape: tuple[int, ...],
    declare: tuple[int | str, ...] | None = None,
) -> Report:
    """Put a Reshape between an input and all its readers.

    `input` may be left out if the model has only one, and keeps its name. `shape` is the Reshape's target, in which 0
    copies the size of the same axis and one -1 takes the rest; it must give the shape that the readers had before.
    `declare` is the input's new declared shape, such as `["batch", 64, "time", 1]`, with -1 for an unnamed free axis.
    Without it the input is declared as before.
    """
    graph = model.graph
    value = _choose(graph, input)
    before = shape_of(value)
    fed = before if declare is None else declared.parse_shape(declare, "declare")
    _refuse_misfit(value.name, fed, shape, before)
    if walk.opset(model) in range(1, 5):
        raise BuildError(
            f"reshape_input needs opset 5, and the model has {walk.opset(model)}", fix="run set_opset first"
        )

    builder = Builder(names.FreshNames(graph), value.name)
    reshaped = builder.add("Reshape", value.name, np.array(shape, np.int64))
    names.redirect_readers(graph, {value.name: reshaped})
    value_info.drop_records(graph, {value.name})
    graph.value_info.add(name=reshaped, type=value.type)
    builder.insert(model, 0)
    report = Report(changed=[f'"{value.name}" is reshaped to {list(shape)}'], effects=Effects(reshapes_inputs=True))
    if fed is not None and fed != before:
        echoes = [output for output in graph.output if output.name == value.name]
        for entry in (value, *echoes):
            declared.set_shape(entry.type, fed)
        if echoes:
            report.warnings.append(f'"{value.name}" is also an output, which now has the shape that callers feed')
    return report


def _choose(graph: onnx.GraphProto, name: str | None) -> onnx.ValueInfoProto:
    inputs = {value.name: value for value in fed_inputs(graph)}
    name = named_or_only("input", name, inputs)
    if not inputs[name].type.HasField("tensor_type"):
        raise BuildError(f'input "{name}" is not a tensor, so it cannot be reshaped', fix="choose another input")
    return inputs[name]


def _refuse_misfit(
    name: str, fed: Sequence[Dimension] | None, target: Sequence[int], expected: Sequence[Dimension] | None
) -> None:
    """Refuse a target that cannot turn what callers feed into what the readers expect."""
    if target.count(-1) > 1 or not all(-1 <= size <= declared.LARGEST_SIZE for size in target):
        raise BuildError(
            f"{list(target)} is no target for a Reshape", fix="use sizes, 0 to copy one, and one -1 at most"
        )
    if fed is None or expected is None:
        return
    result = _result(fed, target)
    if result is None or not declared.could_equal(result, expected):
        raise BuildError(
            f'reshaping "{name}" from {shape_text(fed)} to {list(target)} '
            f"does not give the {shape_text(expected)} that its readers expect",
            fix="make shape describe the input as the model had it, and declare what callers will feed",
        )


def _result(fed: Sequence[Dimension], target: Sequence[int]) -> list[Dimension] | None:
    """The shape that the Reshape gives, as far as it is known, or None if it must fail."""
    if 0 in target[len(fed) :]:
        return None
    result: list[Dimension] = [
        fed[axis] if size == 0 else None if size < 0 else size for axis, size in enumerate(target)
    ]
    moved = [size for axis, size in enumerate(fed) if axis >= len(target) or target[axis] != 0]
    known = math.prod(size for size in moved if isinstance(size, int))
    stated = math.prod(size for size in target if size > 0)
    if not all(isinstance(size, int) for size in moved):
        return result if -1 in target or (known and stated % known == 0) else None
    if -1 not in target:
        return result if known == stated else None
    result[target.index(-1)] = known // stated
    return None if known % stated else result
