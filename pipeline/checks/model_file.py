"""One model file of a chain: what its nodes are like, and running it for any of its tensors."""

import itertools
import pickle
import uuid
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from pipeline.api import Tensors, TensorSpec
from pipeline.checks import half_precision, random_draws, tolerance
from pipeline.checks.instrument import inlined
from pipeline.checks.shapes import shapes_of
from pipeline.checks.tolerance import RelativeTolerance
from pipeline.graph import dataflow, declared, liveness, names, operators
from pipeline.graph.builder import DEFAULT_OPSET
from pipeline.graph.declared import could_equal
from pipeline.graph.elements import dtype_of, element_name, numpy_type, type_from_string
from pipeline.graph.fields import keep_only
from pipeline.graph.interface import fed_inputs, shape_of
from pipeline.graph.op_groups import COMPARING, MEASURING, RANDOM
from pipeline.onnx_io import tensor_refs, walk
from pipeline.onnx_io.reader import read_model
from pipeline.runtimes import ort
from pipeline.runtimes.refusal import Refused
from pipeline.runtimes.session import Session
from pipeline.store.digest import hash_bytes
from pipeline.util.process import ChildDied

Values = Tensors

_RANDOM_WORDS = [name.encode() for name in (*RANDOM, "Dropout")]
# Wider integers may be indices or sizes.
_BLANKED: dict[int, str] = {
    onnx.helper.np_dtype_to_tensor_dtype(np.dtype(name)): name
    for name in ("float64", "float32", "float16", "int8", "uint8")
}
_DISCRETE = COMPARING | {
    *("ArgMax", "ArgMin", "TopK", "NonMaxSuppression", "NonZero", "Unique", "Hardmax", "ThresholdedRelu", "Shrink"),
    *("Floor", "Ceil", "Round", "Sign", "Mod"),
    *("Binarizer", "LinearClassifier", "SVMClassifier", "TreeEnsemble", "TreeEnsembleClassifier"),
    *("TreeEnsembleRegressor", "Bernoulli", "Multinomial"),
}
_KNOWN_DOMAINS = ("ai.onnx", "com.microsoft")


