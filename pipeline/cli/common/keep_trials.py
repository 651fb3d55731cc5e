"""Building a target with other `keep_nodes`, in the zoo's scratch folder, and measuring the result."""

import contextlib
import heapq
import itertools
import math
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from pipeline.checks.model_file import ModelFile, Values
from pipeline.checks.tolerance import arrays_in
from pipeline.cli.common.keep_search import Layer, Trial
from pipeline.engine.jobs.base import Context
from pipeline.engine.jobs.check import CheckJob
from pipeline.engine.jobs.step import StepJob
from pipeline.graph import inference
from pipeline.graph.index import GraphIndex, Node
from pipeline.graph.quantization.layers import Rules, Selection
from pipeline.graph.selection import choose_nodes
from pipeline.manifest.model import Accuracy, Verify
from pipeline.measure.accuracy import Benchmark, RealHalves, Score
from pipeline.measure.metrics import Outputs
from pipeline.onnx_io import tensor_refs
from pipeline.onnx_io.reader import read_skeleton
from pipeline.onnx_io.weights import weights_in
from pipeline.runtimes import ort
from pipeline.runtimes.session import Session
from pipeline.steps import quantize_weights
from pipeline.steps.quantize import dynamic, static
from pipeline.steps.quantize.calibration import reusing_ranges
from pipeline.store.files import remove
from pipeline.util.text import node_handle
from pipeline.work import step as step_action
from pipeline.work.accuracy import score_stage, users_metric
from pipeline.work.stage import target_model_of, write_stage
from pipeline.work.workspace import zoo_workspace

TUNABLE = ("quantize", "quantize_weights", "to_fp16")

_MOST_FEEDS_SCREENED = 256
_FEEDS_AT_ONCE = 32


class Trials:
    """The judge of a search. The jobs before `check` must be done, with their results in `context`."""

    def __init__(
        self, context: Context, check: CheckJob, tuned: StepJob, accuracy: Accuracy, fixed: Sequence[str], probes: int
    ) -> None:
        """`fixed` are entries that every `keep_nodes` starts with. Harm is measured on `probes` feeds."""
        self.on_trial: Callable[[Trial], None] = lambda trial: None
        self.scores: list[Score] = []
        self._context, self._check, self._tuned, self._accuracy = context, check, tuned, accuracy
        self._fixed, self._probe_count = fixed, probes
        self._folder, self._numbers = zoo_workspace().folder, itertools.count()
        self._ranges: dict[str, float] = {}
        for file in tuned.previous.files(context.result_of(tuned.previous)):
            shutil.copyfile(file, self._folder / Path(file).name)  # onnx refuses weights behind any kind of link
        self._start = self._folder / Path(tuned.previous.output).name
        (source_results := self._folder / "source-results").mkdir()
        chain = check.chain_to_check(context, check.target.verify or Verify())
        self._benchmark = Benchmark(chain, accuracy, users_metric(accuracy), shared=source_results)
        with weights_in(self._folder):
            self.layers = _layers(read_skeleton(self._start), tuned.step.use, {**tuned.step.parameters}, fixed)

    def trial(self, kept: Sequence[Layer]) -> Trial:
        """The accuracy gate, as a build applies it."""
        with self._variant(kept) as (path, narrows):
            target = target_model_of(replace(self._check.artifact(self._context), skeleton=str(path), original=""))
            files = write_stage(target, stage := self._folder / "stage")
            self.scores.append(score := score_stage(self._benchmark, target, stage, _model_file(path)))
            size = sum((stage / name).stat().st_size for name in files)
        self.on_trial(trial := Trial(tuple(kept), score.artifact, score.passed, size, narrows, bool(score.overflow)))
        return trial

    def harm(self, narrowed: Sequence[Layer]) -> float:
        """The relative squared error of the outputs, which unlike a share of right answers shows every small change."""
        feeds, expected = self._probes
        chosen = set(narrowed)
        with self._variant([layer for layer in self.layers if layer not in chosen]) as (path, narrows):
            return float(np.mean(list(map(self._error, expected, _run(path, feeds))))) if narrows else 0

    @cached_property
    def _probes(self) -> tuple[list[Values], list[Outputs]]:
        """The feeds that narrowing harms most, as a rare overflow shows in no others; and their results without it."""
        feeds, order = self._benchmark.feeds(_MOST_FEEDS_SCREENED), itertools.count()
        worst: list[tuple[float, int, Values, Outputs]] = []
        with self._variant(self.layers) as (full, _), self._variant([]) as (narrow, _):
            while chunk := list(itertools.islice(feeds, _FEEDS_AT_ONCE)):
                for feed, right, found in zip(chunk, _run(full, chunk), _run(narrow, chunk), strict=True):
                    worst.append((self._error(right, found), next(order), feed, right))
                worst = heapq.nlargest(self._probe_count, worst, key=lambda entry: entry[:2])
        return [entry[2] for entry in worst], [entry[3] for entry in worst]

    def _error(self, expected: Outputs, actual: Outputs) -> float:
        names = [self._accuracy.output] if self._accuracy.output else expected
        return sum(_squared_error(arrays_in(expected[name]), arrays_in(actual[name])) for name in names)

    @contextlib.contextmanager
    def _variant(self, kept: Sequence[Layer]) -> Iterator[tuple[Path, bool]]:
        """The target's last skeleton with these layers kept, and whether the step had anything left to do."""
        present = set(self._folder.iterdir())
        try:
            changes = {"keep_nodes": [*self._fixed, *(layer.name for layer in kept)], "optional": True}
            with reusing_ranges(self._ranges):
                path, result = self._edit(self._tuned, self._start, self._flaws_before(), changes)
            narrows = bool(result["changed"])
            for job in self._check.steps[self._check.steps.index(self._tuned) + 1 :]:
                # A later step may be there only for what the tuned one writes.
                may_idle = (
                    not narrows and "optional" in self._context.resources.steps[job.step.use].schema["properties"]
                )
                path, result = self._edit(job, path, result["flaws"], {"optional": True} if may_idle else {})
            yield path, narrows
        finally:
            for file in set(self._folder.iterdir()) - present:
                remove(file)

    def _flaws_before(self) -> dict[str, str]:
        flaws: dict[str, str] = self._context.result_of(self._tuned.previous)["flaws"]
        return flaws

    def _edit(
        self, job: StepJob, source: Path, flaws: dict[str, str], changes: Mapping[str, Any]
    ) -> tuple[Path, Mapping[str, Any]]:
        path, request = self._folder / f"trial-{next(self._numbers)}.onnx", job.request(self._context)
        places: dict[str, Any] = {"source": str(source), "output": str(path), "scratch": f"{path}.scratch"}
        request = replace(request, parameters={**request.parameters, **changes}, flaws=flaws, **places)
        return path, step_action.run(request)


