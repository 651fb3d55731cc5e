"""The usual last steps of a classifier, an embedding model or an image model, inside the graph."""

import re
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
import onnx_graphsurgeon as gs

from pipeline.api import NearTie, Report, Run, Tensors, step
from pipeline.errors import BuildError, named_or_only, require_known
from pipeline.graph import declared
from pipeline.graph.interface import Dimension
from pipeline.graph.op_groups import REORDERING
from pipeline.graph.surgeon.toolkit import Editor, is_op, label, with_needed_opset, writer
from pipeline.onnx_io.weights import Array
from pipeline.util.text import quoted, shape_text

Kind = Literal["softmax", "sigmoid", "argmax", "top_k", "l2_normalize", "mean_pool", "last_token", "to_nhwc"]

_SMALLEST_NORM = 1e-12
_SMALLEST_WEIGHT = 1e-9
_ALONG_AXIS = ("softmax", "argmax", "top_k", "l2_normalize")
_OVER_TOKENS = ("mean_pool", "last_token")
_NEED_FLOATS = ("softmax", "sigmoid", "l2_normalize", "mean_pool")
_TOKEN_MASK = re.compile(r"(attention|input)_?mask(:0)?", re.IGNORECASE)
"""These are 1 for a token. Other masks may be 1 for padding, as PyTorch's are."""
_LEAST_RANK = {"sigmoid": 0, "mean_pool": 2, "last_token": 2, "to_nhwc": 3}


def expected(
    before: Run,
    inputs: Tensors,
    *,
    kind: Kind,
    output: str | None,
    name: str | None,
    axis: int | None,
    k: int | None,
    mask: str | None,
) -> Tensors:
    results = before(inputs)
    output = named_or_only("output", output, results)
    x, name = results.pop(output), name or output
    axis, mask = -1 if axis is None else axis, _chosen_mask(kind, mask, list(before.inputs))
    if kind not in ("argmax", "top_k"):
        weights = np.ones(x.shape[:2]) if mask is None else inputs[mask].astype(float)
        if (weights < 0).any():
            what = f'takes "{mask}" for the weights of tokens, and it holds {weights.min():g}'
            before.reject(what, "name a mask that is 1 for a token and 0 for padding", as_fed=True)
        y = _computed(kind, x.astype(float) if kind in _NEED_FLOATS else x, axis, weights)
        return results | {name: np.asarray(y, x.dtype)}

    order = np.argsort(-x.astype(float), axis, kind="stable")  # of two equal values the first wins
    ranked = np.take_along_axis(x, order, axis)
    if k is None:
        results[name] = np.asarray(order.take(0, axis))
    else:
        results |= {f"{name}_values": ranked.take(range(k), axis), f"{name}_indices": order.take(range(k), axis)}
    return NearTie(results) if _has_near_tie(np.moveaxis(ranked, axis, -1)[..., : (k or 1) + 1]) else results


def _computed(kind: Kind, x: Array, axis: int, weights: Array) -> Any:
    match kind:
        case "softmax":
            powers = np.exp(x - x.max(axis, keepdims=True))
            return powers / powers.sum(axis, keepdims=True)
        case "sigmoid":
            return np.exp(-np.logaddexp(0, -x))
        case "l2_normalize":
            return x / np.maximum(np.linalg.norm(x, axis=axis, keepdims=True), _SMALLEST_NORM)
        case "mean_pool":
            weights = weights.reshape(*weights.shape, *[1] * (x.ndim - 2))
            return (x * weights).sum(1) / np.maximum(weights.sum(1), _SMALLEST_WEIGHT)
        case "last_token":
            return np.stack([row[max(np.flatnonzero(used), default=0)] for row, used in zip(x, weights, strict=True)])
    return np.moveaxis(x, 1, -1)


def _has_near_tie(ranked: Array) -> bool:
    """Whether the last bits decide the order. A runtime may rank FP16 values before it rounds them into a tie."""
    if ranked.dtype.kind != "f":
        return False
    gaps = -np.diff(ranked.astype(float))
    close = gaps <= 4 * np.finfo(ranked.dtype).eps * abs(ranked[..., 1:])
    return bool((close & ((gaps > 0) | (ranked.dtype == np.float16))).any())


