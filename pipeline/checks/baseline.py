"""The source's results on the most informative inputs that it runs on."""

import pickle
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from pipeline.checks.cases import Case, Finding
from pipeline.checks.model_file import Values
from pipeline.checks.plan import CheckPlan
from pipeline.checks.samples import MOST_VALUES, Coverage, Sampler, SampleSet, coverage
from pipeline.errors import BuildError
from pipeline.runtimes.refusal import Refused
from pipeline.store.digest import hash_bytes
from pipeline.util.process import ChildDied

Runner = Callable[[list[Values]], list[Values]]
"""Gives each feed together with its results. Raises `Refused` or `ChildDied`."""

_REMEMBERED_RUNS = 2  # one at each size
_recent: dict[str, list[Values]] = {}
"""The source's latest results, since the model's next target is likely to feed it the same."""


@dataclass(frozen=True)
class Baseline:
    feeds: SampleSet
    samples: list[Values]
    """Each of the feeds, together with the source's results."""


def run_source(plan: CheckPlan, sampler: Sampler, subject: str = "the source") -> Baseline | Case:
    """The results of the plan's first file on the most informative inputs that it runs on, or why it runs on none."""
    return find_baseline(partial(_run_cached, plan), plan.compared[0], sampler, subject)


def find_baseline(run: Runner, names: Sequence[str], sampler: Sampler, subject: str) -> Baseline | Case:
    """The same for any way to compute the tensors `names`. `subject` is what messages call it."""
    best: tuple[Coverage, Baseline] | None = None
    reason = ""
    for feeds in sampler.candidates():
        try:
            samples = run(feeds.samples)
        except ChildDied as death:
            place = "the source model, before any step" if subject == "the source" else subject
            raise BuildError(
                f"onnxruntime {death} on {place}",
                details=[f"fed {feeds.description}"],
                fix=f"{sampler.advice()}; ZOOMAKE_TIMEOUT sets the time limit, and verify = false skips the check",
            ) from None
        except Refused as refusal:
            if not refusal.loaded:
                finding = Finding.NO_RUNTIME if refusal.lacks_operator else Finding.GAP
                return Case(finding, f"onnxruntime cannot load {subject}: {refusal.details[0]}")
            reason = reason or f"{subject} does not run on {feeds.description} ({refusal.details[0]})"
            continue
        value = coverage(samples, [name for name in names if name in samples[0]])
        if best is None or value > best[0]:
            best = value, Baseline(feeds, samples)
        if value == Coverage.FULL:
            break
    if not best:
        return Case(Finding.GAP, reason or f"the inputs hold more than {MOST_VALUES:,} values", fix=sampler.advice())
    baseline = _with_other_sizes(best[1], run, sampler)
    return extended(baseline, run, sampler.passed_on(baseline.feeds))


def extended(baseline: Baseline, run: Runner, more: SampleSet | None) -> Baseline:
    """The baseline with `more` feeds, if those run."""
    with suppress(Refused, ChildDied):
        if more:
            return Baseline(baseline.feeds.followed_by(more), baseline.samples + run(more.samples))
    return baseline


def _with_other_sizes(first: Baseline, run: Runner, sampler: Sampler) -> Baseline:
    """A step can be right at one batch size or length and wrong at another."""
    notes: list[str] = []
    for feeds in sampler.other_sizes(first.feeds):
        both = extended(first, run, feeds)
        if both is not first:
            return both
        notes = ["the source ran at only one of the sizes that were tried for its free axes"]
    return Baseline(replace(first.feeds, notes=first.feeds.notes + notes), first.samples)


def _run_cached(plan: CheckPlan, feeds: list[Values]) -> list[Values]:
    if not plan.source.sha256:
        return plan.source.run(feeds, plan.fetched[0])
    key = hash_bytes(pickle.dumps((plan.source.sha256, plan.fetched[0], feeds)))
    if key not in _recent:
        _recent[key] = plan.source.run(feeds, plan.fetched[0])
        if len(_recent) > _REMEMBERED_RUNS:
            del _recent[next(iter(_recent))]
    return _recent[key]