def _model_file(path: Path) -> ModelFile:
    return ModelFile(path, f"{path.name}.copy")


def _run(path: Path, feeds: list[Values]) -> Sequence[Outputs]:
    file = _model_file(path)
    if file.has_halves and not file.foreign_nodes:
        return RealHalves(file).run_all(feeds)
    with Session(partial(ort.Deployed, path.absolute())) as session:
        return session.run_all(feeds)


def _squared_error(expected: Sequence[Any], actual: Sequence[Any]) -> float:
    """Relative to the expected values. Results of another shape count as wholly wrong."""
    if [array.shape for array in expected] != [array.shape for array in actual]:
        return 1
    error = size = 0.0
    for right, found in zip(expected, actual, strict=True):
        if right.dtype.kind in "OUSbiu":  # classes and indices are right or wrong
            error, size = error + np.count_nonzero(right != found), size + right.size
        else:
            counted = np.abs(right := right.astype(np.float64)) < 1e30  # a mask's "infinity" has no error to speak of
            error += float(np.square(found.astype(np.float64)[counted] - right[counted]).sum())
            size += float(np.square(right[counted]).sum())
    return math.inf if math.isnan(error) else error / size if size else float(error > 0)


def _layers(model: onnx.ModelProto, use: str, parameters: Mapping[str, Any], fixed: Sequence[str]) -> list[Layer]:
    """What the step narrows, in the order of the graph. A weight that several nodes share is one layer."""
    is_kept = choose_nodes(model, fixed)
    if use == "to_fp16":
        index = GraphIndex(model, typed=inference.infer_shapes(model))
        nodes = (node for root in (index.main, *index.called_functions) for node in root.all_nodes())
        narrowed = (node for node in nodes if _has_floats(node) and node.op_type not in parameters["keep_ops"])
        found = [(node, _weight_bytes(node)) for node in narrowed if not is_kept(node.proto)]
    else:
        weights = Selection(model, _rules(use, parameters), is_kept).weights
        found = [(weight.layers[0].node, tensor_refs.byte_size(weight.stored)) for weight in weights]
    layers: dict[str, Layer] = {}
    for node, size in found:
        name = node_handle(node.proto.name, node.proto.output)
        layers[name] = Layer(name, node.op_type, size + (layers[name].weight_bytes if name in layers else 0))
    return list(layers.values())


def _rules(use: str, parameters: Mapping[str, Any]) -> Rules:
    if use == "quantize_weights":
        return quantize_weights.RULES
    return static.RULES if parameters.get("calibration") else dynamic.RULES


def _has_floats(node: Node) -> bool:
    """Whether it computes in FP32, as far as is known. A constant, a branch or a call only follows other nodes."""
    if node.op_type in ("Constant", "Shape", "Size") or node.subgraphs or node.function:
        return False
    types = {tensor.element_type for tensor in (*node.inputs, *node.outputs) if tensor}
    return not types.isdisjoint((onnx.TensorProto.FLOAT, onnx.TensorProto.UNDEFINED))


def _weight_bytes(node: Node) -> int:
    constants = (constant for tensor in node.inputs if (constant := tensor.constant) is not None)
    return sum(tensor_refs.byte_size(each) for each in constants if each.data_type == onnx.TensorProto.FLOAT)
