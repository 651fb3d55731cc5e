"""Following the batch through a graph, and rewriting the nodes on its way.

A tensor that depends on the samples' values is batched: in the new model one of its axes grows with the batch. Every
other tensor is shared, and keeps its value. That includes what Shape gives, so all shape arithmetic goes on describing
the old batch, whether the exporter folded it or not, and a size is scaled only where a node applies it to batched data.

An old batch of 1 leaves no trace in a shape, so after a Reshape several axes may fit it. The likeliest is taken, and if
a later node needs the batch elsewhere, it is moved there.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from pipeline.errors import BuildError
from pipeline.graph import shape_arithmetic
from pipeline.graph.interface import Dimension
from pipeline.graph.surgeon.editor import Editor
from pipeline.graph.surgeon.lookup import is_op, is_standard, label, writer
from pipeline.graph.surgeon.origins import is_overridable, origin_of
from pipeline.graph.surgeon.traversal import graphs_in, reads, subgraphs_of
from pipeline.steps.set_batch.interface import Batch
from pipeline.steps.set_batch.signatures import Labels, Signature, signature_of

Shape = list[Dimension]

_TRIAL_SIZE = 320
"""Stands for the inputs' other free axes, so that inference gives numbers. Any usual stride divides it."""
_LARGEST_SHAPE_OPERAND = 64
_DEEPEST_ARITHMETIC = 12
_TO_THE_END = np.iinfo(np.int64).max
_CUT_IT_OFF = "keep the batch, or cut the model before this node with extract; append_nms after set_batch gives it NMS"
_FOLD_FIRST = "fix the other free axes with set_input_shapes and run fold_constants first, or export it with this batch"


class CannotRebatch(Exception):
    """The batch cannot be followed through a node."""

    def __init__(self, node: gs.Node, reason: str, fix: str = _FOLD_FIRST) -> None:
        super().__init__(reason)
        self.node, self.reason, self.fix = node, reason, fix


class SamplesMix(CannotRebatch):
    def __init__(self, node: gs.Node, reason: str) -> None:
        quantizes = node.op == "DynamicQuantizeLinear"
        super().__init__(node, reason, "keep the batch, or set it before quantizing" if quantizes else _CUT_IT_OFF)


@dataclass(frozen=True)
class Position:
    """Where a tensor holds the batch: `axis` is laid out as [outer, batch, the rest]."""

    axis: int
    outer: int = 1
    certain: bool = field(default=True, compare=False)
    """False if another axis would have fitted as well."""


