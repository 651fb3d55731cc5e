"""Changing a model's batch size."""

from collections.abc import Mapping
from functools import cache

import numpy as np
import onnx_graphsurgeon as gs

from pipeline.api import Effects, NearTie, Report, Run, Tensors, step
from pipeline.errors import BuildError
from pipeline.graph.op_groups import INDEXING
from pipeline.graph.surgeon.lookup import is_standard, label
from pipeline.graph.surgeon.toolkit import Editor, raise_opset, with_needed_opset
from pipeline.graph.surgeon.traversal import all_graphs
from pipeline.steps.set_batch.interface import Batch, find_batch
from pipeline.steps.set_batch.rewrite import CannotRebatch, Rebatcher, SamplesMix
from pipeline.util.text import some_quoted

_LARGEST_BATCH = 2**31 - 1
_NUMPY_BROADCASTING_FROM = 7


def stacked(before: Run, feed: Tensors, *, inputs: tuple[str, ...] | None, axes: Mapping[str, int] | None) -> Tensors:
    """Run the samples in batches of the old size, the last one filled up, and join the results."""
    batch = find_batch({name: spec.shape for name, spec in before.inputs.items()}, inputs, axes or {})
    count = next(feed[name].shape[axis] for name, axis in batch.input_axes.items())
    runs = []
    for start in range(0, count, batch.size):
        rows = np.arange(start, start + batch.size) % count
        part = feed | {name: feed[name].take(rows, axis) for name, axis in batch.input_axes.items()}
        runs.append(before(part))
    if count == batch.declared:
        return runs[0]

    results, shared = {}, {}
    blank = cache(lambda: before(part | {name: np.zeros_like(part[name]) for name in batch.input_axes}))
    for name, first in runs[0].items():
        axis = batch.output_axis(name, before.outputs[name].shape, first.shape)
        if axis is None and all(np.array_equal(first, run[name]) for run in (*runs, blank())):
            shared[name] = first  # such as anchors
            continue
        joined = np.concatenate([np.atleast_1d(run[name]) for run in runs], axis or 0)
        results[name] = joined.take(range(joined.shape[axis or 0] * count // (len(runs) * batch.size)), axis or 0)
    # An output that these samples do not move may still depend on others, and then it is rightly repeated.
    return NearTie(results | shared) if shared else results


@step(changes="rounding", reference=stacked)
def set_batch(
    graph: gs.Graph, *, size: int | str, inputs: tuple[str, ...] | None = None, axes: Mapping[str, int] | None = None
) -> Report:
    """Change the batch size, and rewrite each size that the exporter baked in.

    `size` is a number, or a name for a free axis. The new model gives the old one's results for each sample, joined
    along the batch axis. `inputs` names the inputs that hold samples: by default all but the scalars. The batch is the
    first axis of the first of them. In any other input or output it is the first axis of that name or size. An
    output with no such axis grows along its first, unless it does not depend on the samples. `axes` maps an input or
    output to another axis.

    The batch is followed through the graph, also where it is transposed or merged with other axes. Where a node mixes
    the samples, the step declines and names it.
    """
    if not (size.strip() and not size.lstrip("-").isdigit() if isinstance(size, str) else 0 < size <= _LARGEST_BATCH):
        raise BuildError(
            f"set_batch cannot work with size = {size!r}",
            fix='give a number from 1 on, without quotes, or a name such as "batch" for a free axis',
        )
    edit = Editor(graph)
    shapes = {tensor.name: edit.shape(tensor) for tensor in graph.inputs}
    batch = find_batch(shapes, inputs, axes or {})
    batch.require_valid(size, {tensor.name: edit.shape(tensor) for tensor in graph.outputs})
    if size == batch.declared and isinstance(size, int):
        return edit.report

    raise_opset(edit, _NUMPY_BROADCASTING_FROM, "broadcasting")
    output_shapes = with_needed_opset(edit, lambda: _rewrite(edit, batch, size), "sizes that depend on the batch")
    _declare(graph, batch, size, output_shapes)
    edit.report.changed.insert(0, f"the batch of {some_quoted(list(batch.input_axes))} is now {size}")
    edit.report.effects = Effects(resizes_inputs=True)
    return edit.report


def _rewrite(edit: Editor, batch: Batch, size: int | str) -> dict[str, list[int | str | None]]:
    """Returns the outputs' new shapes. It works on a copy, which a model with a truly free batch does not need."""
    rebatcher = Rebatcher(Editor(edit.graph.copy()), batch, size)
    try:
        shapes = rebatcher.run()
    except CannotRebatch as failure:
        # Indices that are computed from a free batch may well keep each sample to itself.
        if rebatcher.found_baked_size or (isinstance(failure, SamplesMix) and failure.node.op not in INDEXING):
            raise _refusal(failure, batch) from None
        edit.report.warnings.append(
            f"the batch is already free, and was followed only up to {label(failure.node)}; no node is changed"
        )
        return {}
    if rebatcher.found_baked_size:
        vars(edit.graph).update(vars(rebatcher.edit.graph))
        edit.report.changed += rebatcher.edit.report.changed
        return shapes
    return {}


def _refusal(failure: CannotRebatch, batch: Batch) -> BuildError:
    fix = failure.fix
    if isinstance(failure, SamplesMix) and not isinstance(batch.declared, int):
        fix = "the batch is already free: if the samples may affect each other, fix its size with set_input_shapes"
    return BuildError(f"set_batch declined {label(failure.node)}: {failure.reason}", fix=fix)


def _declare(graph: gs.Graph, batch: Batch, size: int | str, outputs: Mapping[str, list[int | str | None]]) -> None:
    """Give the inputs and outputs their new shapes, and forget the sizes that were recorded for inner tensors."""
    interface = {id(tensor) for tensor in (*graph.inputs, *graph.outputs)}
    for owner in all_graphs(graph):
        ranked = [*owner.inputs, *owner.outputs]
        ranked += [tensor for node in owner.nodes if not is_standard(node) for tensor in node.outputs]
        ranks = {id(tensor): len(tensor.shape) for tensor in ranked if tensor.shape is not None}
        for tensor in (*owner.inputs, *(tensor for node in owner.nodes for tensor in node.outputs)):
            if id(tensor) not in interface and tensor.name:
                tensor.shape = [None] * ranks[id(tensor)] if id(tensor) in ranks else None
    for tensor in (*graph.inputs, *graph.outputs):
        if not isinstance(tensor, gs.Variable):
            continue
        if tensor.name in outputs:
            tensor.shape = outputs[tensor.name]
        elif tensor.shape is not None:
            own = batch.input_axes.get(tensor.name)
            named = batch.declared if isinstance(batch.declared, str) else object()
            tensor.shape = [size if axis == own or old == named else old for axis, old in enumerate(tensor.shape)]
    if not outputs:
        edit = Editor(graph)
        for tensor in graph.outputs:
            found = edit.shape(tensor)
            if isinstance(tensor, gs.Variable) and found and tensor.shape and len(found) == len(tensor.shape):
                tensor.shape = [old if new is None else new for old, new in zip(tensor.shape, found, strict=True)]
