"""Computing constant nodes in onnxruntime, in batches. The results are those that it would compute at run time."""

from collections.abc import Sequence
from typing import IO

import onnx
from onnx import TensorProto

from pipeline import runtimes
from pipeline.graph.folding.opset import Opset
from pipeline.graph.folding.values import NodeState, Value
from pipeline.onnx_io import tensor_refs
from pipeline.onnx_io.weights import current_store, load_weights
from pipeline.runtimes import ort
from pipeline.util.process import ChildDied

_BATCH_BYTES = 32 << 20
_BATCH_NODES = 500
_BATCH_IR_VERSION = 10  # the first with every feature of functions


class Evaluator:
    def __init__(self, opset: Opset, scratch: IO[bytes]) -> None:
        """Large results wait in `scratch`, since most are only a stage on the way to another."""
        self.failed: list[onnx.NodeProto] = []
        self._opset = opset
        self._scratch = scratch
        self._queue: list[NodeState] = []
        self._held: set[Value] = set()
        self._bytes = 0

    def submit(self, state: NodeState) -> None:
        """Mark the node's outputs as pending. After `flush` each is either a constant or unknown."""
        self._queue.append(state)
        for value in state.written:
            value.pending = True
        for value in {*state.read, *state.written} - self._held:
            self._held.add(value)
            self._bytes += value.byte_size() or 0
        if self._bytes >= _BATCH_BYTES or len(self._queue) >= _BATCH_NODES:
            self.flush()

    def flush(self) -> None:
        queue, self._queue, self._held, self._bytes = self._queue, [], set(), 0
        self._bisect(queue)

    def copy_into(self, tensor: TensorProto, value: Value, *, load: bool) -> None:
        """Make `tensor` the constant `value`. Large bytes go into it with `load`, and else to the weight store."""
        assert value.tensor is not None
        tensor.CopyFrom(value.tensor)
        if value.spilled:
            self._scratch.seek(value.spilled[0])
            (tensor_refs.embed if load else current_store().put)(tensor, self._scratch.read(value.spilled[1]))

    def _bisect(self, queue: Sequence[NodeState]) -> None:
        """Compute a batch. A failure is narrowed down to one node, so that the others are still folded."""
        states = _ready_among(queue)
        if states and not self._compute(states) and len(states) > 1:
            self._bisect(states[: len(states) // 2])
            self._bisect(states[len(states) // 2 :])

    def _compute(self, states: list[NodeState]) -> bool:
        try:
            results = runtimes.call(ort.compute_constants, self._model(states).SerializeToString())
        except ChildDied:
            results = None
        if results is not None:
            for value, result in zip((value for state in states for value in state.written), results, strict=True):
                self._keep(value, *result)
        elif len(states) == 1:
            self.failed.append(states[0].node)
            _give_up(states[0])
        return results is not None

    def _model(self, states: Sequence[NodeState]) -> onnx.ModelProto:
        model = self._opset.empty_model([state.node for state in states])
        model.ir_version = _BATCH_IR_VERSION
        graph = model.graph
        names: dict[Value | None, str] = {None: ""}  # the nodes come from scopes whose names may clash
        for state in states:
            for value in (*state.read, *state.written):
                if value not in names:
                    names[value] = f"v{len(names)}"
                    if value.pending:
                        graph.output.add(name=names[value])
                    else:
                        self.copy_into(graph.initializer.add(), value, load=True)
                        graph.initializer[-1].name = names[value]
            node = graph.node.add()
            node.CopyFrom(state.node)
            node.ClearField("name")
            node.input[:] = [names[value] for value in state.inputs]
            node.output[:] = [names[value] for value in state.outputs]
        load_weights(model)
        return model

    def _keep(self, value: Value, data_type: int, shape: list[int], data: bytes | list[bytes]) -> None:
        tensor = TensorProto(data_type=data_type, dims=shape)
        if isinstance(data, list):
            tensor.string_data.extend(data)
        elif tensor_refs.is_large(tensor):
            value.spilled = self._scratch.seek(0, 2), len(data)
            self._scratch.write(data)
        else:
            tensor.raw_data = data
        value.set_tensor(tensor).pending = False


def _ready_among(queue: Sequence[NodeState]) -> list[NodeState]:
    """The nodes whose inputs are still constant. Those that read a failed node's output are given up."""
    states = []
    for state in queue:
        if all(value.is_constant for value in state.read):
            states.append(state)
        else:
            _give_up(state)
    return states


def _give_up(state: NodeState) -> None:
    for value in state.written:
        value.pending = False
