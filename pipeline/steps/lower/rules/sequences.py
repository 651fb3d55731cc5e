"""Rules for the readers of a sequence whose length is fixed. The nodes that built it are then left unread."""

import numpy as np
import onnx_graphsurgeon as gs

from pipeline.errors import Declined
from pipeline.graph.surgeon.lookup import is_op, writer
from pipeline.graph.surgeon.lowering import Rewriter, Value, lowering

_LONGEST = 4096


@lowering("SequenceAt")
def sequence_at(edit: Rewriter, node: gs.Node) -> Value:
    """The element itself, or for a position that is fed, a Gather from the stacked elements of one shape."""
    elements, position = _elements(edit, node.inputs[0]), node.inputs[1]
    if (known := edit.constant(position)) is not None:
        return elements[_within(int(known.item()), len(elements) - 1, len(elements))]
    if len({tuple(edit.sizes(each)) for each in elements}) != 1:
        raise Declined("its position is not a constant, and the elements differ in shape")
    return edit.Gather(edit.stack(elements, 0), edit.reshape(position, []))


@lowering("SequenceLength")
def sequence_length(edit: Rewriter, node: gs.Node) -> Value:
    """A constant."""
    return np.array(len(_elements(edit, node.inputs[0])), np.int64)


@lowering("ConcatFromSequence")
def concat_from_sequence(edit: Rewriter, node: gs.Node) -> Value:
    """Concat of the elements."""
    if not (elements := _elements(edit, node.inputs[0])):
        raise Declined("its sequence is empty")
    return (edit.stack if edit.argument(node, "new_axis") else edit.concat)(elements, node.attrs["axis"])


@lowering("OptionalGetElement", "OptionalHasElement")
def optional(edit: Rewriter, node: gs.Node) -> Value:
    """What an Optional node was given, or whether it was given anything."""
    if not node.inputs or not node.inputs[0].name:
        return np.array(False)
    source = writer(node.inputs[0])
    if not is_op(source, "Optional"):
        raise Declined("its input does not come from an Optional node")
    given = [each for each in source.inputs if each.name]
    return np.array(bool(given)) if node.op == "OptionalHasElement" else given


def _elements(edit: Rewriter, sequence: gs.Tensor) -> list[Value]:
    edits = []
    while (source := writer(sequence)) is not None and is_op(source, "SequenceInsert", "SequenceErase", "Identity"):
        if source.op != "Identity":
            edits.append(source)
        sequence = source.inputs[0]
    if not is_op(source, "SequenceEmpty", "SequenceConstruct", "SplitToSequence"):
        raise Declined(f'the length of "{sequence.name}" is not known')
    elements = _pieces(edit, source) if source.op == "SplitToSequence" else list(source.inputs)
    for node in reversed(edits):
        count = len(elements)
        if node.op == "SequenceInsert":
            elements.insert(_within(edit.fixed(node, "position", count).item(), count, count), node.inputs[1])
        else:
            del elements[_within(edit.fixed(node, "position", -1).item(), count - 1, count)]
    return elements


def _within(position: int, last: int, count: int) -> int:
    if not -count <= position <= last:
        raise Declined(f"the position {position} lies outside a sequence of {count}")
    return position


def _pieces(edit: Rewriter, node: gs.Node) -> list[Value]:
    x, axis, split = node.inputs[0], edit.argument(node, "axis"), edit.fixed(node, "split")
    if split is None or not split.ndim:
        each = 1 if split is None else int(split)
        count, rest = divmod(edit.size(x, axis), each)
        lengths = [each] * min(count, _LONGEST + 1) + [rest] * bool(rest)
    else:
        lengths = split.tolist()
    if not 0 < len(lengths) <= _LONGEST:
        raise Declined(f"its sequence does not have from 1 to {_LONGEST} elements")
    pieces = edit.shared(node, lambda: edit.add_with_outputs(len(lengths), "Split", x, split=lengths, axis=axis))
    if split is None and not edit.argument(node, "keepdims"):
        return [*edit.shared(pieces[0], lambda: [edit.Squeeze(piece, axis) for piece in pieces])]
    return list(pieces)
