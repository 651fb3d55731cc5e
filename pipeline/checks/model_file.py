"""One model file of a chain: which of its nodes are random, discrete or unknown, and running it."""

from collections import ChainMap
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from pipeline import runtimes
from pipeline.checks import tolerance
from pipeline.checks.tolerance import RelativeTolerance
from pipeline.graph import dataflow, declared, interface, liveness, names, operators
from pipeline.graph.declared import could_equal
from pipeline.graph.elements import element_name, numpy_type, type_from_string
from pipeline.graph.interface import fed_inputs, shape_of
from pipeline.graph.operators import MEASURING
from pipeline.onnx_io import walk
from pipeline.runtimes import ort

Values = dict[str, Any]
"""Tensors by name. A sequence is a list, a map is a dict, and an absent optional is None."""

_RANDOM_WORDS = [name.encode() for name in (*operators.RANDOM, "Dropout")]


class ModelFile:
    """One model file of a chain. It can be run for any of its tensors, inner ones too."""

    def __init__(self, skeleton: Path, scratch: Path, *, source_sha256: str = "", emitted: Path | None = None) -> None:
        """Edited copies go to `scratch`, beside the skeleton. `emitted` is the complete file to run in its place."""
        self.folder = skeleton.parent
        self._path = (emitted or skeleton).absolute()
        self._scratch = scratch.absolute()
        self.sha256 = source_sha256
        """Empty unless this is the source."""
        self._bytes = skeleton.read_bytes()
        self.model = onnx.ModelProto.FromString(self._bytes)
        self.inputs = {value.name: value for value in fed_inputs(self.model.graph)}
        self.outputs = {value.name: value for value in self.model.graph.output}

    def has(self, name: str) -> bool:
        return name in self.outputs or name in self.inputs or name in self.producers or name in self._weights

    @cached_property
    def producers(self) -> dict[str, onnx.NodeProto]:
        return {name: node for node in self.model.graph.node for name in node.output[:] if name}

    @cached_property
    def _weights(self) -> set[str]:
        return set(walk.weight_names(self.model.graph))

    @cached_property
    def arithmetic(self) -> RelativeTolerance:
        return tolerance.arithmetic(self.model)

    @cached_property
    def varying(self) -> set[str]:
        return varying(self.model.graph)

    @cached_property
    def decisions(self) -> list[onnx.NodeProto]:
        return decisions(self.model, self.varying)

    @cached_property
    def random_nodes(self) -> list[onnx.NodeProto]:
        return random_nodes(self.model) if any(word in self._bytes for word in _RANDOM_WORDS) else []

    @cached_property
    def random(self) -> set[str]:
        return dataflow.downstream(self.model.graph, self.random_nodes)

    @cached_property
    def foreign_nodes(self) -> list[onnx.NodeProto]:
        return foreign_nodes(self.model)

    @cached_property
    def uncomputable(self) -> set[str]:
        """The tensors that cannot be computed without a foreign node."""
        return dataflow.downstream(self.model.graph, self.foreign_nodes)

    @cached_property
    def ends(self) -> list[str]:
        """The last tensors that can be computed: the outputs, or else what goes into the foreign nodes before them."""
        if not self.foreign_nodes:
            return list(self.outputs)
        live = dataflow.upstream(self.model.graph, self.outputs)
        reads = [
            name for node in live if not self.uncomputable.isdisjoint(node.output) for name in dataflow.reads(node)
        ]
        return [name for name in dict.fromkeys([*self.outputs, *reads]) if name not in self.uncomputable]

    def run(self, feeds: Sequence[Values], wanted: Sequence[str]) -> list[Values]:
        """Each feed together with the `wanted` tensors. Raises `Refused` or `ChildDied`."""
        fetched = [name for name in wanted if name in self.outputs or name not in self.inputs]
        if not fetched:
            return [dict(feed) for feed in feeds]
        # A seeded random operator goes on from where the last run left it.
        keep_as = "" if self.random_nodes else self.sha256
        resized = self._is_resized(feeds)
        if not resized and not self.foreign_nodes and all(name in self.outputs for name in fetched):
            results = runtimes.call(ort.run, self._path, feeds, fetched, keep_as)
        else:
            # Only the source is cut down, since a step is to blame for breaking any part of the model.
            model = self._exposing(fetched, prune=bool(self.sha256 or self.foreign_nodes), resized=resized)
            with self._saved(model) as path:
                results = runtimes.call(ort.run, path, feeds, fetched, keep_as and repr((keep_as, fetched, resized)))
        return [feed | result for feed, result in zip(feeds, results, strict=True)]

    def run_pinned(self, feed: Values, pins: Values, wanted: Sequence[str]) -> Values:
        """The `wanted` tensors as their own nodes compute them, while every reader of a tensor in `pins` gets that."""
        model = self._exposing([], prune=False, resized=True)
        fresh = names.FreshNames(model.graph)
        stand_ins = {name: fresh.take(f"{name}_pinned") for name in pins}
        names.redirect_readers(model.graph, stand_ins)
        for name, value in pins.items():
            element = onnx.helper.np_dtype_to_tensor_dtype(value.dtype)
            model.graph.input.append(onnx.helper.make_tensor_value_info(stand_ins[name], element, [None] * value.ndim))
        liveness.expose(model, wanted, prune=True)
        with self._saved(model) as path:
            feed = feed | {stand_ins[name]: value for name, value in pins.items()}
            result: Values = runtimes.call(ort.run, path, [feed], wanted)[0]
        return result

    def element_types(self, tensors: Sequence[str]) -> dict[str, np.dtype[Any]]:
        """The types of those `tensors` that are plain arrays of numbers."""
        with self._saved(self._exposing(tensors, prune=True, resized=True)) as path:
            types: dict[str, str] = runtimes.call(ort.output_types, path)
        dtypes = {name: numpy_type(type_from_string(types[name])) for name in tensors}
        return {
            name: dtype
            for name, dtype in dtypes.items()
            if dtype is not None and dtype.isbuiltin == 1 and dtype.kind in "biuf"
        }

    def _is_resized(self, feeds: Sequence[Values]) -> bool:
        """Whether a later step changed a size that this model declares as fixed."""
        arrays = [(name, value) for feed in feeds for name, value in feed.items() if isinstance(value, np.ndarray)]
        return not all(could_equal(value.shape, shape_of(self.inputs[name])) for name, value in arrays)

    def _exposing(self, wanted: Sequence[str], *, prune: bool, resized: bool) -> onnx.ModelProto:
        model = onnx.ModelProto.FromString(self._bytes)
        if resized:
            for graph in walk.graphs(model.graph):
                for value in (*graph.value_info, *graph.output, *fed_inputs(graph)):
                    declared.forget_sizes(value.type)
        liveness.expose(model, wanted, prune=prune)
        return model

    @contextmanager
    def _saved(self, model: onnx.ModelProto) -> Iterator[Path]:
        try:
            self._scratch.write_bytes(model.SerializeToString())
            yield self._scratch
        finally:
            self._scratch.unlink(missing_ok=True)


