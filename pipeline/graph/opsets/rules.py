"""The conversions that ONNX's converter lacks, or silently gets wrong."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np
from onnx import helper

from pipeline.errors import Declined
from pipeline.graph import declared, operators
from pipeline.graph.opsets.version_change import VersionChange, default_of
from pipeline.onnx_io import walk

Rule = Callable[[VersionChange], None]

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


def _unchanged_if_defaults(change: VersionChange) -> None:
    """The later version only adds types, or attributes whose defaults keep the earlier meaning."""
    assert change.new
    lacking = [attribute.name for attribute in change.node.attribute if attribute.name not in change.new.attributes]
    for name in lacking:
        if change.attribute(name) != default_of(change.old, name):
            raise Declined(f'that opset has no attribute "{name}"')
    if lacking:
        change.rewrite(None, **dict.fromkeys(lacking))


def _refusal(reason: str) -> Rule:
    def refuse(change: VersionChange) -> None:
        raise Declined(reason)

    return refuse


def _undilated(change: VersionChange) -> None:
    if set(change.attribute("dilations") or ()) == {1}:
        change.rewrite(dilations=None)
    else:
        _unchanged_if_defaults(change)


def _constant_as_tensor(change: VersionChange) -> None:
    (attribute,) = change.node.attribute
    if attribute.name == "value" or (tensor := operators.constant_tensor(attribute)) is None:
        _unchanged_if_defaults(change)
    else:
        change.rewrite(None, **{attribute.name: None, "value": tensor})


def _softmax_over_last_axes(change: VersionChange) -> None:
    """Before opset 13 these operators take all the axes from `axis` on as one, so that axis has to come last."""
    axis = change.attribute("axis")
    last = -1 if axis == -1 and not change.type().tensor_type.HasField("shape") else len(change.shape()) - 1
    if axis in (-1, last):
        change.rewrite(axis=last)
        return
    order = list(range(last + 1))
    order[axis], order[last] = order[last], order[axis]
    moved = change.builder.add("Transpose", change.input(0), output=change.fresh("axis_last"), name="", perm=order)
    inner = change.rewrite([moved], axis=last)
    inner.output[0] = change.fresh("transposed")
    change.builder.add("Transpose", inner.output[0], output=change.node.output[0], name="", perm=order)


def _split_by_sizes(change: VersionChange) -> None:
    """Only `num_outputs` lets the last part be smaller."""
    shape, count = declared.shape(change.type()), len(change.node.output)
    size = shape[change.attribute("axis")] if shape else None
    if change.input(1):
        change.rewrite(num_outputs=None)
    elif isinstance(size, int):
        part = -(-size // count)
        sizes = change.constant("sizes", np.array([part] * (count - 1) + [size - part * (count - 1)], np.int64))
        change.rewrite([change.input(0), sizes], num_outputs=None)
    else:  # as Slices, since a Split takes computed sizes only from opset 13 on
        add, x = _adder(change), change.input(0)

        def number(value: int) -> str:
            return change.constant("number", np.array([value], np.int64))

        axis = number(change.attribute("axis"))
        length = add("Div", add("Add", add("Gather", add("Shape", x), axis), number(count - 1)), number(count))
        bounds = [add("Mul", length, number(index)) for index in range(count + 1)]
        for output, (start, end) in zip(change.node.output, pairwise(bounds), strict=True):
            change.builder.add("Slice", x, start, end, axis, output=output, name="")


def _adder(change: VersionChange) -> Callable[..., str]:
    """Adds an unnamed node, and gives its output."""

    def add(op: str, *inputs: str, **attributes: Any) -> str:
        return change.builder.add(op, *inputs, output=change.fresh(op.lower()), name="", **attributes)

    return add


def _shape_then_slice(change: VersionChange) -> None:
    start, end = change.attribute("start"), change.attribute("end")
    if not start and end is None:
        _unchanged_if_defaults(change)
        return
    whole = change.rewrite(start=None, end=None)
    whole.output[0] = change.fresh("whole")
    starts = change.constant("start", np.array([start], np.int64))
    ends = change.constant("end", np.array([_END if end is None else end], np.int64))
    change.builder.add("Slice", whole.output[0], starts, ends, output=change.node.output[0], name="")


def _reshape_without_zeros(change: VersionChange) -> None:
    target = change.value(1)
    if target is None or 0 in target or not change.node.attribute:
        _unchanged_if_defaults(change)
    else:
        change.rewrite(allowzero=None)


def _resize_with_all_inputs(change: VersionChange) -> None:
    """Opset 11 writes an omitted region or scale as an empty tensor."""
    if not (change.input(1) and change.input(2)):
        empty = change.constant("empty", np.zeros(0, np.float32))
        change.rewrite([change.input(at) or empty for at in range(3)] + change.node.input[3:])


def _resize_as_in_opset_10(change: VersionChange) -> None:
    """There, the nearest neighbour lies below on an axis that grows, and above on one that shrinks."""
    x, scales, rounding = change.input(0), change.input(1), None
    region = change.constant("region", np.zeros(0, np.float32))
    if change.attribute("mode") == b"nearest":
        known = change.value(1)
        shrinks = change.origin != "Upsample" and (known is None or any((1 / known[known < 1]) % 1))
        rounding = "ceil" if shrinks else "floor"
        if shrinks and (known is None or any(known > 1)):  # one node has one direction, so shrink first
            add, one = _adder(change), change.constant("one", np.ones((), np.float32))
            down = add("Min", scales, one) if known is None else change.constant("down", np.minimum(known, 1))
            x = add("Resize", x, region, down, coordinate_transformation_mode="asymmetric", nearest_mode="ceil")
            scales = add("Max", scales, one) if known is None else change.constant("up", np.maximum(known, 1))
            rounding = "floor"
    change.rewrite([x, region, scales], coordinate_transformation_mode="asymmetric", nearest_mode=rounding)


def _like_input(change: VersionChange, name: str) -> str:
    """The attribute as a constant of the first input's type. ONNX's converter always writes FLOAT."""
    if not (element := change.type().tensor_type.elem_type):
        raise Declined(f'that takes the type of "{change.input(0)}", which is unknown')
    with np.errstate(over="ignore"):
        return change.constant(name, np.array(change.attribute(name)).astype(helper.tensor_dtype_to_np_dtype(element)))


def _clip_by_inputs(change: VersionChange) -> None:
    change.rewrite([change.input(0), _like_input(change, "min"), _like_input(change, "max")], min=None, max=None)


def _pad_by_inputs(change: VersionChange) -> None:
    added = [change.constant("pads", np.array(change.attribute("pads"), np.int64))]
    if change.attribute("value"):
        added.append(_like_input(change, "value"))
    change.rewrite([change.input(0), *added], pads=None, value=None)


def _roi_align_unshifted(change: VersionChange) -> None:
    if change.attribute("coordinate_transformation_mode") != b"output_half_pixel":
        raise Declined("that opset cannot shift the regions by half a pixel")
    change.rewrite(coordinate_transformation_mode=None)


def _grid_sample_in_two_dimensions(change: VersionChange) -> None:
    if len(change.shape()) != 4:
        raise Declined("that opset samples only images")
    mode = change.attribute("mode")
    change.rewrite(mode=mode if mode == b"nearest" else b"bi" + mode)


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
