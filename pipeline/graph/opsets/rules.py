"""The conversions that ONNX's converter lacks, or gets wrong without a word."""

from collections.abc import Callable

import numpy as np
import onnx
from onnx import helper

from pipeline.errors import Declined
from pipeline.graph import declared, operators
from pipeline.graph.opsets.site import Site, default_of
from pipeline.onnx_io import walk

Nodes = list[onnx.NodeProto]
Rule = Callable[[Site], Nodes]

_END = np.iinfo(np.int64).max


def rule_for(site: Site) -> Rule | None:
    """Our own rule for the site, if it is not one for ONNX's converter."""
    kind = site.node.op_type
    if (site.start, site.end) == (11, 10):
        _refuse_negative_axes(site)
    if rule := _RULES.get((kind, site.start, site.end)):
        return rule
    if kind in ("Constant", "Identity") or next(walk.subgraphs(site.node), None):
        return _only_extended
    return None


def _refuse_negative_axes(site: Site) -> None:
    if min([site.attribute("axis") or 0, *(site.attribute("axes") or ())]) < 0:
        raise Declined("that opset does not count axes from the end")


def _only_extended(site: Site) -> Nodes:
    """The later version only adds types, or attributes whose defaults keep the earlier meaning."""
    assert site.new
    lacking = [attribute.name for attribute in site.node.attribute if attribute.name not in site.new.attributes]
    for name in lacking:
        if site.attribute(name) != default_of(site.old, name):
            raise Declined(f'that opset has no attribute "{name}"')
    return [site.edited(None, **dict.fromkeys(lacking))] if lacking else [site.node]


def _refusal(reason: str) -> Rule:
    def refuse(site: Site) -> Nodes:
        raise Declined(reason)

    return refuse


def _undilated(site: Site) -> Nodes:
    return [site.edited(dilations=None)] if set(site.attribute("dilations") or ()) == {1} else _only_extended(site)


def _constant_as_tensor(site: Site) -> Nodes:
    (attribute,) = site.node.attribute
    if attribute.name == "value" or (tensor := operators.constant_tensor(attribute)) is None:
        return _only_extended(site)
    return [site.edited(None, **{attribute.name: None, "value": tensor})]


def _softmax_over_last_axes(site: Site) -> Nodes:
    """Before opset 13 these operators take all the axes from `axis` on as one, so that axis has to come last."""
    axis = site.attribute("axis")
    if axis == -1 and not site.type().tensor_type.HasField("shape"):
        return [site.edited(axis=-1)]
    order = list(range(len(site.shape())))
    last = order[-1]
    if axis in (-1, last):
        return [site.edited(axis=last)]
    order[axis], order[last] = order[last], order[axis]
    inner = site.edited([site.fresh("axis_last")], axis=last)
    inner.output[0] = site.fresh("transposed")
    return [
        helper.make_node("Transpose", site.node.input, inner.input, perm=order),
        inner,
        helper.make_node("Transpose", inner.output, site.node.output, perm=order),
    ]