class Rebatcher:
    def __init__(self, edit: Editor, batch: Batch, size: int | str) -> None:
        self.edit = edit
        self.node = gs.Node("")
        """The node being rewritten."""
        self.found_baked_size = isinstance(batch.declared, int)
        self._batch, self._old, self._size = batch, batch.size, size
        self._freeze_sizes()
        self._tensors = [  # held, so that no `id` is used again
            tensor
            for owner in graphs_in(edit.graph)
            for item in (owner, *owner.nodes)
            for tensor in (*item.inputs, *item.outputs)
        ]
        self._declared = self._shapes_with(lambda size, is_batch: size)
        self._static = self._shapes_with(lambda size, is_batch: self._old if is_batch else size)
        self._trial = self._shapes_with(
            lambda size, is_batch: self._old if is_batch else size if isinstance(size, int) else _TRIAL_SIZE
        )
        inputs = {tensor.name: tensor for tensor in edit.graph.inputs}
        self._positions = {id(inputs[name]): Position(axis) for name, axis in batch.input_axes.items()}
        self._selections: set[int] = set()
        """The results of NonMaxSuppression, whose rows name their image."""
        self._first_input = next((inputs[name], axis) for name, axis in batch.input_axes.items())

    def run(self) -> dict[str, Shape]:
        """Rewrite the graph, and return the new shapes of its outputs."""
        graph = self.edit.graph
        self._follow(graph.nodes)
        return {tensor.name: self._finish(tensor) for tensor in list(graph.outputs)}

    # What is known of the old model

    @property
    def opset(self) -> int:
        return self.edit.opset

    def shape(self, tensor: gs.Tensor) -> Shape:
        """The shape at the old batch, with trial sizes for the other free axes. No node may be written from these."""
        shape = self._trial.get(id(tensor))
        if shape is None:
            raise CannotRebatch(self.node, f'the rank of "{tensor.name}" is not known')
        return shape

    def value(self, argument: str, default: Any = None) -> Any:
        value = self.edit.argument(self.node, argument, default)
        if isinstance(value, gs.Tensor) and (value := self._constant(value)) is None:
            raise CannotRebatch(self.node, f"its {argument} is not a constant")
        return value

    def _constant(self, value: Any, depth: int = 0) -> Any:
        """Like `Editor.constant`, but also through the arithmetic that exporters leave unfolded."""
        if (values := self.edit.constant(value)) is not None or not isinstance(value, gs.Tensor):
            return values
        node = writer(value)
        if (
            node is None
            or id(value) in self._positions
            or depth > _DEEPEST_ARITHMETIC
            or not (origin := origin_of(node))
        ):
            return None
        operands = []
        for tensor in node.inputs:
            operands.append(self._constant(tensor, depth + 1) if tensor.name else None)
            if tensor.name and (operands[-1] is None or operands[-1].size > _LARGEST_SHAPE_OPERAND):
                return None
        return shape_arithmetic.evaluate(origin.proto, operands) if node.op == origin.proto.op_type else None

    def _fixed_shape(self, tensor: gs.Tensor) -> list[int]:
        shape = self._static.get(id(tensor))
        if shape is None or not all(isinstance(size, int) for size in shape):
            raise CannotRebatch(self.node, f'the batch has to move within "{tensor.name}", whose sizes are not fixed')
        return [size for size in shape if isinstance(size, int)]

    def _freeze_sizes(self) -> None:
        """Old exporters list every initializer as an input, which hides a Reshape's target from inference."""
        for node in [node for owner in graphs_in(self.edit.graph) for node in owner.nodes]:
            for tensor in list(node.inputs):
                if isinstance(tensor, gs.Constant) and is_overridable(tensor):
                    holds_sizes = tensor.dtype == np.int64 or is_op(node, "Resize", "Upsample")
                    if holds_sizes and math.prod(tensor.shape) <= _LARGEST_SHAPE_OPERAND:
                        self.edit.replace_uses(tensor, gs.Constant(tensor.name, tensor.values))
                        self.edit.report.changed.append(f'"{tensor.name}" holds sizes, and can no longer be overridden')

    def _shapes_with(self, resize: Callable[[Dimension, bool], Dimension]) -> dict[int, Shape | None]:
        """The shape of every tensor by its `id`, had the inputs other sizes."""
        graph, axes = self.edit.graph, self._batch.input_axes
        declared = [tensor.shape for tensor in graph.inputs]
        for tensor in graph.inputs:
            if shape := self.edit.shape(tensor):
                tensor.shape = [resize(size, axis == axes.get(tensor.name)) for axis, size in enumerate(shape)]
        if declared != [tensor.shape for tensor in graph.inputs]:
            self.edit.refresh()
        shapes = {id(tensor): self.edit.shape(tensor) for tensor in self._tensors}
        for tensor, shape in zip(graph.inputs, declared, strict=True):
            tensor.shape = shape
        return shapes

    # Following

    def _follow(self, nodes: Sequence[gs.Node]) -> None:
        for node in list(nodes):
            data = node.inputs[:1] if is_op(node, "CastLike") else reads(node)
            if not any(id(tensor) in self._positions for tensor in data):
                continue
            self.node, before = node, (node.op, [*map(id, node.inputs)], dict(node.attrs))
            if not is_standard(node):
                raise CannotRebatch(node, "it is not a standard operator, so its batch axis is not known", _CUT_IT_OFF)
            _SPECIAL_RULES.get(node.op, Rebatcher._pass_through)(self)
            if node.outputs and not subgraphs_of(node) and before != (node.op, [*map(id, node.inputs)], node.attrs):
                self.edit.report.changed.append(f"rewrote {label(node)}")

    def _pass_through(self, signature: Signature | None = None) -> Position:
        """Bring the batch of all inputs onto one label. Returns its position in the first output."""
        node = self.node
        if (signature := signature or signature_of(self)) is None:
            raise CannotRebatch(node, "it does not treat the samples of a batch one by one", _CUT_IT_OFF)
        inputs = [
            (index, tensor, signature.inputs[index] if index < len(signature.inputs) else [])
            for index, tensor in enumerate(node.inputs)
            if tensor.name
        ]
        outputs = [
            (tensor, signature.outputs[min(index, len(signature.outputs) - 1)])
            for index, tensor in enumerate(node.outputs)
            if tensor.name
        ]
        batched = [(tensor, labels) for _, tensor, labels in inputs if id(tensor) in self._positions]
        if node.op == "CastLike":
            batched = batched[:1]
        chosen, outer, certain = self._choose(batched, outputs)
        for index, tensor, labels in inputs:
            if chosen in labels:
                position = Position(labels.index(chosen), outer)
                if (placed := self._place(tensor, position, signature.broadcasts)) is not tensor:
                    node.inputs[index] = placed
        for tensor, labels in outputs:
            self._positions[id(tensor)] = Position(labels.index(chosen), outer, certain)
        return self._positions[id(outputs[0][0])]

    def _choose(
        self, batched: list[tuple[gs.Tensor, Labels]], outputs: list[tuple[gs.Tensor, Labels]]
    ) -> tuple[Hashable, int, bool]:
        """The label that is to hold the batch, with the `outer` and `certain` of its position."""

        def fits(wanted: Hashable) -> bool:
            """Whether all tensors have the label, and none is broadcast along it."""
            if wanted is None or any(wanted not in labels for _, labels in (*batched, *outputs)):
                return False
            known = [(self._trial.get(id(tensor)), labels) for tensor, labels in (*batched, *outputs)]
            return len({shape[labels.index(wanted)] for shape, labels in known if shape} - {None}) <= 1

        offers = []
        for tensor, labels in batched:
            position = self._positions[id(tensor)]
            if not labels:
                self._require_shared([tensor])
            held = labels[position.axis]
            is_merged = self._old == 1 and self.shape(tensor)[position.axis] != 1
            if position.certain and not is_merged and (held is None or held not in outputs[0][1]):
                raise SamplesMix(
                    self.node, f'it mixes the samples, which lie along axis {position.axis} of "{tensor.name}"'
                )
            offers.append((held, position.outer, position.certain))
        if self._old == 1:
            tensor, labels = batched[0]
            by_size = sorted(zip(self.shape(tensor), labels, strict=True), key=lambda axis: axis[0] != 1)
            offers = sorted(offers, key=lambda offer: not offer[2]) + [(other, 1, False) for _, other in by_size]
        elif len(set(offers)) > 1:
            offers = []
        for offer in offers:
            if fits(offer[0]):
                return offer
        raise CannotRebatch(self.node, "it mixes the samples, whichever axis holds them", _CUT_IT_OFF)

    def _finish(self, output: gs.Tensor) -> Shape:
        """Put an output's batch where callers expect it, and return its new shape."""
        self.node = output.inputs[0] if output.inputs else gs.Node("output", output.name)
        shape, position = self.shape(output), self._positions.get(id(output))
        axis = self._batch.output_axis(output.name, output.shape, shape)
        if axis is None and position is None:
            return list(self._static.get(id(output)) or [None] * len(shape))
        wanted = Position(axis or 0)
        if not shape:
            raise CannotRebatch(
                self.node, f'output "{output.name}" has no axis for the batch', "drop it with set_outputs"
            )
        if self._old > 1 and position and position != wanted:
            raise BuildError(
                f'output "{output.name}" has the batch {"inside" if position.outer > 1 else "on"} axis {position.axis}',
                fix=f'give set_batch axes = {{ "{output.name}" = {position.axis} }}'
                if position.outer == 1
                else "drop it with set_outputs",
            )
        declared = output.shape if output.shape is not None and len(output.shape) == len(shape) else [None] * len(shape)
        static = self._static.get(id(output)) or declared
        result = [new if isinstance(new, int) else old for old, new in zip(declared, static, strict=True)]
        result[wanted.axis] = self._scaled_size(
            static[wanted.axis], self._size if shape[wanted.axis] == self._old else None
        )
        if position != wanted:
            self.found_baked_size |= position is None
            (new,) = self.edit.insert_after(output, lambda old: self._place(old, wanted, broadcasts=False))
            new.dtype = output.dtype
        return result

    # Rules for the operators that hold sizes

    def _reshape(self) -> None:
        """For any node that keeps the order of the elements."""
        node, edit = self.node, self.edit
        data, result = node.inputs[0], node.outputs[0]
        self._require_shared(node.inputs[1:])
        source = self._positions.get(id(data), Position(0))
        fitting = list(self._positions_in(result, self._elements_ahead(data, source)))
        if not fitting and self._old == 1:
            data, source = self._place(data, Position(0), broadcasts=False), Position(0)
            fitting = list(self._positions_in(result, 1))
        if not fitting:
            raise SamplesMix(node, "it spreads the batch over several axes")
        shape, declared = self.shape(result), self._declared.get(id(result))
        alone = [position for position in fitting if shape[position.axis] == self._old]
        best = min(
            fitting,
            key=lambda position: (
                position not in alone,
                isinstance(declared and declared[position.axis], int),
                position.axis == len(shape) - 1 and position not in alone,
                position.outer > 1,
            ),
        )
        self._positions[id(result)] = Position(
            best.axis, best.outer, self._old > 1 or (len(alone) == 1 and source.certain)
        )
        self._note_size(result, best.axis)
        target = self._reshape_target(source.axis, best.axis)
        old = edit.constant(node.inputs[1]) if is_op(node, "Reshape") else None
        unchanged = old is not None and isinstance(target, np.ndarray) and np.array_equal(old, target)
        if not unchanged or data is not node.inputs[0]:
            edit.rewrite(node, "Reshape", data, target)

    def _reshape_target(self, source_axis: int, axis: int) -> Any:
        node, edit = self.node, self.edit
        static = self._static.get(id(node.outputs[0])) or [None] * len(self.shape(node.outputs[0]))
        sizes = [size if isinstance(size, int) else -1 for size in static]
        if sizes.count(-1) <= 1:
            return self._with_batch(sizes, axis)
        if not is_op(node, "Reshape"):
            raise CannotRebatch(node, "it removes the batch axis, and other sizes are not fixed")
        target = node.inputs[1]
        if (values := self._constant(target)) is None:
            return edit.add("Where", edit.add("Less", target, 0), target, self._scaled(target, axis))
        sizes = [max(size, known) if size == 0 else size for size, known in zip(values.tolist(), sizes, strict=True)]
        if source_axis != axis and 0 in (sizes[axis], *sizes[source_axis : source_axis + 1]):
            raise CannotRebatch(node, "it copies a free size from the axis that holds the batch")
        return self._scaled(sizes, axis) if sizes[axis] > 0 else np.array(sizes, np.int64)

    def _positions_in(self, tensor: gs.Tensor, ahead: int) -> Iterator[Position]:
        """Where the batch can lie if, in memory, `ahead` elements come between two steps of the axes before it."""
        passed = 1
        for axis, size in enumerate(self.shape(tensor)):
            if ahead % passed:
                return
            if not isinstance(size, int):
                if ahead == passed:
                    yield Position(axis)
                return
            if size % (ahead // passed * self._old) == 0:
                yield Position(axis, ahead // passed)
            passed *= max(size, 1)

    def _elements_ahead(self, tensor: gs.Tensor, position: Position) -> int:
        sizes = self.shape(tensor)[: position.axis]
        if not all(isinstance(size, int) for size in sizes):
            raise CannotRebatch(self.node, f'the sizes of "{tensor.name}" are not known')
        return position.outer * math.prod(size for size in sizes if isinstance(size, int))

    def _flatten(self) -> None:
        data = self.node.inputs[0]
        position, axis = self._positions[id(data)], int(self.value("axis"))
        if position.axis < (axis + len(self.shape(data)) if axis < 0 else axis):
            self._positions[id(self.node.outputs[0])] = Position(
                0, self._elements_ahead(data, position), position.certain
            )
        else:
            self._reshape()

    def _squeeze(self) -> None:
        node, data = self.node, self.node.inputs[0]
        self._require_shared(node.inputs[1:])
        shape, axes = self.shape(data), self.value("axes", [])
        axes = [axis % len(shape) for axis in axes] or [axis for axis, size in enumerate(shape) if size == 1]
        if self._positions[id(data)].axis in axes or not axes:
            self._reshape()
            return
        if self.edit.argument(node, "axes") is None:  # which would take a batch of 1 away too
            self.edit.rewrite(node, "Squeeze", data, axes=axes)
        self._pass_through()

    def _gather(self) -> None:
        """`x[0]` only drops the axis of a batch of 1."""
        data, indices = self.node.inputs
        position, shape = self._positions.get(id(data)), self.shape(data)
        on_batch = position and position.axis == self.value("axis") % len(shape) and shape[position.axis] == 1
        takes_one = id(indices) not in self._positions and all(size == 1 for size in self.shape(indices))
        if on_batch and takes_one and isinstance(self._batch.declared, int):
            self._reshape()
        else:
            self._pass_through()

    def _slice(self) -> None:
        """A Slice that spans the whole batch must go on doing so."""
        node, edit = self.node, self.edit
        axis, rank = self._pass_through().axis, len(self.shape(node.inputs[0]))
        starts, ends = edit.argument(node, "starts"), edit.argument(node, "ends")
        count = len(starts) if isinstance(starts, list) else self._fixed_shape(starts)[0]
        axes = np.asarray(self.value("axes", range(count))) % rank
        if axis not in axes:
            return
        if self.shape(node.outputs[0])[axis] is None:
            raise CannotRebatch(node, "it is not known how much of the batch it takes")
        steps = np.asarray(self.value("steps", [1] * count))
        if steps[axes == axis] != 1:
            raise SamplesMix(node, "it steps through the batch")
        if (values := self._constant(starts)) is not None and (limits := self._constant(ends)) is not None:
            if values[axes == axis] == 0 and limits[axes == axis] >= np.iinfo(np.int32).max:
                return
            self.found_baked_size = True
        starts, ends = self._overwritten(starts, axes == axis, 0), self._overwritten(ends, axes == axis, _TO_THE_END)
        edit.rewrite(node, "Slice", node.inputs[0], starts, ends, axes.tolist(), steps.tolist())

    def _resize(self) -> None:
        node, edit = self.node, self.edit
        data, result = node.inputs[0], node.outputs[0]
        axis = self._pass_through().axis
        axes = (np.asarray(self.value("axes", range(len(self.shape(data))))) % len(self.shape(data))).tolist()
        if (sizes := edit.argument(node, "sizes")) is None or axis not in axes or self.shape(sizes) == [0]:
            return
        self._note_size(result, axis)
        before, after = (self._static.get(id(tensor)) or [] for tensor in (data, result))
        old, new = ([size for size in shape if isinstance(size, int)] for shape in (before, after))
        rank = len(self.shape(data))
        if len(old) == len(new) == rank and all(old) and not np.mod(new, old).any():
            # More backends take scales than take computed sizes.
            attributes = {name: value for name, value in node.attrs.items() if name != "keep_aspect_ratio_policy"}
            scales = np.divide(new, old, dtype=np.float32)[axes]
            edit.rewrite(node, "Resize", node.inputs[0], edit.argument(node, "roi"), scales, **attributes)
        else:
            sizes = [new[each] for each in axes] if len(new) == rank else sizes
            node.inputs[3] = self._as_tensor(self._scaled(sizes, axes.index(axis)))

    def _expand(self) -> None:
        """The target gets a 1 on the batch axis, which keeps whatever size the data has."""
        node = self.node
        data, target = node.inputs
        labels = range(-len(self.shape(node.outputs[0])), 0)
        signature = Signature([labels[len(labels) - len(self.shape(data)) :]], [labels])
        axis = labels[self._pass_through(signature).axis]
        count, values = self._fixed_shape(target)[0], self._constant(target)
        if -axis <= count and (values is None or values[axis] != 1):
            static = self._static.get(id(node.outputs[0])) or [None]
            target = static[-count:] if all(isinstance(size, int) for size in static) else target
            node.inputs[1] = self._as_tensor(self._overwritten(target, np.arange(-count, 0) == axis, 1))

    def _tile(self) -> None:
        """Repeats hold no size. Along the batch axis they put whole batches one after the other."""
        data, result = self.node.inputs[0], self.node.outputs[0]
        self._require_shared(self.node.inputs[1:])
        position = self._positions[id(data)]
        before, after = self.shape(data)[position.axis], self.shape(result)[position.axis]
        if not (isinstance(before, int) and isinstance(after, int)):
            raise CannotRebatch(self.node, "its repeats are not known")
        repeats = after // before
        self._positions[id(result)] = Position(
            position.axis, position.outer * repeats, position.certain and repeats == 1
        )

    def _shape(self) -> None:
        """Shape and Size go on giving what they gave at the old batch."""
        node, edit = self.node, self.edit
        data = node.inputs[0]
        axis, rank = self._positions[id(data)].axis, len(self.shape(data))
        shown = range(rank)[node.attrs.get("start") : node.attrs.get("end")]
        static = self._static.get(id(data)) or [None] * rank
        sizes = [size for at, size in enumerate(static) if at in shown and isinstance(size, int)]
        if axis not in shown:
            return
        if len(sizes) == len(shown):
            values = np.array(math.prod(sizes) if node.op == "Size" else sizes, np.int64)
            edit.rewrite(node, "Identity", values)
            return
        new = edit.add(node.op, data, **node.attrs)
        if node.op == "Size":
            divisor = edit.add("Squeeze", self._as_tensor(self._count), axes=0)
            edit.rewrite(node, "Div", new if self._old == 1 else edit.add("Mul", new, self._old), divisor)
            return
        ones = [1] * len(shown)
        if self._old > 1:
            new = edit.add("Mul", new, np.where(np.array(shown) == axis, self._old, 1))
        edit.rewrite(node, "Div", new, self._spliced(ones, shown.index(axis), self._count))

    def _index_nd(self) -> None:
        """GatherND and ScatterND, as `x[..., :2] = y` exports, whose indices spell out a batch of 1.

        Both leave the axes after the indexed ones alone, so the batch is put there for the one node.
        """
        node, add = self.node, self.edit.add
        data, indices, *updates = node.inputs
        if id(indices) in self._selections:
            node.inputs[0] = self._place(data, Position(0), broadcasts=False)
            self._positions[id(node.outputs[0])] = Position(0)
            return
        if self._old > 1 or id(indices) in self._positions or node.attrs.get("batch_dims") or self.shape(data)[0] != 1:
            self._pass_through()
            return

        def batch_last(tensor: gs.Tensor) -> gs.Tensor:
            sizes = self._fixed_shape(tensor)
            rows = add("Reshape", self._place(tensor, Position(0), broadcasts=False), [-1, math.prod(sizes)])
            return add("Reshape", add("Transpose", rows, perm=[1, 0]), [*sizes, -1])

        sizes = self._fixed_shape(node.outputs[0])
        if not sizes or not all(map(self.shape, updates)):
            raise CannotRebatch(node, "it indexes single values, which have no axis for the batch")
        result = add(node.op, batch_last(data), indices, *map(batch_last, updates), **node.attrs)
        rows = add("Transpose", add("Reshape", result, [math.prod(sizes), -1]), perm=[1, 0])
        self.edit.rewrite(node, "Reshape", rows, self._with_batch(sizes, 0))
        self._positions[id(node.outputs[0])] = Position(0, certain=sizes[0] == 1)

    def _nms(self) -> None:
        """It lists the boxes of all images together. That is followed where the list only fills a table again."""
        node, selected = self.node, self.node.outputs[0]
        self._require_shared(node.inputs[2:])
        lookups = [reader for reader in selected.outputs if is_op(reader, "GatherND")]
        values = {id(lookup.outputs[0]) for lookup in lookups}
        readers = [reader for each in (node, *lookups) for reader in each.outputs[0].outputs if reader.op != "GatherND"]
        fills = all(
            is_op(reader, "ScatterND") and reader.inputs[1] is selected and id(reader.inputs[2]) in values
            for reader in readers
        )
        if not fills or any(id(output) in (id(selected), *values) for output in self.edit.scope.outputs):
            raise CannotRebatch(node, "it lists the boxes of all images together", _CUT_IT_OFF)
        for index in (0, 1):
            node.inputs[index] = self._place(node.inputs[index], Position(0), broadcasts=False)
        self._selections.add(id(selected))
        self._positions[id(selected)] = Position(0)

    def _if(self) -> None:
        node, branches = self.node, subgraphs_of(self.node)
        self._require_shared(node.inputs)
        for branch in branches:
            with self.edit.inside(branch):
                self._follow(branch.nodes)
        self.node = node
        for index, result in enumerate(node.outputs):
            found = [self._positions.get(id(branch.outputs[index])) for branch in branches]
            if (position := next(filter(None, found), None)) is None:
                continue
            if len({len(self.shape(branch.outputs[index])) for branch in branches}) > 1:
                raise CannotRebatch(node, "its branches give results of different ranks")
            for branch in branches:
                with self.edit.inside(branch):
                    placed = self._place(branch.outputs[index], position, broadcasts=False)
                placed.dtype = branch.outputs[index].dtype
                branch.outputs[index] = placed
            self._positions[id(result)] = position

    def _loop(self) -> None:
        raise CannotRebatch(self.node, "the batch is not followed into a loop", "export the model with this batch")

    def _require_shared(self, parameters: Sequence[gs.Tensor]) -> None:
        for tensor in parameters:
            if id(tensor) in self._positions:
                raise CannotRebatch(
                    self.node, f'its parameter "{tensor.name}" differs from sample to sample', _CUT_IT_OFF
                )

    def _note_size(self, tensor: gs.Tensor, axis: int) -> None:
        """An axis that must grow with the batch has a size baked in if it is fixed while the batch is free."""
        declared = self._declared.get(id(tensor))
        self.found_baked_size |= declared is not None and isinstance(declared[axis], int)

    # Writing nodes

    def _place(self, tensor: gs.Tensor, position: Position, broadcasts: bool) -> gs.Tensor:
        """The tensor with the batch at `position`."""
        current = self._positions.get(id(tensor))
        if current == position:
            return tensor
        return self._move(tensor, current, position) if current else self._repeat(tensor, position, broadcasts)

    def _move(self, tensor: gs.Tensor, old: Position, new: Position) -> gs.Tensor:
        add, shape = self.edit.add, self.shape(tensor)
        if self._old > 1:
            raise SamplesMix(self.node, "its inputs hold the batch in different places")
        if shape[old.axis] == shape[new.axis] == 1:
            swap = {old.axis: new.axis, new.axis: old.axis}
            return add("Transpose", tensor, perm=[swap.get(axis, axis) for axis in range(len(shape))])
        sizes = [size if isinstance(size, int) else -1 for size in self._static.get(id(tensor)) or [None, None]]
        if sizes.count(-1) > 1:
            raise CannotRebatch(self.node, f'the batch has to move within "{tensor.name}", which has several free axes')
        first, second = (self._halves(tensor, sizes, position) for position in (old, new))
        if first != second:
            if first[0] != 1:
                split = add("Reshape", tensor, self._with_batch([first[0], 1, first[1]], 1))
                tensor = add("Transpose", split, perm=[1, 0, 2])
            if second[0] != 1:
                tensor = add("Transpose", add("Reshape", tensor, self._with_batch([1, *second], 0)), perm=[1, 0, 2])
        return add("Reshape", tensor, self._with_batch(sizes, new.axis))

    def _halves(self, tensor: gs.Tensor, sizes: list[int], position: Position) -> tuple[int, int]:
        """The sizes A and Z for which the tensor is laid out as [A, batch, Z]. One that is not fixed is -1."""
        axis, outer = position.axis, position.outer
        if sizes[axis] >= 0:
            parts = outer, sizes[axis] // outer
        elif outer in (1, self.shape(tensor)[axis]):
            parts = (1, -1) if outer == 1 else (-1, 1)
        else:
            raise CannotRebatch(self.node, f'the batch lies inside a free axis of "{tensor.name}"')
        return max(math.prod([*sizes[:axis], parts[0]]), -1), max(math.prod([parts[1], *sizes[axis + 1 :]]), -1)

    def _repeat(self, tensor: gs.Tensor, position: Position, broadcasts: bool) -> gs.Tensor:
        """A shared tensor, once for each sample."""
        add, shape, axis = self.edit.add, self.shape(tensor), position.axis
        if broadcasts and shape[axis] == 1:
            return tensor
        self._note_size(tensor, axis)
        if shape[axis] == self._old:
            single = self._first_sample(tensor, axis)
            repeats = self._spliced([1] * len(shape), axis, self._count)
            return single if broadcasts else add("Expand", single, repeats)
        if self._old == position.outer == 1:
            return add("Tile", tensor, self._spliced([1] * len(shape), axis, self._count))
        sizes, ahead = self._fixed_shape(tensor), self._elements_ahead(tensor, position)
        if sizes[axis] % self._old:
            raise CannotRebatch(self.node, f'"{tensor.name}" has no axis for the batch', "drop it with set_outputs")
        values, split = self.edit.constant(tensor), [ahead, self._old, -1]
        parts = add("Reshape", tensor, split) if values is None else self._as_tensor(values.reshape(split), tensor.name)
        repeated = add("Expand", self._first_sample(parts, 1), self._spliced([1, 1, 1], 1, self._count))
        return add("Reshape", repeated, self._with_batch(sizes, axis))

    def _first_sample(self, tensor: gs.Tensor, axis: int) -> gs.Tensor:
        if self._old == 1:
            return tensor
        if (values := self._constant(tensor)) is None:
            return self.edit.add("Slice", tensor, 0, 1, axis)
        if not (values == values.take([0], axis)).all():
            raise SamplesMix(self.node, f'the constant "{tensor.name}" has other values for each place in the batch')
        return self._as_tensor(values.take([0], axis), tensor.name)

    @cached_property
    def _count(self) -> Any:
        """The new batch size as a vector of one element: an array if it is fixed, and else a tensor."""
        if isinstance(self._size, int):
            return np.array([self._size], np.int64)
        tensor, axis = self._first_input
        with self.edit.inside(self.edit.graph):
            return self.edit.add("Gather", self.edit.add("Shape", tensor), np.array([axis], np.int64))

    def _scaled_size(self, size: Dimension, otherwise: Dimension) -> Dimension:
        return size // self._old * self._size if isinstance(size, int) and isinstance(self._size, int) else otherwise

    def _with_batch(self, sizes: list[int], axis: int) -> Any:
        """A Reshape's target, from an old shape that has a -1 at most once."""
        if -1 in sizes and sizes[axis] != -1:
            return self._scaled(sizes, axis)
        size = self._scaled_size(sizes[axis] if sizes[axis] >= 0 else None, -1)
        return np.array([*sizes[:axis], size, *sizes[axis + 1 :]], np.int64)

    def _scaled(self, sizes: list[int] | gs.Tensor, axis: int) -> Any:
        """An old shape, in which the size of `axis` has grown with the batch."""
        add = self.edit.add
        if isinstance(sizes, list):
            each = sizes[axis] // self._old
            if isinstance(self._size, int):
                return self._spliced(sizes, axis, self._count * each)
            return self._spliced(sizes, axis, self._count if each == 1 else add("Mul", self._count, each))
        ones = [1] * self._fixed_shape(sizes)[0]
        if self._old > 1:
            sizes = add("Div", sizes, self._spliced(ones, axis, np.array([self._old], np.int64)))
        return add("Mul", sizes, self._spliced(ones, axis, self._count))

    def _spliced(self, sizes: list[int], index: int, middle: Any) -> Any:
        """`sizes` with one entry replaced by a vector of one element."""
        parts = [np.array(sizes[:index], np.int64), middle, np.array(sizes[index + 1 :], np.int64)]
        if not isinstance(middle, gs.Tensor):
            return np.concatenate(parts)
        return self.edit.add("Concat", *(part for part in parts if part is middle or part.size), axis=0)

    def _overwritten(self, vector: Any, where: Any, value: int) -> Any:
        if (values := self._constant(vector)) is not None:
            return np.where(where, value, values.astype(np.int64))
        if self.edit.dtype(vector) != np.int64:
            vector = self.edit.add("Cast", vector, to=np.int64)
        return self.edit.add("Where", where, np.int64(value), vector)

    def _as_tensor(self, value: Any, stem: str = "sizes") -> gs.Tensor:
        return value if isinstance(value, gs.Tensor) else gs.Constant(self.edit.fresh_name(stem), value)


_SPECIAL_RULES: dict[str, Callable[[Rebatcher], object]] = {
    "Expand": Rebatcher._expand,
    "Flatten": Rebatcher._flatten,
    "Gather": Rebatcher._gather,
    "GatherND": Rebatcher._index_nd,
    "If": Rebatcher._if,
    "Loop": Rebatcher._loop,
    "NonMaxSuppression": Rebatcher._nms,
    "Reshape": Rebatcher._reshape,
    "Resize": Rebatcher._resize,
    "Scan": Rebatcher._loop,
    "ScatterND": Rebatcher._index_nd,
    "Shape": Rebatcher._shape,
    "Size": Rebatcher._shape,
    "Slice": Rebatcher._slice,
    "Squeeze": Rebatcher._squeeze,
    "Tile": Rebatcher._tile,
}
