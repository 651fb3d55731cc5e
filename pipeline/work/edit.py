"""One edit, from a skeleton file to a checked skeleton file."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import onnx

from pipeline.api import Report, Step
from pipeline.errors import BuildError, Declined
from pipeline.graph import liveness
from pipeline.graph.interface import count_operators
from pipeline.graph.validity import Flaws, find_flaws, new_flaw
from pipeline.onnx_io import walk
from pipeline.onnx_io.reader import read_skeleton
from pipeline.onnx_io.weights import WeightStore, load_weights, weights_in
from pipeline.plugins.signature import converted, takes_graph
from pipeline.store.digest import HashingWriter
from pipeline.store.files import break_hard_link, temp_path_for
from pipeline.util.text import abridged
from pipeline.work.messages import LOWER, StepSetting

_MOST_REASONS_SHOWN = 12
_MOST_LINES_KEPT = 100


@dataclass(frozen=True)
class Saved:
    """A skeleton on disk."""

    sha256: str
    blobs: list[str]
    flaws: Flaws
    operators: dict[str, int]


def run_step(
    step: Step,
    parameters: Mapping[str, Any],
    source: Path,
    destination: Path,
    flaws: Flaws,
    setting: StepSetting | None = None,
) -> tuple[Saved, Report]:
    """Apply `step` to the skeleton `source`, which has `flaws` already. Both files share one folder."""

    def edit(model: onnx.ModelProto) -> Report:
        apply = partial(_apply, step, parameters, model)
        # Backends are slow to import, and few steps ask one.
        if setting and step.name == LOWER:
            from pipeline.work.lowering import lowering_for

            with lowering_for(parameters.get("backend"), setting):
                return apply()
        if setting and parameters.get("backend"):
            from pipeline.work.narrowing import narrow

            return narrow(step.name, parameters, setting, model, apply)
        return apply()

    return edit_file(step.name, edit, source, destination, flaws)


def edit_file(
    name: str, edit: Callable[[onnx.ModelProto], Report], source: Path, destination: Path, flaws: Flaws
) -> tuple[Saved, Report]:
    model = read_skeleton(source)
    with weights_in(source.parent, destination.name) as store:
        report = edit(model)
        saved = save_skeleton(model, store, destination, lambda found: _refuse_new_flaw(name, report, flaws, found))
    return saved, report


def save_skeleton(
    model: onnx.ModelProto, store: WeightStore, destination: Path, accept: Callable[[Flaws], None] | None = None
) -> Saved:
    """Write `model` and check it. The file takes its name only if `accept` does not raise on its flaws."""
    blobs = store.settle(model)
    for blob in blobs:  # onnx refuses weights that have a second name
        break_hard_link(store.folder / blob, temp_path_for(destination))
    with HashingWriter(temp_path_for(destination)) as writer:
        writer.write(model.SerializeToString())
        sha256 = writer.finish()
        flaws = find_flaws(writer.path)
        if accept:
            accept(flaws)
        os.replace(writer.path, destination)
    return Saved(sha256, blobs, flaws, count_operators(model))


def _refuse_new_flaw(name: str, report: Report, before: Flaws, after: Flaws) -> None:
    if message := new_flaw(before, after):
        if getattr(report.effects, "resizes_inputs", False):
            raise BuildError(
                f"{name} changed a size that the model depends on, so it fails ONNX's full check",
                details=[*report.warnings, *message.splitlines()[:_MOST_REASONS_SHOWN]],
                fix="keep the model's own size, or export it with that axis dynamic; "
                "for a batch, set_batch rewrites such sizes",
            )
        raise BuildError(
            f"{name} left a model that fails ONNX's full check",
            details=message.splitlines()[:_MOST_REASONS_SHOWN],
            fix="correct the step or its parameters; the model had no such flaw before it",
        )


def _apply(step: Step, parameters: Mapping[str, Any], model: onnx.ModelProto) -> Report:
    parameters = dict(parameters)
    optional = step.must_match and parameters.pop("optional", False)
    untouched = model.SerializeToString() if optional else b""
    live_before = liveness.live_names(model) if step.cleanup else set()
    try:
        report = _call(step, model, converted(step.function, parameters))
    except Declined as reason:
        if not optional:
            raise BuildError(f"{step.name} declined: {reason}", fix="remove the step, or change its input") from None
        report = Report(declined=[str(reason)])
    if step.must_match and not report.changed:
        if not optional:
            raise _matched_nothing(step, report)
        model.ParseFromString(untouched)
    elif step.cleanup:
        # A tensor that is read goes only with its readers. So does one that the step wrote for a node that is now dead.
        read = {name for body in walk.roots(model) for node in walk.nodes_in(body) for name in node.input if name}
        liveness.remove_dead(model, only=read | {report.renamed.get(name, name) for name in live_before})
    return replace(
        report, changed=abridged(report.changed, _MOST_LINES_KEPT), declined=abridged(report.declined, _MOST_LINES_KEPT)
    )


def _call(step: Step, model: onnx.ModelProto, arguments: Mapping[str, Any]) -> Report:
    if takes_graph(step):
        from pipeline.graph.surgeon import as_graph  # slow to import, and most steps do without

        with as_graph(model) as view:
            report = _as_report(step, step.function(view.graph, **arguments), view.graph)
        report.renamed = view.renamed | report.renamed
        return report
    if step.weights:
        load_weights(model)
    return _as_report(step, step.function(model, **arguments), model)


def _as_report(step: Step, returned: object, argument: object) -> Report:
    if isinstance(returned, Report):
        return replace(returned, **{name: _lines(vars(returned)[name]) for name in ("changed", "declined", "warnings")})
    if returned is not argument and isinstance(returned, type(argument) | onnx.ModelProto):
        raise BuildError(
            f"{step.name} returned a new model, which would be lost",
            fix="edit the first argument in place, for instance with model.CopyFrom(result)",
        )
    return Report()


def _lines(told: object) -> Any:
    """A step may give one line where the index and the cache expect a list."""
    items = told if isinstance(told, Iterable) and not isinstance(told, str) else filter(None, [told])
    return list(map(str, items))


def _matched_nothing(step: Step, report: Report) -> BuildError:
    reasons = abridged([f"declined {reason}" for reason in report.declined], _MOST_REASONS_SHOWN)
    return BuildError(
        f"{step.name} rewrote nothing",
        details=reasons or ["the model holds nothing that this step applies to"],
        fix=("deal with what it declined; or " if reasons else "") + "remove the step, or give it optional = true",
    )