@step(changes="rounding", reference=expected)
def postprocess(
    graph: gs.Graph,
    *,
    kind: Kind,
    output: str | None = None,
    name: str | None = None,
    axis: int | None = None,
    k: int | None = None,
    mask: str | None = None,
) -> Report:
    """Replace an output by its probabilities, its best classes, its pooled embedding or its channels-last form.

    `output` may be left out if the model has only one, and keeps its place, and its name unless `name` is given.

    `softmax` and `l2_normalize` work along `axis`, and `sigmoid` on each value. `axis` is the last by default, and must
    be given for an output that may be channels-first. `argmax` gives int64 indices, and `axis` goes.
    `top_k` gives the `k` largest along `axis`, best first, as `NAME_values` and `NAME_indices`. Of two
    equal values the first wins. `to_nhwc` moves axis 1 to the end.

    `mean_pool` and `last_token` remove axis 1, the tokens. `mask` names an input of shape `[batch, tokens]`, which
    weights the mean, and makes the last token the last one that it does not mask. By default it is the model's
    `attention_mask`; `mask = ""` counts padding too. Sums over an FP16 output are taken in float32.
    """
    edit = Editor(graph)
    output = named_or_only("output", output, dict.fromkeys(tensor.name for tensor in graph.outputs))
    old = _find(graph.outputs, output)
    dtype, shape = edit.dtype(old), _shape_of(edit, old)
    if axis is None and kind in _ALONG_AXIS:
        _refuse_channels_first(kind, output, shape)
    axis = -1 if axis is None else axis
    _check_parameters(kind, axis, k, mask)
    _check_output(kind, output, dtype, shape, axis, k)
    _refuse_second_activation(kind, old)
    mask = _chosen_mask(kind, mask, [tensor.name for tensor in graph.inputs if not isinstance(tensor, gs.Constant)])
    if mask is not None:
        _check_mask(edit, mask, output, shape)
    axis, stem = axis % max(len(shape), 1), name or output

    def convert(x: gs.Tensor) -> Mapping[str, gs.Tensor]:
        if kind == "top_k":
            values, indices = edit.add_with_outputs(2, "TopK", x, k, axis=axis)
            return {f"{stem}_values": values, f"{stem}_indices": indices}
        widens = kind in ("l2_normalize", "mean_pool") and dtype.itemsize < 4
        weights = None if mask is None else _find(graph.inputs, mask)
        result = _add_nodes(edit, kind, edit.add("Cast", x, to=np.float32) if widens else x, len(shape), axis, weights)
        return {stem: edit.add("Cast", result, to=dtype) if widens else result}

    added = with_needed_opset(edit, lambda: edit.insert_after(_find(graph.outputs, output), convert), kind)
    for tensor in added:
        tensor.dtype = np.dtype(np.int64) if kind == "argmax" or tensor is not added[0] else dtype
        tensor.shape = _new_shape(kind, shape, axis, k)
    edit.report.changed.append(f'"{output}" is replaced by its {kind}, as {quoted(tensor.name for tensor in added)}')
    return edit.report


def _chosen_mask(kind: Kind, mask: str | None, inputs: list[str]) -> str | None:
    if mask is not None or kind not in _OVER_TOKENS:
        return mask or None
    masks = [name for name in inputs if "mask" in name.lower() or "padding" in name.lower()]
    if len(masks) > 1 or (masks and not _TOKEN_MASK.fullmatch(masks[0])):
        raise BuildError(
            f"{kind} has no mask, and the model takes {quoted(masks)}",
            fix=f'give mask = {quoted(masks, " or ")}, if that is 1 for a token; or mask = "" to count padding too',
        )
    return masks[0] if masks else None


def _refuse_channels_first(kind: Kind, name: str, shape: list[Dimension]) -> None:
    """The last axis of a segmentation is most often its width."""
    if len(shape) < 4 or not isinstance(shape[1], int):
        return
    height, width = shape[-2:]
    if not isinstance(width, int) or height == width or (isinstance(height, int) and shape[1] < min(height, width)):
        raise BuildError(
            f'{kind} cannot tell which axis of "{name}" {shape_text(shape)} holds the channels',
            fix="give axis = 1 if they come first, or axis = -1",
        )


def _refuse_second_activation(kind: Kind, output: gs.Tensor) -> None:
    tensor = output
    while is_op(node := writer(tensor), *REORDERING, "Cast"):
        tensor = node.inputs[0]
    if kind in ("softmax", "sigmoid") and is_op(node, "Softmax", "Sigmoid"):
        raise BuildError(
            f'"{output.name}" holds probabilities already, from {label(node)}, and {kind} would flatten them',
            fix="remove the step",
        )


def _find(tensors: list[gs.Tensor], name: str) -> gs.Tensor:
    return next(tensor for tensor in tensors if tensor.name == name)


def _shape_of(edit: Editor, output: gs.Tensor) -> list[Dimension]:
    """The inferred shape, with the declared names where inference finds nothing."""
    if (found := edit.shape(output)) is None or getattr(output, "type", "tensor_type") != "tensor_type":
        raise BuildError(f'output "{output.name}" is no tensor of a known rank', fix="choose another output")
    names = output.shape if output.shape is not None and len(output.shape) == len(found) else found
    return [name if size is None and isinstance(name, str) else size for size, name in zip(found, names, strict=True)]


