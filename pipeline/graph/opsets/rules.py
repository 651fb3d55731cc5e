"""The conversions that ONNX's converter lacks, or silently gets wrong."""

from collections.abc import Callable

import numpy as np
import onnx
from onnx import helper

from pipeline.errors import Declined
from pipeline.graph import declared, operators
from pipeline.graph.opsets.version_change import VersionChange, default_of
from pipeline.onnx_io import walk

Nodes = list[onnx.NodeProto]
Rule = Callable[[VersionChange], Nodes]

_END = np.iinfo(np.int64).max


def rule_for(change: VersionChange) -> Rule | None:
    """Our own rule for this change, or None to leave it to ONNX's converter."""
    kind = change.node.op_type
    if (change.start, change.end) == (11, 10):
        _refuse_negative_axes(change)
    if rule := _RULES.get((kind, change.start, change.end)):
        return rule
    if kind in ("Constant", "Identity") or next(walk.subgraphs(change.node), None):
        return _unchanged_if_defaults
    return None


def _refuse_negative_axes(change: VersionChange) -> None:
    if min([change.attribute("axis") or 0, *(change.attribute("axes") or ())]) < 0:
        raise Declined("that opset does not count axes from the end")


def _unchanged_if_defaults(change: VersionChange) -> Nodes:
    """The later version only adds types, or attributes whose defaults keep the earlier meaning."""
    assert change.new
    lacking = [attribute.name for attribute in change.node.attribute if attribute.name not in change.new.attributes]
    for name in lacking:
        if change.attribute(name) != default_of(change.old, name):
            raise Declined(f'that opset has no attribute "{name}"')
    return [change.edited(None, **dict.fromkeys(lacking))] if lacking else [change.node]


def _refusal(reason: str) -> Rule:
    def refuse(change: VersionChange) -> Nodes:
        raise Declined(reason)

    return refuse


def _undilated(change: VersionChange) -> Nodes:
    return (
        [change.edited(dilations=None)]
        if set(change.attribute("dilations") or ()) == {1}
        else _unchanged_if_defaults(change)
    )


def _constant_as_tensor(change: VersionChange) -> Nodes:
    (attribute,) = change.node.attribute
    if attribute.name == "value" or (tensor := operators.constant_tensor(attribute)) is None:
        return _unchanged_if_defaults(change)
    return [change.edited(None, **{attribute.name: None, "value": tensor})]


def _softmax_over_last_axes(change: VersionChange) -> Nodes:
    """Before opset 13 these operators take all the axes from `axis` on as one, so that axis has to come last."""
    axis = change.attribute("axis")
    if axis == -1 and not change.type().tensor_type.HasField("shape"):
        return [change.edited(axis=-1)]
    order = list(range(len(change.shape())))
    last = order[-1]
    if axis in (-1, last):
        return [change.edited(axis=last)]
    order[axis], order[last] = order[last], order[axis]
    inner = change.edited([change.fresh("axis_last")], axis=last)
    inner.output[0] = change.fresh("transposed")
    return [
        helper.make_node("Transpose", change.node.input, inner.input, perm=order),
        inner,
        helper.make_node("Transpose", inner.output, change.node.output, perm=order),
    ]