class ModelFile:
    """One model file of a chain. It runs with real FP16 and BF16 rounding, and with fixed random draws."""

    def __init__(self, skeleton: Path, scratch: str, *, source_sha256: str = "", emitted: Path | None = None) -> None:
        """`emitted` is the complete file to run in the skeleton's place. Edited copies go beside it, as `scratch`."""
        self.folder = skeleton.parent
        self.path = (emitted or skeleton).absolute()
        self.is_emitted = emitted is not None
        self._scratch = self.path.with_name(scratch)
        self.sha256 = source_sha256
        """Empty unless this is the source."""
        self.prunable = bool(source_sha256)
        """Whether a run may leave out what it does not need. A step is to blame for breaking any part of a model."""
        self.streams: dict[str, int] = {}
        """The seed of each random node's draws, by its first output."""
        self._session_key = source_sha256 or uuid.uuid4().hex
        self._bytes = skeleton.read_bytes()
        self.model = onnx.ModelProto.FromString(self._bytes)
        self.inputs = {value.name: value for value in fed_inputs(self.model.graph)}
        self.input_shapes = {name: shape_of(value) for name, value in self.inputs.items()}
        self.input_axes = [axis for shape in self.input_shapes.values() for axis in shape or ()]
        self.outputs = {value.name: value for value in self.model.graph.output}
        self._last_copy: tuple[str, bytes] = "", b""

    def has(self, name: str) -> bool:
        return name in self.outputs or name in self.inputs or name in self.producers or name in self._weights

    @cached_property
    def producers(self) -> dict[str, onnx.NodeProto]:
        return {name: node for node in self.model.graph.node for name in node.output[:] if name}

    @cached_property
    def inlined(self) -> onnx.ModelProto:
        """To be read only: without functions it is `model` itself."""
        return inlined(self.model)

    @cached_property
    def _weights(self) -> set[str]:
        return set(walk.weight_names(self.model.graph))

    @cached_property
    def arithmetic(self) -> RelativeTolerance:
        return tolerance.arithmetic(self.model)

    @cached_property
    def float_arithmetic(self) -> RelativeTolerance:
        return tolerance.float_arithmetic(self.model)

    @cached_property
    def is_quantized(self) -> bool:
        return self.arithmetic == tolerance.INT8 or tolerance.has_quantized_weights(self.model)

    @cached_property
    def varying(self) -> set[str]:
        """The tensors that depend on random draws or on the inputs' values, and not just on their shapes."""
        found = set(self.inputs)
        for node in self.model.graph.node:
            reads_values = node.op_type not in MEASURING and not found.isdisjoint(dataflow.reads(node))
            if reads_values or node.op_type in RANDOM:
                found.update(node.output)
        return found - {""}

    @cached_property
    def decisions(self) -> list[onnx.NodeProto]:
        """The nodes that read a varying tensor, and whose results can jump when that moves by its last bit."""
        return [node for node in self._holding(_is_discrete) if not self.varying.isdisjoint(dataflow.reads(node))]

    @cached_property
    def random_outputs(self) -> list[str]:
        """The first output of each random node, wherever that is."""
        if not any(word in self._bytes for word in _RANDOM_WORDS):
            return []
        return [node.output[0] for node in random_draws.random_nodes(self.inlined)]

    @cached_property
    def _repeats_names(self) -> bool:
        """onnxruntime refuses that, though names compute nothing. A source with this flaw is run without them."""
        return bool(self.sha256) and names.repeats_node_names(self.model)

    @cached_property
    def has_halves(self) -> bool:
        return half_precision.has_halves(self.model)

    @property
    def half_types(self) -> dict[str, np.dtype[Any]]:
        """The tensors of the main graph that are FP16 or BF16."""
        return self._runnable[1] if self.has_halves else {}

    @cached_property
    def foreign_nodes(self) -> list[onnx.NodeProto]:
        """Plug-ins and custom operators."""
        imports = itertools.chain(self.model.opset_import, *(each.opset_import for each in self.model.functions))
        domains = {entry.domain for entry in imports if entry.domain and not entry.domain.startswith(_KNOWN_DOMAINS)}
        return self._holding(lambda node: node.domain in domains) if domains else []

    def _holding(self, test: Callable[[onnx.NodeProto], bool]) -> list[onnx.NodeProto]:
        return list(filter(operators.holding(self.model, test), self.model.graph.node))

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

    def run(self, feeds: Sequence[Values], wanted: Sequence[str], *, keep: bool = False) -> list[Values]:
        """Each feed together with the `wanted` tensors. Raises `Refused` or `ChildDied`.

        With `keep` the model stays loaded for the next call, as the source always does.
        """
        fetched = [name for name in wanted if name in self.outputs or name not in self.inputs]
        if not fetched:
            return [dict(feed) for feed in feeds]
        resized = self._is_resized(feeds)
        as_it_is = not (resized or self.foreign_nodes or self.has_halves or self.random_outputs or self._repeats_names)
        key = self._session_key if keep or self.sha256 else ""
        if (
            as_it_is
            and self.outputs.keys() >= set(fetched)
            and not (self.prunable and len(fetched) < len(self.outputs))
        ):
            results = _fetch(self.path, feeds, fetched, key)
        else:
            form = repr((fetched, resized, self.prunable))
            if self._last_copy[0] != form:
                copy = self._copy(resized=resized)
                liveness.expose(copy, fetched, prune=self.prunable or bool(self.foreign_nodes))
                self._last_copy = form, copy.SerializeToString()
            results = self._run_copy(self._last_copy[1], feeds, fetched, key and key + form)
        return [feed | result for feed, result in zip(feeds, results, strict=True)]

    def dry_run_failure(self, feed: Values | None = None) -> Refused | ChildDied | None:
        """Run the file with zeros for its large weights, which tries its sizes and takes no memory.

        Without a feed it is only loaded.
        """
        try:
            with Session(partial(ort.Unoptimized, self.path, _blanks(self.model))) as session:
                if feed is not None:
                    session.call(ort.Unoptimized.dry_run, feed)
        except (Refused, ChildDied) as failure:
            return failure
        return None

    def shapes(
        self, feeds: Sequence[Values], wanted: Sequence[str], *, dry: bool = False
    ) -> list[dict[str, tuple[int, ...]]]:
        """For each feed, the shapes that these tensors really have; if `dry`, in a dry run. Raises as `run`."""
        if not wanted:
            return [{} for _ in feeds]
        model = self._copy(resized=True)
        if not walk.opset(model):
            model.opset_import.add(domain="", version=DEFAULT_OPSET)
        fresh = names.FreshNames(model.graph)
        probes = {name: fresh.take(f"{name}_shape") for name in wanted}
        model.graph.node.extend(onnx.helper.make_node("Shape", [name], [probe]) for name, probe in probes.items())
        liveness.expose(model, probes.values(), prune=True)
        with (
            self._saved(model.SerializeToString()) as path,
            Session(partial(ort.Unoptimized, path, _blanks(model) if dry else {})) as session,
        ):
            results = session.call(ort.Unoptimized.fetch, list(map(self._as_fed, feeds)), list(probes.values()))
        return [{name: tuple(each[probe].tolist()) for name, probe in probes.items()} for each in results]

    def run_pinned(self, feed: Values, pins: Values, wanted: Sequence[str]) -> Values:
        """The `wanted` tensors as their own nodes compute them, while every reader of a tensor in `pins` gets that.

        `feed` may lack the inputs that the pins make needless.
        """
        model, stand_ins = self._with_pins(pins, wanted)
        needless = self.inputs.keys() - feed.keys() - liveness.live_names(model)
        keep_only(model.graph.input, lambda value: value.name not in needless)
        feed = feed | {stand_ins[name]: value for name, value in pins.items()}
        return self._run_copy(model.SerializeToString(), [feed], wanted)[0]

    @contextmanager
    def pinned(
        self, pins: Values, wanted: Sequence[str], edit: Callable[[onnx.ModelProto], None]
    ) -> Iterator[Callable[[Sequence[Values]], list[Values | str]]]:
        """As `run_pinned` for many runs of a copy that `edit` has changed. Each takes the inputs and pins by name.

        A run that onnxruntime refuses gives the reason in place of its results.
        """
        model, stand_ins = self._with_pins(pins, wanted)
        edit(model)
        liveness.remove_dead(model)
        live = liveness.live_names(model)
        fed = {name: name for name in self.inputs} | {stand_in: name for name, stand_in in stand_ins.items()}
        keep_only(model.graph.input, lambda value: value.name in live or value.name not in fed)

        def run(samples: Sequence[Values]) -> list[Values | str]:
            feeds = [self._as_fed({name: each[key] for name, key in fed.items() if name in live}) for each in samples]
            results = session.call(_try_each, feeds)
            return [each if isinstance(each, str) else self._in_true_types(each) for each in results]

        with ExitStack() as stack:
            with self._saved(model.SerializeToString()) as path:  # the next file's copy takes the same name
                session = stack.enter_context(Session(partial(ort.Unoptimized, path)))
            yield run

    def _with_pins(self, pins: Values, wanted: Sequence[str]) -> tuple[onnx.ModelProto, dict[str, str]]:
        """A copy that computes only `wanted`, and the new input that stands in for each pinned tensor."""
        model = self._copy(resized=True)
        fresh = names.FreshNames(model.graph)
        stand_ins = {name: fresh.take(f"{name}_pinned") for name in pins}
        names.redirect_readers(model.graph, stand_ins)
        for name, value in self._as_fed(pins).items():
            element = onnx.helper.np_dtype_to_tensor_dtype(value.dtype)
            model.graph.input.append(onnx.helper.make_tensor_value_info(stand_ins[name], element, [None] * value.ndim))
        liveness.expose(model, wanted, prune=True)
        return model, stand_ins

    def run_unrounded(self, feeds: Sequence[Values]) -> list[Values]:
        """The outputs as onnxruntime computes them when it is left to skip FP16 roundings."""
        with self._saved(self.with_fixed_draws().SerializeToString(), self.folder) as path:
            return _fetch(path, feeds)

    def require_loadable(self) -> None:
        """Raise `Refused` if onnxruntime finds fault with the file itself, where `run` loads only a copy."""
        try:
            if (self.has_halves or self.random_outputs) and not self.foreign_nodes:
                _output_types(self.path)
        except Refused as refusal:
            if not refusal.lacks_operator:
                raise

    def load_failure(self) -> Refused | ChildDied | None:
        try:
            self.element_types(self.ends)
        except (Refused, ChildDied) as failure:
            return failure
        return None

    def with_fixed_draws(self) -> onnx.ModelProto:
        """A copy of the skeleton whose results depend on its inputs alone."""
        return random_draws.fix_draws(self.inlined, self.streams) if self.random_outputs else deepcopy(self.model)

    def element_types(self, tensors: Sequence[str]) -> dict[str, np.dtype[Any]]:
        """The types of those `tensors` that are plain arrays of numbers."""
        model = self._copy(resized=True)
        liveness.expose(model, tensors, prune=True)
        with self._saved(model.SerializeToString()) as path:
            types = _output_types(path)
        dtypes = {name: numpy_type(type_from_string(types[name])) for name in tensors}
        return {
            name: self.half_types.get(name, dtype)
            for name, dtype in dtypes.items()
            if dtype is not None and dtype.isbuiltin == 1 and dtype.kind in "biuf"
        }

    def _is_resized(self, feeds: Sequence[Values]) -> bool:
        """Whether a later step changed a size that this model declares as fixed."""
        shapes = (each for feed in feeds for each in shapes_of(feed).items())
        return not all(could_equal(shape, self.input_shapes[name]) for name, shape in shapes)

    @cached_property
    def _runnable(self) -> tuple[bytes, dict[str, np.dtype[Any]]]:
        """The model that stands in for this one in a run, and the true types of the tensors that it widens."""
        model = read_model(self.path, name="the artifact") if self.is_emitted else self.model
        if self._repeats_names:
            model = deepcopy(model)
            for node in walk.nodes(model):
                node.ClearField("name")
        if self.random_outputs:
            model = random_draws.fix_draws(inlined(model), self.streams)
        model, types = half_precision.emulate_halves(inlined(model)) if self.has_halves else (model, {})
        return model.SerializeToString(), types

    def _copy(self, *, resized: bool) -> onnx.ModelProto:
        model = onnx.ModelProto.FromString(self._runnable[0])
        if resized:
            for graph in walk.graphs(model.graph):
                for value in (*graph.value_info, *graph.output, *fed_inputs(graph)):
                    declared.forget_sizes(value.type)
        return model

    def _as_fed(self, feed: Values) -> Values:
        return {name: half_precision.widened(value) for name, value in feed.items()} if self.has_halves else feed

    def _run_copy(self, model: bytes, feeds: Sequence[Values], wanted: Sequence[str], key: str = "") -> list[Values]:
        with self._saved(model) as path:
            results = _fetch(path, list(map(self._as_fed, feeds)), wanted, key)
        return list(map(self._in_true_types, results))

    def _in_true_types(self, results: Values) -> Values:
        return {name: half_precision.narrowed(value, self.half_types.get(name)) for name, value in results.items()}

    @contextmanager
    def _saved(self, model: bytes, folder: Path | None = None) -> Iterator[Path]:
        path = folder.absolute() / self._scratch.name if folder else self._scratch
        try:
            path.write_bytes(model)
            yield path
        finally:
            path.unlink(missing_ok=True)