def _add_nodes(edit: Editor, kind: Kind, x: gs.Tensor, rank: int, axis: int, mask: gs.Tensor | None) -> gs.Tensor:
    add, dtype = edit.add, edit.dtype(x)
    match kind:
        case "softmax":
            return add("Softmax", x, axis=axis)
        case "sigmoid":
            return add("Sigmoid", x)
        case "argmax":
            return add("ArgMax", x, axis=axis, keepdims=0)
        case "l2_normalize":
            return add("Div", x, add("Max", add("ReduceL2", x, axes=axis), _SMALLEST_NORM))
        case "to_nhwc":
            return add("Transpose", x, perm=[0, *range(2, rank), 1])
    if mask is None:
        if kind == "mean_pool":
            return add("ReduceMean", x, axes=1, keepdims=0)
        return add("Squeeze", add("Slice", x, -1, np.iinfo(np.int64).max, 1), axes=1)
    if kind == "last_token":
        used = add("Cast", add("Cast", mask, to=bool), to=np.float32)
        last = add("ArgMax", add("Mul", add("CumSum", used, np.int64(1)), used), axis=1, keepdims=1)
        if rank > 2:
            one_token = add("Shape", add("Slice", x, 0, 1, 1))
            last = add("Expand", add("Unsqueeze", last, axes=list(range(2, rank))), one_token)
        return add("Squeeze", add("GatherElements", x, last, axis=1), axes=1)
    weights = add("Cast", mask, to=dtype)
    weights = add("Unsqueeze", weights, axes=list(range(2, rank))) if rank > 2 else weights
    total = add("Max", add("ReduceSum", weights, axes=1, keepdims=0), _SMALLEST_WEIGHT)
    return add("Div", add("ReduceSum", add("Mul", x, weights), axes=1, keepdims=0), total)


def _new_shape(kind: Kind, shape: list[Dimension], axis: int, k: int | None) -> list[Dimension]:
    match kind:
        case "argmax":
            return shape[:axis] + shape[axis + 1 :]
        case "top_k":
            return [*shape[:axis], k, *shape[axis + 1 :]]
        case "mean_pool" | "last_token":
            return shape[:1] + shape[2:]
        case "to_nhwc":
            return [shape[0], *shape[2:], shape[1]]
    return list(shape)


def _check_parameters(kind: Kind, axis: int, k: int | None, mask: str | None) -> None:
    unused = {
        "axis": kind not in _ALONG_AXIS and axis not in ((-1, 1) if kind in _OVER_TOKENS else (-1,)),
        "k": kind != "top_k" and k is not None,
        "mask": kind not in _OVER_TOKENS and mask is not None,
    }
    for parameter in filter(unused.get, unused):
        raise BuildError(f"postprocess with kind {kind} takes no {parameter}", fix=f"remove {parameter}")
    if kind == "top_k" and (k is None or not 0 < k <= declared.LARGEST_SIZE):
        raise BuildError("top_k needs a k of 1 or more", fix="set k to the number of results")


def _check_output(kind: Kind, name: str, dtype: Any, shape: list[Dimension], axis: int, k: int | None) -> None:
    subject = f'"{name}" is {dtype} {shape_text(shape)}'
    if (kind in _NEED_FLOATS and dtype.kind in "iubO") or (kind in _ALONG_AXIS and dtype.kind in "bO"):
        raise BuildError(f"{kind} needs floating-point values, and {subject}", fix="retype it with set_types first")
    if len(shape) < (least := _LEAST_RANK.get(kind, 1)):
        raise BuildError(f"{kind} needs a rank of {least} or more, and {subject}", fix="choose another output")
    if kind in _ALONG_AXIS and not -len(shape) <= axis < len(shape):
        raise BuildError(f"there is no axis {axis}: {subject}", fix=f"give one from {-len(shape)} to {len(shape) - 1}")
    if kind in _ALONG_AXIS and shape[axis] == 1:
        raise BuildError(
            f"{kind} along an axis of length 1 says nothing of its values: {subject}",
            fix='give another axis; a single score takes kind = "sigmoid"',
        )
    size = None if k is None else shape[axis]
    if k is not None and isinstance(size, int) and k > size:
        raise BuildError(f"k is {k}, and {subject}", fix=f"give a k up to {size}, or another axis")


def _check_mask(edit: Editor, mask: str, output: str, shape: list[Dimension]) -> None:
    require_known("input", [mask], [tensor.name for tensor in edit.graph.inputs])
    found = edit.shape(_find(edit.graph.inputs, mask))
    is_swapped = found == shape[1::-1] != shape[:2]
    if is_swapped or not declared.could_equal(found, shape[:2]):
        raise BuildError(
            f'the mask "{mask}" {shape_text(found or [])} does not fit the tokens of "{output}" {shape_text(shape)}',
            fix='name an input that has one number for each token, or give mask = "" to count padding too',
        )
