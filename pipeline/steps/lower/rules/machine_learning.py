"""Rules for the linear models, trees and preprocessors of the domain ai.onnx.ml."""

from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from pipeline.errors import Declined
from pipeline.graph.surgeon.lowering import Rewriter, Value, lowering

_COMPARISONS = {"LEQ": "LessOrEqual", "LT": "Less", "GTE": "GreaterOrEqual", "GT": "Greater", "EQ": "Equal"}
_AGGREGATES = {"SUM": "ReduceSum", "AVERAGE": "ReduceMean"}


@lowering("ai.onnx.ml.Scaler")
def scaler(edit: Rewriter, node: gs.Node) -> Value:
    """(x - offset) * scale."""
    return edit.Mul(edit.Sub(_features(edit, node), node.attrs.get("offset", 0)), node.attrs.get("scale", 1))


@lowering("ai.onnx.ml.Binarizer")
def binarizer(edit: Rewriter, node: gs.Node) -> Value:
    """1 where x > threshold, and else 0."""
    above = edit.Greater(_features(edit, node), node.attrs.get("threshold", 0))
    return edit.cast(above, edit.type_of(node.inputs[0]))


@lowering("ai.onnx.ml.Normalizer")
def normalizer(edit: Rewriter, node: gs.Node) -> Value:
    """Each row over its largest value, its L1 norm or its L2 norm, unless that is 0."""
    x, kind = _features(edit, node), node.attrs.get("norm", "MAX")
    norm = edit.add("ReduceMax" if kind == "MAX" else f"Reduce{kind}", x, axes=-1)
    return edit.Div(x, edit.Where(edit.Equal(norm, 0), 1, norm))


@lowering("ai.onnx.ml.ArrayFeatureExtractor")
def array_feature_extractor(edit: Rewriter, node: gs.Node) -> Value:
    """A Gather along the last axis."""
    x, indices = node.inputs
    return edit.Gather(edit.Unsqueeze(x, 0) if edit.rank(x) == 1 else x, edit.reshape(indices, [-1]), axis=-1)


@lowering("ai.onnx.ml.LinearRegressor")
def linear_regressor(edit: Rewriter, node: gs.Node) -> Value:
    """x Wᵀ + b."""
    if node.attrs.get("post_transform", "NONE") != "NONE":
        raise Declined("it has a post_transform")
    return _linear(edit, node, node.attrs.get("targets", 1))


@lowering("ai.onnx.ml.LinearClassifier")
def linear_classifier(edit: Rewriter, node: gs.Node) -> list[Value]:
    """The scores x Wᵀ + b, with a row of W for each class, and the label of the highest."""
    labels = _labels(node, "classlabels_ints")
    if len(node.attrs.get("intercepts", ())) != len(labels):
        raise Declined("it has no intercept for each class")
    scores = _linear(edit, node, len(labels))
    return [_best(edit, scores, labels), _transformed(edit, node, scores)]


@lowering("ai.onnx.ml.TreeEnsembleRegressor")
def tree_regressor(edit: Rewriter, node: gs.Node) -> Value:
    """All trees descend one level at a time, by Gather and Where, and their leaves' weights are added."""
    return _transformed(edit, node, _forest(edit, node, "target", node.attrs["n_targets"]))


@lowering("ai.onnx.ml.TreeEnsembleClassifier")
def tree_classifier(edit: Rewriter, node: gs.Node) -> list[Value]:
    """The same with a score for each class. A single score s of two classes gives 1 - s and s, or -s and s."""
    labels = _labels(node, "classlabels_int64s")
    if len(labels) != 2 or set(node.attrs["class_ids"]) != {0}:
        scores = _forest(edit, node, "class", len(labels))
    elif len(node.attrs.get("base_values", ())) > 1:
        raise Declined("it has one score and two base values")
    else:
        score, are_shares = _forest(edit, node, "class", 1), min(node.attrs["class_weights"]) >= 0
        if are_shares and node.attrs.get("post_transform", "NONE") != "NONE":
            raise Declined("it transforms scores that are shares already")
        scores = edit.Concat(edit.Sub(int(are_shares), score), score, axis=1)
    return [_best(edit, scores, labels), _transformed(edit, node, scores)]


def _features(edit: Rewriter, node: gs.Node) -> Value:
    return edit.cast(node.inputs[0], np.float32)


def _rows(edit: Rewriter, node: gs.Node) -> Value:
    x = _features(edit, node)
    return edit.Unsqueeze(x, 0) if edit.rank(x) == 1 else x


