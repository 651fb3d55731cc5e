"""Cases for what a file declares, which a runtime reads and a comparison of results does not see.

That is its interface, its versions, the shapes that it records, and the inputs that have a default.
"""

import itertools
import math
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from pipeline.checks.cases import Case, Cases, Finding
from pipeline.checks.ends import ChainEnds
from pipeline.checks.guess import generator
from pipeline.checks.input_settings import settings_after
from pipeline.checks.model_file import ModelFile, Values, details_of, lacks_operator
from pipeline.checks.plan import CheckPlan
from pipeline.checks.proof import is_plain, prove, versions
from pipeline.checks.recorded_shapes import false_shapes
from pipeline.checks.samples import Sampler
from pipeline.checks.subject import Subject
from pipeline.checks.tolerance import ROUNDING, first_fault, is_float, measure
from pipeline.checks.transition import INTERFACE_FIX, Transition
from pipeline.graph.elements import numpy_type
from pipeline.graph.initializers import overridable_inputs
from pipeline.graph.isomorphism import imports
from pipeline.onnx_io.weights import Array
from pipeline.runtimes.refusal import Refused
from pipeline.util.process import ChildDied
from pipeline.util.text import some_quoted

_MOST_OVERRIDDEN_VALUES = 1 << 24
_MOST_FEEDS = 4


def declarations(subject: Subject) -> Cases[None]:
    steps = subject.ends.transitions
    for step in steps:
        if fault := step.undeclared_selection():
            yield Case(Finding.FAULT, f"{step.stage.label} {fault}", fix=INTERFACE_FIX)
    yield from _rival_imports(subject.ends)
    yield from _unloadable(subject)
    yield from false_shapes(subject)
    for index, step in enumerate(steps):
        if not (step.stage.is_built_in or step.reference or step.is_opaque or step.plugin_inputs or step.cuts):
            yield from _overridden(subject, index)


def _rival_imports(ends: ChainEnds) -> Iterator[Case]:
    for domain, found in imports(ends.artifact.model).items():
        if len(found) > 1 and found != imports(ends.source.model).get(domain):
            step = next(step for step in ends.transitions if imports(step.after.model).get(domain) == found)
            yield Case(
                Finding.FAULT,
                f'{step.stage.label} left a model that imports the opset "{domain or "ai.onnx"}" at the versions '
                f"{' and '.join(map(str, found))}, among which runtimes choose differently",
                fix="correct the step: import each domain once, and change the version with set_opset",
            )


def _unloadable(subject: Subject) -> Iterator[Case]:
    """Any flaw in a part that computes nothing can keep a file from loading, and so can a version."""
    ends, steps = subject.ends, subject.ends.transitions
    file = ends.artifact
    was_loaded = subject.result is not None and not (subject.settings.is_proved or file.foreign_nodes)
    is_built_in = all(step.stage.is_built_in for step in steps) and versions(ends.source.model) == versions(file.model)
    if was_loaded or is_built_in or not file.uncomputable.isdisjoint(file.outputs):
        return
    failure = file.dry_run_failure()
    if not failure or ends.source.dry_run_failure():
        return
    lacks_kernel = lacks_operator(failure) and not _is_version(details_of(failure))
    if lacks_kernel and not file.foreign_nodes and not prove(ends):
        return  # the target's own runtime may have the operator
    step = next(step for step in steps if step.after.dry_run_failure())
    yield Case(
        Finding.FAULT,
        f"{step.stage.label} left a model that onnxruntime cannot load",
        details=details_of(failure),
        fix="correct the step or its parameters",
    )


def _is_version(details: list[str]) -> bool:
    return any(words in line for line in details for words in ("IR version", "official released onnx opset"))


def _overridden(subject: Subject, index: int) -> Iterator[Case]:
    """Compare the files around a step on other values than the defaults, which no other run replaces."""
    step = subject.ends.transitions[index]
    old = overridable_inputs(step.before.model)
    origins = {
        name: origin
        for name in sorted(overridable_inputs(step.after.model))
        if (origin := step.origin(name) or "") in old
    }
    if not origins or is_plain(step):
        return
    plan, seed = CheckPlan(step.before, [step]), subject.settings.seed
    verify = settings_after(subject.verify, subject.ends.source, subject.ends.transitions[:index])
    outputs = {name: origin for name in step.after.ends if (origin := step.origin(name) or "") in step.before.varying}
    wanted = _smallest(step.before, set(origins.values()))
    for feeds in itertools.islice(Sampler(plan, verify, seed).candidates(), _MOST_FEEDS if outputs else 0):
        feed = feeds.samples[0]
        for pins in _other_values(step.before, feed, wanted, seed):
            try:
                expected = step.before.run_pinned(feed, pins, list(outputs.values()))
            except (Refused, ChildDied):
                continue
            fed = plan.last_feed(feed, seed)
            given = {name: pins[origin] for name, origin in origins.items() if origin in pins}
            wants = {name: expected[origin] for name, origin in outputs.items()}
            if fault := _difference(subject, step, fed, given, wants):
                yield Case(
                    Finding.FAULT,
                    f"{step.stage.label} changed what the inputs with a default do: {fault}",
                    details=[f"with other values than the defaults for {some_quoted(given)}"],
                    fix="correct the step; if they are plain weights, put "
                    '{ use = "fold_constants", freeze_inputs = true } before it',
                )
            return


def _difference(subject: Subject, step: Transition, feed: Values, given: Values, expected: Values) -> str:
    types = {tensor.name: tensor.data_type for tensor in step.after.model.graph.initializer}
    given = {name: value.astype(numpy_type(types.get(name, 0)) or value.dtype) for name, value in given.items()}
    try:
        actual = step.after.run_pinned(feed, given, list(expected))
    except Refused as refusal:
        return "" if refusal.lacks_operator else f"it does not run ({refusal.details[0]})"
    except ChildDied as death:
        return f"onnxruntime {death}"
    tolerance = subject.settings.override or max(step.tolerance, ROUNDING)
    return first_fault({name: measure(want, actual[name], tolerance) for name, want in expected.items()})


def _smallest(file: ModelFile, names: set[str]) -> list[str]:
    """As many of these weights as can be held in memory twice."""
    sizes = sorted(
        (math.prod(tensor.dims), tensor.name) for tensor in file.model.graph.initializer if tensor.name in names
    )
    totals = itertools.accumulate(size for size, _ in sizes)
    return [name for (_, name), total in zip(sizes, totals, strict=True) if total <= _MOST_OVERRIDDEN_VALUES]


def _other_values(file: ModelFile, feed: Values, names: list[str], seed: int) -> Iterator[Values]:
    """Other values for all these weights; and, since whole numbers may be sizes, for the floats alone."""
    defaults: Values = {}
    with suppress(Refused, ChildDied):
        defaults = file.run_pinned(feed, {}, names) if names else {}
    moved = {
        name: _moved(value, generator(seed, name, 0)) for name, value in defaults.items() if value.dtype.kind != "O"
    }
    floats = {name: value for name, value in moved.items() if is_float(value.dtype)}
    yield from filter(None, [moved, floats if len(floats) < len(moved) else {}])


def _moved(value: Array, rng: np.random.Generator) -> Array:
    """A float grows a little and keeps its sign, so that a variance or a scale stays one."""
    if not is_float(value.dtype):
        return np.asarray(~value if value.dtype.kind == "b" else value + rng.integers(1, 4, dtype=value.dtype))
    return np.asarray(np.where(value == 0, 1, value) * rng.uniform(1.05, 1.5, value.shape), value.dtype)
