"""What the backends share whose files an NPU's compiler writes: where each node ended up, and the record of that.

These compilers report success on a model that stays on the CPU, so the placement is read from what they wrote.
"""

import json
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from pipeline import runtimes
from pipeline.backends import converters, loading, runner
from pipeline.backends.base import LoadResult, TargetModel
from pipeline.backends.cures import REPLACE
from pipeline.backends.findings import Review, Violation
from pipeline.backends.narrowing import Narrowing
from pipeline.checks.trial import Trial
from pipeline.errors import BuildError
from pipeline.graph import liveness, names
from pipeline.graph.op_groups import REORDERING
from pipeline.onnx_io import walk
from pipeline.onnx_io.writer import write_model
from pipeline.runtimes import ort, programs
from pipeline.runtimes.environment import LOG, Environment
from pipeline.runtimes.refusal import BrokenByCompiler, Refused
from pipeline.util.process import Arguments, Result

CPU_FALLBACK, MIXED_SCALES = "cpu-fallback", "mixed-scales"
RULE_NAMES = (*converters.RULE_NAMES, "static-shape", CPU_FALLBACK, MIXED_SCALES)
REPORT = "compiler.json"

_MARK = re.compile(r"zoomakenode\d+x")
_MOST_SPREAD = 32  # the smaller part then has fewer than 8 of the 256 codes


class Marked:
    """A copy of a target, whose nodes and inner tensors have names that a tool passes on."""

    def __init__(self, target: TargetModel) -> None:
        model = deepcopy(target.model)
        self.target = replace(target, model=model, original=None)
        self.nodes = {f"zoomakenode{at}x": node for at, node in enumerate(target.model.graph.node)}
        """The target's own, by their marks."""
        outputs, renamed = {value.name for value in model.graph.output}, dict[str, str]()
        for mark, node in zip(self.nodes, model.graph.node, strict=True):
            node.name = mark
            renamed |= {name: f"{mark}{at}" for at, name in enumerate(node.output) if name and name not in outputs}
        names.rename_tensors(model.graph, renamed)

    def named_in(self, text: str) -> list[onnx.NodeProto]:
        return [self.nodes[mark] for mark in dict.fromkeys(_MARK.findall(text)) if mark in self.nodes]

    def origins(self, name: str, renamed: Mapping[str, str] = {}) -> list[onnx.NodeProto]:
        """The nodes that a tool named something after: by their marks, or else by an output, which has none.

        `renamed` has the tool's own names for the outputs.
        """
        outputs = {value.name for value in self.target.model.graph.output}
        writers = {renamed.get(x, x): node for node in self.nodes.values() for x in node.output if x in outputs}
        longest = sorted(filter(name.startswith, writers), key=len)[-1:]
        return self.named_in(name) or [writers[each] for each in longest]

    def in_own_names(self, text: str) -> str:
        return _MARK.sub(lambda mark: f"<{walk.label(self.nodes[mark[0]])}>", text)


def apply_rules(
    target: TargetModel, review: Review, compiler: str, leaving: Collection[str], unheeded: Sequence[str] = ()
) -> None:
    """`leaving` are operators that were seen to leave the NPU. `lower` rewrites them, and the compiler decides."""
    converters.require_heeded(target, ["quantize"], unheeded)
    if any(asked.parameters["calibration"] is None for asked in target.narrowing):
        raise BuildError("an NPU computes in INT8 only with fixed ranges", fix="give quantize a calibration")
    converters.check_convertible(target, review, compiler)
    if CPU_FALLBACK not in target.allow:
        nodes = (node for node in walk.nodes(target.model) if node.op_type not in target.allow)
        review.unlikely += [walk.label(node) for node in nodes if node.op_type in leaving]


def require_method(target: TargetModel, methods: Sequence[str]) -> None:
    for asked in target.narrowing:
        if (method := asked.parameters["method"]) not in methods:
            what = f'the quantizer of {target.backend} has no method "{method}"'
            raise BuildError(what, fix=f"use {' or '.join(methods)}")


def leaving_npu(message: str, nodes: Iterable[onnx.NodeProto], cure: str = REPLACE) -> list[Violation]:
    """One for each operator. `message` has a "{}" where that goes."""
    labels: dict[str, dict[str, None]] = {}
    for node in nodes:
        labels.setdefault(node.op_type, {})[walk.label(node)] = None
    return [
        Violation(CPU_FALLBACK, message.replace("{}", operator), cure, tuple(found), operator=operator)
        for operator, found in labels.items()
    ]


def require_allowed(target: TargetModel, found: Sequence[Violation], said: Sequence[str] = ()) -> list[Violation]:
    """Raise, unless `allow` accepts them all. `said` are the compiler's own words."""
    review = Review(target.backend, list(found)).accepting({name.rpartition(".")[2] for name in target.allow})
    require_unbroken(review, said)
    return review.allowed