def only(values: Mapping[str, Any], wanted: Mapping[str, object]) -> Values:
    return {name: value for name, value in values.items() if name in wanted}


_DISCRETE = {
    *("ArgMax", "ArgMin", "TopK", "NonMaxSuppression", "NonZero", "Unique", "Hardmax", "ThresholdedRelu", "Shrink"),
    *("Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Equal", "Floor", "Ceil", "Round", "Sign", "Mod"),
    *("Binarizer", "LinearClassifier", "SVMClassifier", "TreeEnsemble", "TreeEnsembleClassifier"),
    "TreeEnsembleRegressor",
}
_KNOWN_DOMAINS = ("ai.onnx", "com.microsoft")


def _holding(model: onnx.ModelProto, test: Callable[[onnx.NodeProto], bool]) -> list[onnx.NodeProto]:
    return list(filter(operators.holding(model, test), model.graph.node))


def random_nodes(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    constants = ChainMap(*map(operators.stored_tensors, walk.bodies(model)))

    def is_random(node: onnx.NodeProto) -> bool:
        if node.op_type == "Dropout" and len(node.input) > 2 and node.input[2]:
            training = constants.get(node.input[2], onnx.TensorProto())
            return training.data_type != training.BOOL or bool(numpy_helper.to_array(training).any())
        return node.op_type in operators.RANDOM

    return _holding(model, is_random)


def foreign_nodes(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    """Plug-ins and custom operators."""
    imports = [entry for body in (model, *model.functions) for entry in body.opset_import]  # type: ignore[attr-defined]
    domains = {entry.domain for entry in imports if entry.domain and not entry.domain.startswith(_KNOWN_DOMAINS)}
    return _holding(model, lambda node: node.domain in domains) if domains else []


def varying(graph: onnx.GraphProto) -> set[str]:
    """The tensors that depend on the inputs' values, and not just on their shapes."""
    found = {value.name for value in interface.fed_inputs(graph)}
    for node in graph.node:
        if node.op_type not in MEASURING and not found.isdisjoint(dataflow.reads(node)):
            found.update(node.output)
    return found - {""}


def decisions(model: onnx.ModelProto, among: Collection[str]) -> list[onnx.NodeProto]:
    """The nodes that read one of the tensors `among`, and whose results can jump when that moves by its last bit."""

    def is_discrete(node: onnx.NodeProto) -> bool:
        if node.op_type == "Cast":
            return "float" not in element_name(walk.int_attribute(node, "to"))
        return node.op_type in _DISCRETE

    return [node for node in _holding(model, is_discrete) if any(name in among for name in dataflow.reads(node))]
