"""The sections of a chain: each step that has a reference, and each run of steps between those.

A step with a reference is checked against that. The steps between two such steps are checked together, against the file
before them. The sections' inputs are chosen from the last to the first, since a reference decides what the model before
it is fed. They are compared from the first to the last, so that the first faulty step is the one that is blamed.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise

from pipeline.checks.baseline import Baseline, run_source
from pipeline.checks.cases import Case, Cases, Finding
from pipeline.checks.compare import ChainComparison
from pipeline.checks.ends import ChainEnds, NotComparable
from pipeline.checks.excerpt import excerpts, shows_the_edit
from pipeline.checks.input_settings import settings_after
from pipeline.checks.model_file import Values, lacks_operator, only
from pipeline.checks.plan import CheckPlan, Settings
from pipeline.checks.proof import is_plain, prove
from pipeline.checks.real_samples import RealSamples, feeds_before
from pipeline.checks.reference import ReferenceCheck
from pipeline.checks.resizing import SizeCheck
from pipeline.checks.samples import Coverage, Sampler, SampleSet, all_zeros, coverage, is_blank
from pipeline.checks.tolerance import EXACT, INT8, ROUNDING, Difference, first_fault, is_float, measure_all
from pipeline.checks.transition import Transition, coarsest
from pipeline.checks.turned import turned_decisions
from pipeline.errors import BuildError
from pipeline.graph.declared import is_static
from pipeline.graph.elements import dtype_of
from pipeline.manifest.model import Verify
from pipeline.runtimes.refusal import Refused
from pipeline.util.process import ChildDied
from pipeline.util.text import some_quoted

_RUNS_ON_NOTHING = Case(Finding.GAP, "the artifact runs on none of the inputs that were tried")


@dataclass(frozen=True)
class SectionResult:
    """What a section's last file gave."""

    samples: list[Values]
    """Each feed, together with the results."""
    expected: list[Values]
    """What the results were compared with."""
    errors: dict[str, Difference]


@dataclass(frozen=True)
class Requirements:
    """What the later sections need of a file, so that the section which ends in it checks just that."""

    tensors: list[str] | None = None
    """None for its outputs."""
    feeds: Sequence[Values] = ()
    origin: str = ""
    """Where the feeds come from, unless they are guesses."""
    shapes: Sequence[Mapping[str, Sequence[int]]] | None = None
    """The shapes in which a reference tried to feed it. None if it is not a reference that does."""