def require_unbroken(review: Review, said: Sequence[str] = (), fix: str = "") -> None:
    if error := review.error():
        refusal = BrokenByCompiler(error.what, details=[*error.details, *said], fix=fix or error.fix)
        refusal.facts |= error.facts
        raise refusal


def require_one_scale(target: TargetModel, asked: Narrowing, scratch: Path) -> list[Violation]:
    """An INT8 output has one scale. Beside boxes in pixels all scores become 0, and a cosine does not show that."""
    graph, joins = target.model.graph, []
    writers = {name: node for node in graph.node for name in node.output}
    for value in converters.unique_outputs(graph):
        node = writers.get(value.name)
        while node and node.op_type in REORDERING:
            node = writers.get(node.input[0])
        if node and node.op_type == "Concat" and value.type.tensor_type.elem_type == onnx.TensorProto.FLOAT:
            joins.append(node)
    peaks = _peaks(target, asked, [name for node in joins for name in node.input if name in writers], scratch)
    found = []
    for node in joins:
        sizes = [peaks[name] for name in node.input if peaks.get(name)]
        if sizes and max(sizes) > _MOST_SPREAD * min(sizes):
            message = f"one INT8 scale cannot hold values up to {max(sizes):.3g} beside values up to {min(sizes):.3g}"
            cure = f"give its parts as outputs of their own, with set_outputs: {', '.join(map(json.dumps, node.input))}"
            found.append(Violation(MIXED_SCALES, message, cure, (walk.label(node),)))
    return require_allowed(target, found)


def _peaks(target: TargetModel, asked: Narrowing, tensors: Sequence[str], scratch: Path) -> dict[str, float]:
    peaks = dict.fromkeys(tensors, 0.0)
    if tensors:
        model, path = deepcopy(target.model), scratch.absolute() / "exposed.onnx"
        liveness.expose(model, list(peaks), prune=True)
        write_model(model, target.skeleton.parent, path, False)
        with loading.BackendSession(partial(ort.Deployed, path)) as session:
            for results in map(session.run, asked.samples(target.model) or ()):
                peaks = {name: float(np.abs(results[name]).max(initial=peak)) for name, peak in peaks.items()}
    return peaks


def saved_samples(target: TargetModel, scratch: Path) -> list[dict[str, Path]]:
    """The calibration samples, as an .npy file for each input of each."""
    saved: list[dict[str, Path]] = []
    for asked in target.narrowing:
        samples = asked.samples(target.model)
        assert samples is not None
        for batch in samples.batches("calibrating on"):
            saved.append({name: scratch.absolute() / f"{len(saved)}-{at}.npy" for at, name in enumerate(batch.feed)})
            for name, array in batch.feed.items():
                if not np.isfinite(array).all():
                    what = f'"{name}" in {samples.name} holds NaN or infinity'
                    raise BuildError(what, fix="calibrate on finite values")
                np.save(saved[-1][name], array)
        if not saved:
            raise BuildError(f"{samples.name} holds no data", fix="save at least one sample")
    return saved


def call(
    environment: Environment,
    marked: Marked,
    scratch: Path,
    function: Callable[[*Arguments], Result],
    *arguments: *Arguments,
) -> tuple[Result, str]:
    """Run a vendor's tool in a new process. Returns its result and all that it printed."""
    try:
        with loading.death_as_refusal(environment.name):
            result = environment.call(function, *arguments, folder=scratch, timeout=runtimes.time_limit())
    except Refused as refusal:
        said = programs.last_words((scratch / LOG).read_bytes(), scratch.absolute()) if (scratch / LOG).exists() else []
        said = [line for line in said if "Traceback" not in line]
        refusal.details = list(map(marked.in_own_names, [*refusal.details, *said]))
        raise
    return result, (scratch / LOG).read_text(errors="replace")


def finish(target: TargetModel, folder: Path, allowed: Sequence[Violation], **report: Any) -> dict[str, str]:
    """Write the report beside the compiler's files. Returns the hashes of them all."""
    report["allowed"] = [each.record() for each in allowed]
    (folder / target.file(REPORT)).write_text(json.dumps(report, indent=2) + "\n", encoding="ascii", newline="\n")
    return target.hashes(folder)


def report_of(target: TargetModel, folder: Path) -> dict[str, Any]:
    report: dict[str, Any] = json.loads((folder / target.file(REPORT)).read_bytes())
    return report


def load(target: TargetModel, folder: Path, trial: Trial | None) -> LoadResult:
    """The usual run and comparison, with a note of what it was that ran."""
    opening, report = runner.open(target, folder), report_of(target, folder)
    result = loading.run_trial(trial, opening, unrun="built", precision=bool(target.converted_to))
    result.notes.append(f"nothing ran on the NPU: {report['checked_by']}")
    result.warnings += [
        f"accepted by allow: [{each['rule']}] {each['message']}: {', '.join(each['nodes'])}"
        for each in report["allowed"]
    ]
    return result


def estimates(source: str, figures: Mapping[str, int]) -> dict[str, Any]:
    return {"note": f"{source}'s estimates, not measurements", **figures}