def _split_by_sizes(change: VersionChange) -> Nodes:
    """Only `num_outputs` lets the last part be smaller."""
    if change.input(1):
        return [change.edited(num_outputs=None)]
    shape, count = declared.shape(change.type()), len(change.node.output)
    size = shape[change.attribute("axis")] if shape else None
    if not isinstance(size, int):  # a runtime refuses an uneven split, so no result can be wrong
        change.scope.warnings.append(f"{walk.label(change.node)} now takes only sizes that divide by {count}")
        return [change.edited(num_outputs=None)]
    part = -(-size // count)
    sizes = change.constant("sizes", np.array([part] * (count - 1) + [size - part * (count - 1)], np.int64))
    return [sizes, change.edited([change.input(0), sizes.output[0]], num_outputs=None)]


def _shape_then_slice(change: VersionChange) -> Nodes:
    start, end = change.attribute("start"), change.attribute("end")
    if not start and end is None:
        return _unchanged_if_defaults(change)
    whole = change.edited(start=None, end=None)
    whole.output[0] = change.fresh("whole")
    starts = change.constant("start", np.array([start], np.int64))
    ends = change.constant("end", np.array([_END if end is None else end], np.int64))
    return [
        whole,
        starts,
        ends,
        helper.make_node("Slice", [*whole.output, *starts.output, *ends.output], change.node.output),
    ]


def _reshape_without_zeros(change: VersionChange) -> Nodes:
    target = change.value(1)
    return (
        _unchanged_if_defaults(change)
        if target is None or 0 in target or not change.node.attribute
        else [change.edited(allowzero=None)]
    )


def _resize_with_all_inputs(change: VersionChange) -> Nodes:
    """Opset 11 writes an omitted region or scale as an empty tensor."""
    if change.input(1) and change.input(2):
        return [change.node]
    empty = change.constant("empty", np.zeros(0, np.float32))
    inputs = [change.input(at) or empty.output[0] for at in range(3)]
    return [empty, change.edited(inputs + change.node.input[3:])]


def _resize_as_in_opset_10(change: VersionChange) -> Nodes:
    """There, the nearest neighbour lies below on an axis that grows, and above on one that shrinks."""
    rounding = None
    if change.attribute("mode") == b"nearest":
        scales = change.value(1)
        if scales is None:
            change.scope.warnings.append(
                f"the scales of {walk.label(change.node)} are computed, and taken to be 1 or more"
            )
        shrinks = scales is not None and any((1 / scales[scales < 1]) % 1)
        if shrinks and scales is not None and any(scales > 1):
            raise Declined("it shrinks one axis and enlarges another, which round in opposite directions")
        rounding = "ceil" if shrinks else "floor"
    region = change.constant("region", np.zeros(0, np.float32))
    inputs = [change.input(0), region.output[0], change.input(1)]
    return [region, change.edited(inputs, coordinate_transformation_mode="asymmetric", nearest_mode=rounding)]


def _like_input(change: VersionChange, name: str) -> onnx.NodeProto:
    """The attribute as a constant of the first input's type. ONNX's converter always writes FLOAT."""
    if not (element := change.type().tensor_type.elem_type):
        raise Declined(f'that takes the type of "{change.input(0)}", which is unknown')
    with np.errstate(over="ignore"):
        return change.constant(name, np.array(change.attribute(name)).astype(helper.tensor_dtype_to_np_dtype(element)))


def _clip_by_inputs(change: VersionChange) -> Nodes:
    bounds = [_like_input(change, "min"), _like_input(change, "max")]
    return [*bounds, change.edited([change.input(0), *(bound.output[0] for bound in bounds)], min=None, max=None)]


def _pad_by_inputs(change: VersionChange) -> Nodes:
    added = [change.constant("pads", np.array(change.attribute("pads"), np.int64))]
    if change.attribute("value"):
        added.append(_like_input(change, "value"))
    return [*added, change.edited([change.input(0), *(node.output[0] for node in added)], pads=None, value=None)]


def _roi_align_unshifted(change: VersionChange) -> Nodes:
    if change.attribute("coordinate_transformation_mode") != b"output_half_pixel":
        raise Declined("that opset cannot shift the regions by half a pixel")
    return [change.edited(coordinate_transformation_mode=None)]


def _grid_sample_in_two_dimensions(change: VersionChange) -> Nodes:
    if len(change.shape()) != 4:
        raise Declined("that opset samples only images")
    mode = change.attribute("mode")
    return [change.edited(mode=mode if mode == b"nearest" else b"bi" + mode)]


_RULES: dict[tuple[str, int, int], Rule] = {
    ("AveragePool", 19, 18): _undilated,
    ("BatchNormalization", 14, 13): _unchanged_if_defaults,
    ("BatchNormalization", 15, 14): _unchanged_if_defaults,
    ("Clip", 10, 11): _clip_by_inputs,
    ("Constant", 12, 11): _constant_as_tensor,
    ("GridSample", 20, 19): _grid_sample_in_two_dimensions,
    ("Hardmax", 13, 12): _softmax_over_last_axes,
    ("LogSoftmax", 13, 12): _softmax_over_last_axes,
    ("LpPool", 18, 17): _undilated,
    ("Pad", 10, 11): _pad_by_inputs,
    ("Pow", 12, 11): _unchanged_if_defaults,
    ("Pow", 15, 14): _unchanged_if_defaults,
    ("Reshape", 14, 13): _reshape_without_zeros,
    ("Resize", 10, 11): _resize_as_in_opset_10,
    ("Resize", 13, 12): _resize_with_all_inputs,
    ("RoiAlign", 16, 15): _roi_align_unshifted,
    ("Scan", 8, 9): _refusal("Scan loses its batch axis there"),
    ("Scan", 9, 8): _refusal("Scan needs a batch axis there"),
    ("Shape", 15, 14): _shape_then_slice,
    ("Softmax", 13, 12): _softmax_over_last_axes,
    ("Split", 18, 17): _split_by_sizes,
}
