"""Telling whether a runtime differs from onnxruntime only because a near-tie fell the other way.

The runtime runs a copy of the model that also gives what goes into each decision, and what comes out. onnxruntime then
computes each of those tensors from the runtime's own earlier ones. If all agree, the runtime's arithmetic is right, and
so is each decision for the values that it saw.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from pipeline.checks.model_file import ModelFile, Values
from pipeline.checks.tolerance import Difference, RelativeTolerance, measure, shaped_like
from pipeline.errors import BuildError
from pipeline.graph import dataflow
from pipeline.graph.elements import onnx_type
from pipeline.graph.op_groups import COMPARING
from pipeline.onnx_io import walk
from pipeline.util.process import ChildDied

_RANKING = ("TopK", "ArgMax", "ArgMin", "NonMaxSuppression")
_PLAIN = COMPARING | {
    *("Floor", "Ceil", "Round", "Sign", "Cast", "NonZero"),
    *("TopK", "ArgMax", "ArgMin", "Unique", "ThresholdedRelu", "Shrink", "Binarizer"),
}
"""Decisions that do no arithmetic of their own first, so that the same input must give the same result."""

Rerun = Callable[[onnx.ModelProto], list[Values]]
"""Ships another skeleton to the same runtime, and gives its outputs for the same feeds. Raises `BuildError`."""


@dataclass(frozen=True)
class TieCheck:
    diffs: dict[str, list[Difference]]
    """For each output and feed, its error given the runtime's decisions. Empty unless near-ties explain everything."""
    wrong: str = ""
    """A tensor that the runtime computes wrongly, whatever it decided, and how."""


def check_ties(
    file: ModelFile,
    feeds: Sequence[Values],
    outputs: Sequence[Values],
    names: Sequence[str],
    rerun: Rerun,
    limits: tuple[RelativeTolerance, RelativeTolerance],
) -> TieCheck:
    """`outputs` are the runtime's, of which `names` differ. It is right within `limits[0]`, wrong beyond `[1]`."""
    upstream = {name for node in dataflow.upstream(file.model.graph, names) for name in node.output}
    decisions = {name: node for node in file.decisions for name in node.output if name and name in upstream}
    watched = {
        *decisions,
        *(name for node in decisions.values() for name in dataflow.reads(node) if name in file.varying),
    }
    try:
        types = file.element_types([name for name in file.producers if name in watched])
        model = file.with_fixed_draws()
        model.graph.output.extend(
            onnx.helper.make_tensor_value_info(name, onnx_type(dtype), None)
            for name, dtype in types.items()
            if name not in file.outputs
        )
        runs = [
            (feed, {name: each[name] for name in (*types, *names)})
            for feed, each in zip(feeds, rerun(model), strict=True)
        ]
        # More outputs may keep the runtime from fusing nodes, and the copy then says nothing of the real model.
        if any(
            measure(real[name], copy[name], limits[0]).fault
            for real, (_, copy) in zip(outputs, runs, strict=True)
            for name in names
        ):
            return TieCheck({})
        results = []
        for feed, theirs in runs:
            pins = {name: np.asarray(theirs[name]).astype(dtype) for name, dtype in types.items()}
            results.append((feed | theirs, file.run_pinned(feed, pins, list(theirs))))
    except (BuildError, ChildDied, KeyError):
        return TieCheck({})
    return _compare(file, results, names, decisions, limits)


def _compare(
    file: ModelFile,
    results: list[tuple[Values, Values]],
    names: Sequence[str],
    decisions: dict[str, onnx.NodeProto],
    limits: tuple[RelativeTolerance, RelativeTolerance],
) -> TieCheck:
    tight, loose = limits
    diffs: dict[str, list[Difference]] = {name: [] for name in names}
    is_explained = True
    for theirs, ours in results:
        for name, own in ours.items():
            actual, node = shaped_like(theirs[name], own), decisions.get(name)
            diff = measure(own, actual, tight)
            if diff.fault and node and _breaks_a_tie(node, theirs, own, actual, tight):
                diff = Difference()
            elif diff.fault:
                # In FP16 a runtime may decide on a finer value than it shows. What a subgraph decides on is not seen.
                is_unseen = node and (file.has_halves or node.op_type not in _PLAIN or any(walk.subgraphs(node)))
                if not is_unseen and (fault := measure(own, actual, loose).fault):
                    return TieCheck({}, f'"{name}", which {walk.label(file.producers[name])} writes, {fault}')
                is_explained = False
            if name in diffs:
                diffs[name].append(diff)
    return TieCheck(diffs if is_explained else {})


def _breaks_a_tie(node: onnx.NodeProto, theirs: Values, own: Any, actual: Any, limit: RelativeTolerance) -> bool:
    """Whether the runtime picked other places than onnxruntime, which hold the same values."""
    data = theirs.get(node.input[node.op_type == "NonMaxSuppression"])
    if data is None or own.shape != actual.shape or own.dtype.kind != "i":
        return False
    axis = next((each.i for each in node.attribute if each.name == "axis"), -1 if node.op_type == "TopK" else 0)

    def picked(places: Any) -> Any:
        places = places.astype(np.int64)
        if node.op_type == "NonMaxSuppression":
            return np.sort(data[tuple(places.T)])
        return np.take_along_axis(data, places if places.ndim == data.ndim else np.expand_dims(places, axis), axis)

    try:
        return node.op_type in _RANKING and not measure(picked(own), picked(actual), limit).fault
    except (IndexError, ValueError):
        return False
