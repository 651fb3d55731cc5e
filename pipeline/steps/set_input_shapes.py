from collections.abc import Mapping

import onnx

from pipeline.api import Effects, Report, step
from pipeline.errors import BuildError, require_known
from pipeline.graph import declared, inference, value_info
from pipeline.graph.interface import Dimension, fed_inputs
from pipeline.onnx_io import walk
from pipeline.util.text import shape_text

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
    unnamed. The rank cannot change. `dims` maps a symbolic name to a size, in every input that uses it. For a sequence
    or an optional, both speak of the tensors in it. Recorded shapes of inner tensors are dropped. No node changes, so a
    size that the exporter wrote into a Reshape stays there.
    """
    inputs = {value.name: declared.innermost(value.type) for value in fed_inputs(model.graph)}
    before = {name: declared.shape(tensor) for name, tensor in inputs.items()}
    after = _new_shapes(inputs, shapes or {}, dims or {})
    changed = {name: shape for name, shape in after.items() if shape != before[name]}
    if not changed:
        return Report()

    for name, shape in changed.items():
        declared.set_shape(inputs[name], shape)
    pairs = [pair for name, shape in after.items() for pair in zip(before[name] or [], shape, strict=False)]
    resized = {(old, new) for old, new in pairs if isinstance(old, int) and old != new}
    _revise_declarations(model, pairs, sizes_hold=not resized)
    reshapes = [node for node in model.graph.node if node.op_type == "Reshape" and node.input] if resized else []
    outputs = model.graph.output
    watched = [name for node in reshapes for name in (node.input[0], *node.output)]
    found = inference.infer_types(model, [value.name for value in outputs] + watched)
    for value in outputs:
        if (axes := declared.shape(found[value.name])) is not None and value.type.HasField("tensor_type"):
            declared.set_shape(value.type, axes)
        elif declared.has_rank(found[value.name]):
            value.type.CopyFrom(found[value.name])

    report = Report(changed=[f'"{name}" is now {shape_text(shape)}' for name, shape in changed.items()])
    report.effects = Effects(resizes_inputs=True)
    if stuck := [node for node in reshapes if _restores_a_size(found[node.input[0]], found[node.output[0]], resized)]:
        report.warnings.append(
            f"{walk.label(stuck[0])} seems to have an old input size written into it, so the model may fail or mix up "
            "its data at other sizes; export it with that axis dynamic"
        )
    return report


def _restores_a_size(data: onnx.TypeProto, result: onnx.TypeProto, resized: set[tuple[int, Dimension]]) -> bool:
    """Whether a Reshape takes an axis of the new size and gives it the old one."""
    axes = zip(declared.shape(result) or [], declared.shape(data) or [], strict=False)
    return not resized.isdisjoint(axes)


def _new_shapes(
    inputs: Mapping[str, onnx.TypeProto], shapes: Mapping[str, tuple[int | str, ...]], dims: Mapping[str, int]
) -> dict[str, Shape]:
    require_known("input", shapes, inputs)
    result = {name: shape for name, tensor in inputs.items() if (shape := declared.shape(tensor)) is not None}
    symbols = {axis: None for shape in result.values() for axis in shape if isinstance(axis, str)}
    for name, wanted in shapes.items():
        if not inputs[name].HasField("tensor_type"):
            raise BuildError(f'input "{name}" is not a tensor, so it has no shape', fix="leave it out of shapes")
        if name in result and len(wanted) != len(result[name]):
            raise BuildError(
                f'input "{name}" has {len(result[name])} axes, {shape_text(result[name])}, '
                f"but shapes gives {len(wanted)}",
                fix="give one entry for each axis; reshape_input can change an input's rank",
            )
        result[name] = declared.parse_shape(wanted, f'the shape of "{name}"')
        symbols.update({axis: None for axis in wanted if isinstance(axis, str)})
    require_known("symbolic axis", dims, symbols)
    for symbol, size in dims.items():
        if not 0 <= size <= declared.LARGEST_SIZE:
            raise BuildError(f'dims gives "{symbol}" the size {size}', fix="give a size; shapes can free an axis")
    return {
        name: [dims.get(axis, axis) if isinstance(axis, str) else axis for axis in shape]
        for name, shape in result.items()
    }


def _revise_declarations(model: onnx.ModelProto, pairs: list[tuple[Dimension, Dimension]], *, sizes_hold: bool) -> None:
    """Leave of the recorded shapes only what inference may need and what still holds. `pairs` has old and new axes."""
    fates: dict[str, set[Dimension]] = {}
    for old, new in pairs:
        if isinstance(old, str):
            fates.setdefault(old, set()).add(new)
    successors = {symbol: fate.pop() if len(fate) == 1 else None for symbol, fate in fates.items()}
    main = model.graph
    for body in walk.bodies(model):
        value_info.drop_inferable(model, body)
        for value in [*main.value_info, *main.output] if body is main else walk.declarations(body):
            for axis in declared.axes(value.type):
                if axis.dim_param in successors:
                    declared.set_axis(axis, successors[axis.dim_param])
                elif not sizes_hold and not axis.dim_param:
                    declared.set_axis(axis, None)
