"""The rule for RNN, GRU and LSTM."""

import numpy as np
import onnx_graphsurgeon as gs

from pipeline.errors import Declined
from pipeline.graph.surgeon.lowering import Rewriter, Value, lowering

_MOST_STEPS = 512
_DEFAULT_ACTIVATIONS = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}
_PLAIN_ACTIVATIONS = ("Relu", "Tanh", "Sigmoid", "Softsign", "Softplus")


@lowering("RNN", "GRU", "LSTM")
def unroll_cell(edit: Rewriter, node: gs.Node) -> list[Value]:
    """The cell's equations, written out for each step of a sequence whose length is fixed."""
    batch_first, direction = edit.argument(node, "layout"), edit.argument(node, "direction")
    x = edit.transpose(node.inputs[0], [1, 0, 2]) if batch_first else node.inputs[0]
    if not 0 < (steps := edit.size(x, 0)) <= _MOST_STEPS:
        raise Declined(f"it does not have from 1 to {_MOST_STEPS} steps")
    if (lengths := edit.fixed(node, "sequence_lens")) is not None and (lengths != steps).any():
        raise Declined("its sequences differ in length")
    outputs, finals = [], []
    for index in range(2 if direction == "bidirectional" else 1):
        cell = _Cell(edit, node, index, x)
        state, hidden = cell.initial_state(), {}
        for time in reversed(range(steps)) if index or direction == "reverse" else range(steps):
            state = cell.step(time, state)
            hidden[time] = state[0]
        outputs.append(edit.stack([hidden[time] for time in range(steps)], 1 if batch_first else 0))
        finals.append(state)
    last = [edit.stack(states, 1 if batch_first else 0) for states in zip(*finals, strict=True)]
    return [edit.stack(outputs, 2 if batch_first else 1), *last]


class _Cell:
    """One direction of the node."""

    def __init__(self, edit: Rewriter, node: gs.Node, index: int, x: Value) -> None:
        self._edit, self._node, self._index, self._x = edit, node, index, x
        self._size = edit.size(node.inputs[2], 2)
        defaults = _DEFAULT_ACTIVATIONS[node.op]
        self._activations = node.attrs.get("activations", defaults * 2)[index * len(defaults) :]
        if not set(self._activations) <= set(_PLAIN_ACTIVATIONS) or node.attrs.get("input_forget"):
            raise Declined("it has an activation with parameters, or couples its gates")
        self._recurrence = edit.transpose(self._own("R"), [1, 0])
        self._inputs, self._bias = edit.MatMul(x, edit.transpose(self._own("W"), [1, 0])), None
        if (biases := self._own("B")) is not None:
            input_bias, self._bias = self._split(biases, 2)
            self._inputs = edit.Add(self._inputs, input_bias)

    def initial_state(self) -> list[Value]:
        axis = 1 if self._edit.argument(self._node, "layout") else 0
        given = [self._own(name, axis) for name in ("initial_h", "initial_c")[: 1 + (self._node.op == "LSTM")]]
        zeros = self._edit.like(self._x, np.zeros((1, self._size)))
        return [zeros if state is None else state for state in given]

    def step(self, time: int, state: list[Value]) -> list[Value]:
        edit = self._edit
        given, carried = edit.Gather(self._inputs, time), edit.MatMul(state[0], self._recurrence)
        carried = carried if self._bias is None else edit.Add(carried, self._bias)
        if self._node.op == "GRU":
            return [self._gru(given, carried, state[0])]
        total = edit.Add(given, carried)
        return self._lstm(total, state[1]) if self._node.op == "LSTM" else [self._activate(0, total)]

    def _gru(self, given: Value, carried: Value, hidden: Value) -> Value:
        edit = self._edit
        (given_z, given_r, given_h), (carried_z, carried_r, carried_h) = self._split(given, 3), self._split(carried, 3)
        z, r = self._activate(0, edit.Add(given_z, carried_z)), self._activate(0, edit.Add(given_r, carried_r))
        if edit.argument(self._node, "linear_before_reset"):
            reset = edit.Mul(r, carried_h)
        else:
            reset = edit.MatMul(edit.Mul(r, hidden), self._split(self._recurrence, 3)[2])
            reset = reset if self._bias is None else edit.Add(reset, self._split(self._bias, 3)[2])
        candidate = self._activate(1, edit.Add(given_h, reset))
        return edit.Add(edit.Mul(edit.Sub(1, z), candidate), edit.Mul(z, hidden))

    def _lstm(self, total: Value, cell: Value) -> list[Value]:
        edit, peepholes = self._edit, self._own("P")

        def gate(value: Value, position: int, seen: Value) -> Value:
            if peepholes is not None:
                value = edit.Add(value, edit.Mul(self._split(peepholes, 3)[position], seen))
            return self._activate(0, value)

        i, o, f, c = self._split(total, 4)
        cell = edit.Add(edit.Mul(gate(f, 2, cell), cell), edit.Mul(gate(i, 0, cell), self._activate(1, c)))
        return [edit.Mul(gate(o, 1, cell), edit.add(self._activations[2], cell)), cell]

    def _own(self, name: str, axis: int = 0) -> Value:
        """This direction's part of an input, or None if that is omitted."""
        if (tensor := self._edit.argument(self._node, name)) is None:
            return None
        values = self._edit.constant(tensor)
        return self._edit.Gather(tensor, self._index, axis=axis) if values is None else values.take(self._index, axis)

    def _split(self, value: Value, count: int) -> list[Value]:
        if isinstance(value, np.ndarray):
            return list(np.split(value, count, -1))
        return list(self._edit.add_with_outputs(count, "Split", value, axis=-1))

    def _activate(self, which: int, value: Value) -> Value:
        if (limit := self._node.attrs.get("clip")) is not None:
            value = self._edit.Clip(value, -limit, limit)
        return self._edit.add(self._activations[which], value)
