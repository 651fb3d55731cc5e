from collections.abc import Mapping

import onnx

from pipeline.declare import Report, step
from pipeline.errors import BuildError
from pipeline.graph import declared, inference, names
from pipeline.graph.interface import Dimension, fed_inputs, shape_of
from pipeline.graph.liveness import keep_only

Shape = list[Dimension]


@step(weights=False, cleanup=False)
def set_input_shapes(
    model: onnx.ModelProto,
    *,
    shapes: Mapping[str, tuple[int | str, ...]] | None = None,
    dims: Mapping[str, int] | None = None,
) -> Report:
    """Fix or free axes of the inputs, and infer the shapes of the outputs again.

    `shapes` maps an input to its whole shape, in which an axis is a size, a symbolic name, or -1 to leave it free and
    unnamed. The rank cannot change. `dims` maps a symbolic name to a size, in every input that uses it. Recorded shapes
    of inner tensors are dropped. No node changes, so a size that the exporter wrote into a Reshape stays there.
    """
    inputs = {value.name: value for value in fed_inputs(model.graph)}
    before = {name: shape_of(value) for name, value in inputs.items()}
    after = _new_shapes(inputs, shapes or {}, dims or {})
    changed = {name: shape for name, shape in after.items() if shape != before[name]}
    if not changed:
        return Report()

    for name, shape in changed.items():
        declared.set_shape(inputs[name].type, shape)
    pairs = [pair for name, shape in after.items() for pair in zip(before[name] or [], shape, strict=False)]
    _revise_declarations(model, pairs)
    outputs = model.graph.output
    found = inference.infer_types(model, [value.name for value in outputs])
    for value in outputs:
        if declared.has_rank(found[value.name]):
            value.type.CopyFrom(found[value.name])
    return Report(changed=[f'"{name}" is now {declared.shape_text(shape)}' for name, shape in changed.items()])


def _new_shapes(
    inputs: Mapping[str, onnx.ValueInfoProto], shapes: Mapping[str, tuple[int | str, ...]], dims: Mapping[str, int]
) -> dict[str, Shape]:
    names.require("input", shapes, inputs)
    result = {name: shape for name, value in inputs.items() if (shape := shape_of(value)) is not None}
    symbols = {axis: None for shape in result.values() for axis in shape if isinstance(axis, str)}
    for name, wanted in shapes.items():
        if not inputs[name].type.HasField("tensor_type"):
            raise BuildError(f'input "{name}" is not a tensor, so it has no shape', fix="leave it out of shapes")
        if name in result and len(wanted) != len(result[name]):
            raise BuildError(
                f'input "{name}" has {len(result[name])} axes, {declared.shape_text(result[name])}, '
                f"but shapes gives {len(wanted)}",
                fix="give one entry for each axis; reshape_input can change an input's rank",
            )
        result[name] = declared.parse_shape(wanted, f'the shape of "{name}"')
        symbols.update({axis: None for axis in wanted if isinstance(axis, str)})
    names.require("symbolic axis", dims, symbols)
    for symbol, size in dims.items():
        if not 0 <= size <= declared.LARGEST_SIZE:
            raise BuildError(f'dims gives "{symbol}" the size {size}', fix="give a size; shapes can free an axis")
    return {
        name: [dims.get(axis, axis) if isinstance(axis, str) else axis for axis in shape]
        for name, shape in result.items()
    }


def _revise_declarations(model: onnx.ModelProto, pairs: list[tuple[Dimension, Dimension]]) -> None:
    """Leave of the recorded shapes only what inference may need and what still holds. `pairs` has old and new axes."""
    sizes_hold = all(old == new for old, new in pairs if isinstance(old, int))
    fates: dict[str, set[Dimension]] = {}
    for old, new in pairs:
        if isinstance(old, str):
            fates.setdefault(old, set()).add(new)
    successors = {symbol: fate.pop() if len(fate) == 1 else None for symbol, fate in fates.items()}
    for graph in (model.graph, *declared.subgraphs(model.graph)):
        opaque = declared.opaque_outputs(model, graph) if graph.value_info else set()
        keep_only(graph.value_info, lambda value: value.name in opaque)  # noqa: B023 (called at once)
        for value in (*graph.value_info, *graph.output, *(() if graph is model.graph else graph.input)):
            for axis in declared.axes(value.type):
                if axis.dim_param in successors:
                    declared.set_axis(axis, successors[axis.dim_param])
                elif not sizes_hold and not axis.dim_param:
                    declared.set_axis(axis, None)