def _labels(node: gs.Node, name: str) -> Any:
    if name not in node.attrs:
        raise Declined("its labels are strings")
    return np.array(node.attrs[name], np.int64)


def _best(edit: Rewriter, scores: Value, labels: Any) -> Value:
    position = edit.ArgMax(scores, axis=1, keepdims=0)
    return position if np.array_equal(labels, np.arange(len(labels))) else edit.Gather(labels, position)


def _linear(edit: Rewriter, node: gs.Node, count: int) -> Value:
    product = edit.MatMul(_rows(edit, node), np.array(node.attrs["coefficients"], np.float32).reshape(count, -1).T)
    return edit.Add(product, node.attrs["intercepts"]) if node.attrs.get("intercepts") else product


def _transformed(edit: Rewriter, node: gs.Node, scores: Value) -> Value:
    kind = node.attrs.get("post_transform", "NONE")
    if kind not in ("NONE", "SOFTMAX", "LOGISTIC"):
        raise Declined(f"its post_transform is {kind}")
    return edit.Softmax(scores, axis=1) if kind == "SOFTMAX" else edit.Sigmoid(scores) if kind == "LOGISTIC" else scores


def _forest(edit: Rewriter, node: gs.Node, prefix: str, count: int) -> Value:
    """The `count` scores of each row. `prefix` begins the names of the leaves' attributes."""
    attrs = node.attrs
    if any(name.endswith("_as_tensor") for name in attrs) or edit.type_of(node.inputs[0]) != np.float32:
        raise Declined("it does not compute in float32")
    if (aggregate := attrs.get("aggregate_function", "SUM")) not in _AGGREGATES:
        raise Declined(f"its aggregate_function is {aggregate}")
    numbers = {
        key: number for number, key in enumerate(zip(attrs["nodes_treeids"], attrs["nodes_nodeids"], strict=True))
    }
    weights = np.zeros((len(numbers), count), np.float32)
    for tree, leaf, column, weight in zip(
        *(attrs[f"{prefix}_{n}"] for n in ("treeids", "nodeids", "ids", "weights")), strict=True
    ):
        weights[numbers[tree, leaf], column] += weight
    leaves = _leaves(edit, node, numbers)
    scores = edit.add(_AGGREGATES[aggregate], edit.Gather(weights, leaves), axes=1, keepdims=0)
    return edit.Add(scores, attrs["base_values"]) if attrs.get("base_values") else scores


def _leaves(edit: Rewriter, node: gs.Node, numbers: dict[tuple[int, int], int]) -> Value:
    """The number of the leaf that each row reaches in each tree. A leaf leads to itself."""
    attrs, x = node.attrs, _rows(edit, node)
    modes = {mode.removeprefix("BRANCH_") for mode in attrs["nodes_modes"]} - {"LEAF"} or {"LEQ"}
    if len(modes) > 1 or not modes <= _COMPARISONS.keys():
        raise Declined(f"its branches compare by {', '.join(sorted(modes))}")
    is_leaf = np.array(attrs["nodes_modes"]) == "LEAF"
    yes, no = (
        np.where(
            is_leaf, range(len(numbers)), [numbers.get(key, 0) for key in zip(attrs["nodes_treeids"], ids, strict=True)]
        )
        for ids in (attrs["nodes_truenodeids"], attrs["nodes_falsenodeids"])
    )
    features = np.where(is_leaf, 0, attrs["nodes_featureids"])
    thresholds = np.array(attrs["nodes_values"], np.float32)
    missing = np.where(attrs.get("nodes_missing_value_tracks_true") or False, yes, no)
    at = level = np.setdiff1d(range(len(numbers)), [yes[~is_leaf], no[~is_leaf]])

    def look_up(table: Any) -> Value:
        return (
            table[at]
            if isinstance(at, np.ndarray)
            else edit.Gather(edit.shared(table, lambda: [gs.Constant(edit.fresh_name("tree"), table)])[0], at)
        )

    for _ in numbers:
        values = edit.add("Gather" if isinstance(at, np.ndarray) else "GatherElements", x, look_up(features), axis=1)
        chosen = edit.Where(edit.add(_COMPARISONS[min(modes)], values, look_up(thresholds)), look_up(yes), look_up(no))
        at = edit.Where(edit.Equal(values, values), chosen, look_up(missing)) if (missing != no).any() else chosen
        level = np.union1d(yes[level], no[level])
        if is_leaf[level].all():
            return at
    raise Declined("a tree has a cycle")
