"""How many of a model's last decisions, such as classes or detections, rounding has turned."""

from collections.abc import Sequence

import numpy as np

from pipeline.checks.model_file import ModelFile, Values
from pipeline.checks.tolerance import is_float
from pipeline.graph import dataflow
from pipeline.onnx_io.weights import Array

_MOST_TURNED, _MOST_UNMATCHED = 0.01, 0.1
_NEAR = 0.02
"""Of the largest value in a column."""
_MOST_ROWS = 2048


def turned_decisions(file: ModelFile, expected: Sequence[Values], actual: Sequence[Values], name: str) -> str:
    """Says how many differ, if that is more than near-ties explain. A ranked list may come in another order."""
    rankers = [node for node in file.decisions if node.op_type in ("TopK", "NonMaxSuppression")]
    is_ranked = name in dataflow.downstream(file.model.graph, rankers)
    turned = total = 0
    for want, got in (
        (np.asarray(one[name]), np.asarray(other[name])) for one, other in zip(expected, actual, strict=True)
    ):
        if is_ranked and want.ndim == got.ndim and want.dtype.kind != "O":
            counts = _unmatched(want, got, is_count="num" in name.lower() or "count" in name.lower())
        elif want.shape != got.shape:
            counts = max(want.size, got.size), max(want.size, got.size)
        else:
            counts = int(np.sum(~_are_near(want, got))), want.size
        turned, total = turned + counts[0], total + counts[1]
    is_few = turned <= (_MOST_UNMATCHED if is_ranked else _MOST_TURNED) * total
    return "" if is_few else f'{turned} of the {total} results in "{name}" are others'


def _unmatched(want: Array, got: Array, *, is_count: bool) -> tuple[int, int]:
    """The rows of either list that the other lacks, and all rows. A first axis is the batch, if both have the same."""
    if is_count and want.shape == got.shape:
        return int(np.abs(want - got).sum()), int(np.maximum(want, got).sum())
    if want.ndim > 2 or (want.ndim == 2 and want.shape == got.shape):
        counts = [_unmatched_rows(*pair) for pair in zip(want, got, strict=False)]
        return sum(count[0] for count in counts), sum(count[1] for count in counts)
    return _unmatched_rows(np.atleast_1d(want), np.atleast_1d(got))


def _unmatched_rows(want: Array, got: Array) -> tuple[int, int]:
    if not want.size or not got.size or want.shape[1:] != got.shape[1:]:
        return max(len(want), len(got)), max(len(want), len(got))
    rows, others = (each.reshape(len(each), -1)[:_MOST_ROWS] for each in (want, got))
    matches = np.array([_are_near(others, row, np.abs(rows).max(0)).all(1) for row in rows])
    return int(max(np.sum(~matches.any(0)), np.sum(~matches.any(1)))), max(matches.shape)


def _are_near(want: Array, got: Array, scale: Array | None = None) -> Array:
    if not is_float(want.dtype):
        return np.asarray(want == got)
    room = _NEAR * (np.abs(want).max(initial=0) if scale is None else scale)
    return np.asarray(np.abs(want.astype(np.float64) - got) <= room)