class Section:
    """Steps without a reference, which are compared with the file before them."""

    has_reference = False

    def __init__(
        self,
        ends: ChainEnds,
        start: int,
        verify: Verify,
        real: SampleSet | None,
        required: Requirements,
        settings: Settings,
    ) -> None:
        """`ends` leads from the source to the section's last file, and the section starts after `start` steps."""
        self._settings, self._required, self._ends = settings, required, ends
        earlier, own = ends.transitions[:start], ends.transitions[start:]
        self.plan = CheckPlan(earlier[-1].after if earlier else ends.source, own, required.tensors)
        self._verify = settings_after(verify, ends.source, earlier)
        self._subject = f"the model of {earlier[-1].stage.label}" if earlier else "the source"
        passed = feeds_before(list(required.feeds), own)
        real = SampleSet(passed, "", origin=required.origin) if passed and required.origin else real
        self.sampler = Sampler(self.plan, self._verify, settings.seed, real, passed)
        self.size_check = SizeCheck(self.plan, ends, settings.override)
        self.description = ""
        """What was fed."""
        self.baseline: Baseline | Case = _RUNS_ON_NOTHING
        self._error: BuildError | None = None

    @property
    def changes_sizes(self) -> bool:
        return bool(self.size_check.axes)

    @property
    def is_real(self) -> bool:
        """Whether its inputs are real ones, and no guesses."""
        return isinstance(self.baseline, Baseline) and bool(self.baseline.feeds.origin)

    def prepare(self) -> Requirements:
        """Choose the inputs. An error waits for `compare`, since an earlier step may be its cause."""
        try:
            self.baseline = self._find_baseline()
        except BuildError as error:
            self._error = error
        return self._own_requirements()

    def compare(self, earlier: Mapping[str, Difference]) -> Cases[SectionResult | None]:
        """Returns None if the last file could not be compared. `earlier` has the first file's errors."""
        if self._error:
            raise self._error
        if isinstance(self.baseline, Baseline):
            self.description = self.baseline.feeds.description
            yield from (Case(Finding.NOTE, note) for note in self.baseline.feeds.notes)
        result = yield from self._compare(earlier)
        if result:
            yield Case(Finding.COMPARED, differences=result.errors)
            yield from self._blank_results(result.samples)
        return result

    def _blank_results(self, samples: list[Values]) -> Iterator[Case]:
        """A wrong model gives the same empty or padded results as a right one."""
        names = [name for name in self.plan.compared[-1] if name in samples[0]]
        outputs = [name for name in names if name in self.plan.artifact.outputs]
        if names and coverage(samples, names) == Coverage.NONE:
            what = "the outputs are all empty or NaN"
        elif is_blank(self.plan.artifact, samples, names):
            what = "each output holds one value throughout"
        elif not self.is_real and (zeros := all_zeros(self.plan.artifact, samples, outputs)):
            what = f"{some_quoted(zeros)} is all zeros"  # on real inputs that may be right, as for a single class
        else:
            return
        if not self._is_shown_otherwise():
            yield Case(Finding.GAP, f"{what} on these inputs, which proves nothing", fix=self.sampler.advice())

    def _is_shown_otherwise(self) -> bool:
        proof = prove(ChainEnds(self.plan.source, self.plan.transitions))
        if proof or not isinstance(self.baseline, Baseline):
            return bool(proof and not proof.changes_sizes)
        editing = [step for step in self.plan.transitions if not is_plain(step)]
        if self.changes_sizes or any(step.tolerance > ROUNDING for step in editing):
            return False
        found = list(excerpts(self.plan, self.baseline, editing, self._settings))
        return len(found) == len(editing) > 0 and all(map(shows_the_edit, found))

    def _find_baseline(self) -> Baseline | Case:
        return run_source(self.plan, self.sampler, self._subject)

    def _own_requirements(self) -> Requirements:
        if isinstance(self.baseline, Case):
            return Requirements(self.plan.compared[0])
        return Requirements(self.plan.compared[0], self.baseline.feeds.samples, self.baseline.feeds.origin)

    def _compare(self, earlier: Mapping[str, Difference]) -> Cases[SectionResult | None]:
        baseline, plan, sizes = self.baseline, self.plan, self.size_check
        if isinstance(baseline, Case):
            return (yield from self._compare_directly(baseline))
        is_fixed_anew = any(not axis.is_free for axis in sizes.axes) and self._is_asked_for_new_sizes()
        if is_fixed_anew and not sizes.source_allows(self._last_feed(baseline.samples[0])):
            return (yield from self._compare_directly(_RUNS_ON_NOTHING))
        comparison = ChainComparison(plan, baseline, self._settings, earlier)
        yield from comparison.run()
        if not comparison.finished:
            return None
        samples = comparison.point.samples
        feeds = [only(values, plan.artifact.inputs) for values in samples]
        yield from sizes.check_old_sizes(feeds[0])
        if self._is_asked_for_new_sizes():
            yield from sizes.try_freed_axes(feeds)
        errors = {}
        for name, total in comparison.totals.items():
            if total.error and name in comparison.expected[0] and not any(diff.error for diff in earlier.values()):
                measured = measure_all(comparison.expected, samples, name, EXACT).error
                total = replace(total, error=min(total.error, measured))  # a sum of the steps' errors is only a bound
            errors[name] = total
        return SectionResult(samples, comparison.expected, errors)

    def _is_asked_for_new_sizes(self) -> bool:
        """A later step may mend a size that is broken here. Its reference then feeds this file only the old one."""
        tried = self._required.shapes
        return tried is None or any(
            each[axis.input][axis.index] != axis.old for each in tried for axis in self.size_check.axes
        )

    def _compare_directly(self, gap: Case) -> Cases[SectionResult | None]:
        """Try the last file alone, where the first does not work at the sizes that the steps fix."""
        failed: tuple[Values, Refused | ChildDied] | None = None
        file, sizes = self.plan.artifact, self.size_check
        for feeds in self.sampler.candidates() if self.plan.fixes_sizes else ():
            feed = self._last_feed(feeds.samples[0])
            try:
                file.run([feed], self.plan.compared[-1], keep=True)
            except (Refused, ChildDied) as failure:
                failed = failed or (feed, failure)
                continue
            self.description = feeds.description
            samples, measured = [], []
            for sample in feeds.samples:
                values, diffs = yield from sizes.try_feed(self._last_feed(sample))
                samples.append(values)
                measured.append(diffs)
            sizes.tried.clear()
            sizes.runs.clear()
            yield from sizes.try_freed_axes([only(values, file.inputs) for values in samples])
            errors = {
                name: max((diffs.get(name, diff) for diffs in measured), key=lambda each: each.error)
                for name, diff in measured[0].items()
            }
            return SectionResult(samples, [{} for _ in samples], errors)
        if failed and not lacks_operator(failed[1]) and self._sizes_are_to_blame():
            yield sizes.refusal(*failed)
        elif gap.finding == Finding.GAP and self._mends_what_cannot_run():
            yield replace(gap, finding=Finding.NO_RUNTIME, fix="")
        else:
            yield gap
        return None

    def _mends_what_cannot_run(self) -> bool:
        """Whether built-in steps replaced a node that onnxruntime refuses whatever the sizes and values are."""
        plan = self.plan
        types = [dtype_of(value) if is_static(value.type) else None for value in plan.source.inputs.values()]
        if not all(dtype is not None and is_float(dtype) for dtype in types):
            return False
        feeds = next(self.sampler.candidates(), None)
        with suppress(Refused, ChildDied):
            if feeds and plan.transitions and all(step.stage.is_built_in for step in plan.transitions):
                return bool(plan.artifact.run([self._last_feed(feeds.samples[0])], plan.compared[-1]))
        return False

    def _sizes_are_to_blame(self) -> bool:
        """Whether a model that runs on no guess lacks the right sizes, and not just the right values."""
        types = [dtype_of(value) if is_static(value.type) else None for value in self.plan.artifact.inputs.values()]
        if len(types) > 1 and any(dtype is None for dtype in types) and not self.size_check.axes:
            return False  # the guesses for the free axes may not suit each other
        alone = CheckPlan(self.plan.source, [], self.plan.compared[0])
        scalars = {name: value for name, value in self._verify.values.items() if not isinstance(value, list)}
        sampler = Sampler(alone, Verify(ranges=self._verify.ranges, values=scalars), self._settings.seed)
        if isinstance(run_source(alone, sampler, self._subject), Baseline):
            return True
        return not self.plan.source.load_failure() and all(dtype is not None and is_float(dtype) for dtype in types)

    def _last_feed(self, values: Values) -> Values:
        return self.plan.last_feed(values, self._settings.seed)


