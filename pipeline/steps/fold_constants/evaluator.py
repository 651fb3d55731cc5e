"""Computing constant nodes in onnxruntime, many at a time, so that the results are the ones it would have got."""

from collections.abc import Sequence
from typing import IO

import onnx
from onnx import TensorProto

from pipeline import runtimes
from pipeline.graph.foldable import BATCH_IR_VERSION, BATCH_NODES, compute_by_halves
from pipeline.onnx_io import tensor_refs
from pipeline.onnx_io.weights import current_store, load_weights
from pipeline.runtimes import ort
from pipeline.steps.fold_constants.catalog import Catalog
from pipeline.steps.fold_constants.values import Value, Visit
from pipeline.util.process import ChildDied

_BATCH_BYTES = 32 << 20


class Evaluator:
    def __init__(self, catalog: Catalog, scratch: IO[bytes]) -> None:
        """Large results wait in `scratch`, since most are only a stage on the way to another."""
        self.failed: list[onnx.NodeProto] = []
        self._catalog = catalog
        self._scratch = scratch
        self._queue: list[Visit] = []
        self._held: set[Value] = set()
        self._bytes = 0

    def submit(self, visit: Visit) -> None:
        """Mark the node's outputs as pending. After `flush` each is either a constant or unknown."""
        self._queue.append(visit)
        for value in visit.written:
            value.pending = True
        for value in {*visit.read, *visit.written} - self._held:
            self._held.add(value)
            self._bytes += value.byte_size() or 0
        if self._bytes >= _BATCH_BYTES or len(self._queue) >= BATCH_NODES:
            self.flush()

    def flush(self) -> None:
        queue, self._queue, self._held, self._bytes = self._queue, [], set(), 0
        compute_by_halves(queue, _ready_among, self._compute)

    def copy_into(self, tensor: TensorProto, value: Value, *, load: bool) -> None:
        """Make `tensor` the constant `value`. Large bytes go into it with `load`, and else to the weight store."""
        assert value.tensor is not None
        tensor.CopyFrom(value.tensor)
        if value.parked:
            self._scratch.seek(value.parked[0])
            (tensor_refs.embed if load else current_store().put)(tensor, self._scratch.read(value.parked[1]))

    def _compute(self, visits: list[Visit]) -> bool:
        try:
            results = runtimes.call(ort.compute_constants, self._model(visits).SerializeToString())
        except ChildDied:
            results = None
        if results is not None:
            for value, result in zip((value for visit in visits for value in visit.written), results, strict=True):
                self._keep(value, *result)
        elif len(visits) == 1:
            self.failed.append(visits[0].node)
            _give_up(visits[0])
        return results is not None

    def _model(self, visits: Sequence[Visit]) -> onnx.ModelProto:
        model = self._catalog.empty_model([visit.node for visit in visits])
        model.ir_version = BATCH_IR_VERSION
        graph = model.graph
        names: dict[Value | None, str] = {None: ""}  # the nodes come from scopes whose names may clash
        for visit in visits:
            for value in (*visit.read, *visit.written):
                if value not in names:
                    names[value] = f"v{len(names)}"
                    if value.pending:
                        graph.output.add(name=names[value])
                    else:
                        self.copy_into(graph.initializer.add(), value, load=True)
                        graph.initializer[-1].name = names[value]
            node = graph.node.add()
            node.CopyFrom(visit.node)
            node.ClearField("name")
            node.input[:] = [names[value] for value in visit.inputs]
            node.output[:] = [names[value] for value in visit.outputs]
        load_weights(model)
        return model

    def _keep(self, value: Value, data_type: int, shape: list[int], data: bytes | list[bytes]) -> None:
        tensor = TensorProto(data_type=data_type, dims=shape)
        if isinstance(data, list):
            tensor.string_data.extend(data)
        elif tensor_refs.is_large(tensor):
            value.parked = self._scratch.seek(0, 2), len(data)
            self._scratch.write(data)
        else:
            tensor.raw_data = data
        value.become(tensor).pending = False


def _ready_among(queue: Sequence[Visit]) -> list[Visit]:
    """Those that follow a failure are given up."""
    visits = []
    for visit in queue:
        if all(value.is_constant for value in visit.read):
            visits.append(visit)
        else:
            _give_up(visit)
    return visits


def _give_up(visit: Visit) -> None:
    for value in visit.written:
        value.pending = False