def _split_by_sizes(site: Site) -> Nodes:
    """Only `num_outputs` lets the last part be smaller."""
    if site.input(1):
        return [site.edited(num_outputs=None)]
    shape, count = declared.shape(site.type()), len(site.node.output)
    size = shape[site.attribute("axis")] if shape else None
    if not isinstance(size, int):  # a runtime refuses an uneven split, so no result can be wrong
        site.scope.warnings.append(f"{walk.label(site.node)} now takes only sizes that divide by {count}")
        return [site.edited(num_outputs=None)]
    part = -(-size // count)
    sizes = site.constant("sizes", np.array([part] * (count - 1) + [size - part * (count - 1)], np.int64))
    return [sizes, site.edited([site.input(0), sizes.output[0]], num_outputs=None)]


def _shape_then_slice(site: Site) -> Nodes:
    start, end = site.attribute("start"), site.attribute("end")
    if not start and end is None:
        return _only_extended(site)
    whole = site.edited(start=None, end=None)
    whole.output[0] = site.fresh("whole")
    starts = site.constant("start", np.array([start], np.int64))
    ends = site.constant("end", np.array([_END if end is None else end], np.int64))
    return [
        whole,
        starts,
        ends,
        helper.make_node("Slice", [*whole.output, *starts.output, *ends.output], site.node.output),
    ]


def _reshape_without_zeros(site: Site) -> Nodes:
    target = site.value(1)
    return (
        _only_extended(site)
        if target is None or 0 in target or not site.node.attribute
        else [site.edited(allowzero=None)]
    )


def _resize_with_all_inputs(site: Site) -> Nodes:
    """Opset 11 writes an omitted region or scale as an empty tensor."""
    if site.input(1) and site.input(2):
        return [site.node]
    empty = site.constant("empty", np.zeros(0, np.float32))
    inputs = [site.input(at) or empty.output[0] for at in range(3)]
    return [empty, site.edited(inputs + site.node.input[3:])]


def _resize_as_in_opset_10(site: Site) -> Nodes:
    """There, the nearest neighbour lies below on an axis that grows, and above on one that shrinks."""
    rounding = None
    if site.attribute("mode") == b"nearest":
        scales = site.value(1)
        if scales is None:
            site.scope.warnings.append(f"the scales of {walk.label(site.node)} are computed, and taken to be 1 or more")
        shrinks = scales is not None and any((1 / scales[scales < 1]) % 1)
        if shrinks and scales is not None and any(scales > 1):
            raise Declined("it shrinks one axis and enlarges another, which round in opposite directions")
        rounding = "ceil" if shrinks else "floor"
    region = site.constant("region", np.zeros(0, np.float32))
    inputs = [site.input(0), region.output[0], site.input(1)]
    return [region, site.edited(inputs, coordinate_transformation_mode="asymmetric", nearest_mode=rounding)]


def _like_input(site: Site, name: str) -> onnx.NodeProto:
    """The attribute as a constant of the first input's type. ONNX's converter always writes FLOAT."""
    if not (element := site.type().tensor_type.elem_type):
        raise Declined(f'that takes the type of "{site.input(0)}", which is unknown')
    with np.errstate(over="ignore"):
        return site.constant(name, np.array(site.attribute(name)).astype(helper.tensor_dtype_to_np_dtype(element)))


def _clip_by_inputs(site: Site) -> Nodes:
    bounds = [_like_input(site, "min"), _like_input(site, "max")]
    return [*bounds, site.edited([site.input(0), *(bound.output[0] for bound in bounds)], min=None, max=None)]


def _pad_by_inputs(site: Site) -> Nodes:
    added = [site.constant("pads", np.array(site.attribute("pads"), np.int64))]
    if site.attribute("value"):
        added.append(_like_input(site, "value"))
    return [*added, site.edited([site.input(0), *(node.output[0] for node in added)], pads=None, value=None)]


def _roi_align_unshifted(site: Site) -> Nodes:
    if site.attribute("coordinate_transformation_mode") != b"output_half_pixel":
        raise Declined("that opset cannot shift the regions by half a pixel")
    return [site.edited(coordinate_transformation_mode=None)]


def _grid_sample_in_two_dimensions(site: Site) -> Nodes:
    if len(site.shape()) != 4:
        raise Declined("that opset samples only images")
    mode = site.attribute("mode")
    return [site.edited(mode=mode if mode == b"nearest" else b"bi" + mode)]


_RULES: dict[tuple[str, int, int], Rule] = {
    ("AveragePool", 19, 18): _undilated,
    ("BatchNormalization", 14, 13): _only_extended,
    ("BatchNormalization", 15, 14): _only_extended,
    ("Clip", 10, 11): _clip_by_inputs,
    ("Constant", 12, 11): _constant_as_tensor,
    ("GridSample", 20, 19): _grid_sample_in_two_dimensions,
    ("Hardmax", 13, 12): _softmax_over_last_axes,
    ("LogSoftmax", 13, 12): _softmax_over_last_axes,
    ("LpPool", 18, 17): _undilated,
    ("Pad", 10, 11): _pad_by_inputs,
    ("Pow", 12, 11): _only_extended,
    ("Pow", 15, 14): _only_extended,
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