class ReferenceSection(Section):
    """One step, which is compared with its reference. Its plan has only the step's own file."""

    has_reference = True
    _check: ReferenceCheck | None = None

    @property
    def _transition(self) -> Transition:
        return self._ends.transitions[-1]

    @property
    def changes_sizes(self) -> bool:
        return self._transition.frees_axes

    def _find_baseline(self) -> Baseline | Case:
        self._check = ReferenceCheck(self._transition, self.sampler, self._settings)
        return self._check.baseline

    def _is_shown_otherwise(self) -> bool:
        return bool(self._check and self._check.tried_test_tensors)

    def _inner_origins(self) -> dict[str, str | None]:
        """The origin of each inner tensor that later steps use. The reference says nothing of those."""
        after = self._transition.after
        inner = [name for name in self.plan.ends if name not in (*after.inputs, *after.ends)]
        return {name: self._transition.origin(name) for name in inner}

    def _own_requirements(self) -> Requirements:
        if not self._check or not isinstance(self.baseline, Baseline):
            return Requirements()
        calls, origin = self._check.calls, self.baseline.feeds.origin
        tensors = [*(name for call in calls for name in call.results), *filter(None, self._inner_origins().values())]
        return Requirements(list(dict.fromkeys(tensors)), self._check.passed_feeds, origin, self._check.attempted)

    def _compare(self, earlier: Mapping[str, Difference]) -> Cases[SectionResult | None]:
        assert self._check
        if new := [name for name, origin in self._inner_origins().items() if origin is None]:
            text = f"{some_quoted(new)} lies inside what {self._transition.stage.label} wrote"
            yield Case(
                Finding.GAP, f"{text}, and its reference gives only the outputs", fix="use a tensor from before it"
            )
        compared = yield from self._check.compare()
        return compared and SectionResult(*compared)


def sections_of(ends: ChainEnds, verify: Verify, real: RealSamples | None, settings: Settings) -> list[Section]:
    """The chain's sections in order, each with its inputs chosen."""
    steps = ends.transitions
    bounds = {0, len(steps)} | {at + side for at, step in enumerate(steps) if step.reference for side in (0, 1)}
    if real and real.position:  # samples for the artifact cannot be brought back across a cut
        bounds |= {at + 1 for at, step in enumerate(steps) if step.cuts}
    places = sorted(bounds)
    sections: list[Section] = []
    required = Requirements()
    for start, stop in reversed(list(pairwise(places)) or [(0, 0)]):
        head = ChainEnds(ends.source, steps[:stop])
        kind, first = (ReferenceSection, stop) if stop and steps[stop - 1].reference else (Section, start)
        sections.append(kind(head, first, verify, real.at(first, steps) if real else None, required, settings))
        required = sections[-1].prepare()
    return sections[::-1]


def compare_end_to_end(ends: ChainEnds, result: SectionResult, settings: Settings) -> Cases[SectionResult]:
    """Errors before a reference cannot be added to those after it, so the artifact is compared with the source too."""
    tolerance = settings.override or max(coarsest(ends.transitions), ROUNDING)
    with suppress(Refused, ChildDied, NotComparable):
        expected = [ends.run_source(only(each, ends.artifact.inputs), list(result.errors)) for each in result.samples]
        errors = {name: measure_all(expected, result.samples, name, tolerance) for name in result.errors}
        fault = first_fault(errors)
        if not fault:
            return replace(result, expected=expected, errors=errors)
        if settings.override or tolerance == INT8:
            yield Case(Finding.DIFFERENCE, f"end to end, {fault}", narrows=not settings.override)
        else:
            faulty = [name for name, diff in errors.items() if diff.fault]
            turned = (turned_decisions(ends.artifact, expected, result.samples, name) for name in faulty)
            if count := next(filter(None, turned), ""):
                text = f"each step passes alone, but rounding turns later decisions: {count}"
                yield Case(Finding.DIFFERENCE, text, details=[f"end to end, {fault}"], narrows=tolerance != ROUNDING)
            else:
                yield Case(Finding.NOTE, f"end to end, near-ties fall the other way in a few places: {fault}")
        return replace(result, errors={name: diff for name, diff in errors.items() if not diff.fault})
    return result