def _blanks(model: onnx.ModelProto) -> ort.Blanks:
    return {
        tensor.name: (dtype, tuple(tensor.dims))
        for tensor in model.graph.initializer
        if tensor_refs.is_lazy(tensor) and (dtype := _BLANKED.get(tensor.data_type))
    }


def _fetch(path: Path, feeds: Sequence[Values], outputs: Sequence[str] = (), keep_as: str = "") -> list[Values]:
    with Session(partial(ort.Unoptimized, path), keep_as=keep_as) as session:
        return session.call(ort.Unoptimized.fetch, feeds, outputs)


def _try_each(model: ort.Unoptimized, feeds: Sequence[Values]) -> list[Values | str]:
    results: list[Values | str] = []
    for feed in feeds:
        try:
            results.append(model.run(feed))
        except Refused as refusal:
            results.append(refusal.details[0])
    return results


def _output_types(path: Path) -> dict[str, str]:
    with Session(partial(ort.Unoptimized, path)) as session:
        return session.call(ort.Unoptimized.output_types)


def lacks_operator(failure: Refused | ChildDied) -> bool:
    return isinstance(failure, Refused) and failure.lacks_operator


def details_of(failure: Refused | ChildDied) -> list[str]:
    return failure.details if isinstance(failure, Refused) else [str(failure)]


def fingerprint(feed: Values) -> str:
    """Equal for feeds with the same names and values."""
    plain = {name: value.copy() if isinstance(value, np.ndarray) else value for name, value in sorted(feed.items())}
    return hash_bytes(b"".join(pickle.dumps(item) for item in plain.items()))


def specs(values: Mapping[str, onnx.ValueInfoProto]) -> dict[str, TensorSpec]:
    return {name: TensorSpec(dtype_of(value), shape_of(value)) for name, value in values.items()}


def only(values: Mapping[str, Any], wanted: Collection[str]) -> Values:
    return {name: value for name, value in values.items() if name in wanted}


def _is_discrete(node: onnx.NodeProto) -> bool:
    if node.op_type == "Cast":
        return "float" not in element_name(walk.int_attribute(node, "to"))
    return node.op_type in _DISCRETE
