"""Which steps to try, and in what order.

A broken rule proposes its own steps, and `lower` is tried for the rest. A runtime's refusal proposes nothing that could
be relied on, so each remedy is tried, the likeliest first, and then more on top of those that changed its answer.
"""

import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import onnx

from pipeline.backends import cures
from pipeline.backends.findings import Review, Violation
from pipeline.errors import BuildError
from pipeline.graph import dataflow
from pipeline.graph.interface import fed_inputs, shape_of
from pipeline.manifest.load import step_parts
from pipeline.manifest.model import StepEntry
from pipeline.search.cures.attempts import Attempt, Reached, Response, Subject
from pipeline.search.cures.remedies import Remedy, general_steps, remedies_for
from pipeline.util.settings import number_setting
from pipeline.util.text import some_quoted
from pipeline.util.toml_text import toml_value
from pipeline.work.messages import LOWER

_MOST_STEPS = 12
_MOST_RUNS = 60
_FIX_SHAPES = "set_input_shapes"


@dataclass
class Cure:
    before: Review
    after: Review
    """Of the model once `steps` have run."""
    steps: list[StepEntry] = field(default_factory=list)
    options: dict[str, Any] = field(default_factory=dict)
    """Guesses for the options that the backend needs."""
    answers: dict[tuple[str, str], StepEntry] = field(default_factory=dict)
    """The step after which each violation was gone, by its rule and its message."""
    refusal: BuildError | None = None
    """The runtime's first, on a model that meets the rules."""
    left: BuildError | None = None
    """What still fails after `steps`, other than a rule."""
    failures: list[str] = field(default_factory=list)
    """What was tried for the rest, and why it did not help."""
    warnings: list[str] = field(default_factory=list)

    @property
    def passes(self) -> bool:
        return not self.after.broken and not self.left


def seconds_to_search() -> float:
    return number_setting("ZOOMAKE_CURE_SECONDS", 120)


def find_cure(subject: Subject, known: Response | None = None, *, guess_options: bool = False) -> Cure:
    """`known` is what came of running the model as it is."""
    deadline = time.monotonic() + seconds_to_search()
    search = _Search(subject, deadline)
    attempt, cure = search.run(known)
    if not cure.passes and search.guessed_sizes and (shapes := search.working_shapes()):
        other, second = _Search(subject, deadline, shapes).run(known)
        if second.passes or len(second.after.broken) < len(cure.after.broken):
            attempt, cure = other, second
    if not cure.passes and (switches := _switches(subject.start.model())):
        cure.failures.append(
            f"if you always feed {some_quoted(switches)} the same, bind_inputs lets a branch fold away"
        )
    if guess_options and cure.passes:
        _guess_options(subject, attempt, cure, deadline)
    return cure


def _switches(model: onnx.ModelProto) -> list[str]:
    """The inputs that alone choose the branch of an If, such as a sample rate. Only the user knows their value."""
    graph, inputs = model.graph, {value.name for value in fed_inputs(model.graph)}
    found: list[str] = []
    for node in graph.node:
        if node.op_type == "If":
            read = {name for each in dataflow.upstream(graph, node.input) for name in dataflow.reads(each)}
            deciding = inputs & {*read, *node.input}
            found += deciding if len(deciding) == 1 else ()
    return [value.name for value in graph.input if value.name in found and shape_of(value) in ([], [1])]


def _guess_options(subject: Subject, attempt: Attempt, cure: Cure, deadline: float) -> None:
    """Keep the first guess with which the target builds, if need be with more steps."""
    if not cure.after.guessed_options:
        return
    guesses, failure = cure.after.guessed_options({}), None
    for guess in _then_working(guesses, subject, attempt, cure.after):
        guessed = replace(subject, options=guess)
        try:
            cure.after = guessed.review(attempt)
        except BuildError as error:
            failure = error
            continue
        failure = guessed.run(attempt).error
        if not failure:
            cure.options = guess
            return
    more = _Search(replace(subject, options=guesses[-1]), deadline).run(None, attempt)[1]
    if more.passes:
        cure.steps, cure.options, cure.after = more.steps, guesses[-1], more.after
    elif failure:
        cure.after = subject.review(attempt)
        cure.warnings.append(f"no guess at the options is written, since {'; '.join([failure.what, *failure.details])}")


def _then_working(
    guesses: list[dict[str, Any]], subject: Subject, attempt: Attempt, review: Review
) -> Iterator[dict[str, Any]]:
    yield from guesses
    if review.guessed_options and (shapes := subject.working_shapes(attempt)):
        guesses[:] = review.guessed_options(shapes)
        yield from guesses


class _Search:
    def __init__(self, subject: Subject, deadline: float, shapes: Mapping[str, list[int]] | None = None) -> None:
        """`shapes` take the place of the guesses in `set_input_shapes`."""
        self.guessed_sizes = False
        self._subject, self._shapes = subject, shapes
        self._start = subject.start
        self._deadline = deadline
        self._runs = 0

    def working_shapes(self) -> Mapping[str, list[int]]:
        """Sizes of the free axes at which the model is seen to run."""
        free = {value.name for value in cures.dynamic_inputs(self._start.model())}
        shapes = self._subject.working_shapes(self._start)
        return {name: shape for name, shape in shapes.items() if name in free}

    def run(self, known: Response | None, base: Attempt | None = None) -> tuple[Attempt, Cure]:
        base = base or self._start
        first = self._subject.review(base)
        cure = Cure(first, first)
        attempt = base if known else self._meet_rules(self._repaired(base), cure, advised=True)
        if attempt.steps and not first.broken:
            cure.refusal = self._subject.run(base).error
        if not cure.after.broken:
            response = known or self._subject.run(attempt)
            cure.left, cure.warnings = response.error, list(response.warnings)
            if response.reached == Reached.NOWHERE and response.error and attempt.steps:
                tried = f"{listed(attempt.steps)} was tried, and failed the check: {response.error.what}"
                return base, Cure(first, first, left=None if first.broken else response.error, failures=[tried])
            if Reached.NOWHERE < response.reached < Reached.INACCURATE:
                cure.refusal = cure.refusal or response.error
                if cured := self._answer_runtime(attempt, response, cure):
                    attempt, cure.left, cure.after = cured, None, self._subject.review(cured)
        cure.steps = list(attempt.steps)
        return attempt, cure

    def _edit(self, base: Attempt, entry: StepEntry) -> Attempt:
        if step_parts(entry)[0] == _FIX_SHAPES:
            self.guessed_sizes = True
            entry = {"use": _FIX_SHAPES, "shapes": self._shapes} if self._shapes else entry
        return self._subject.edit(base, entry)

    def _repaired(self, base: Attempt) -> Attempt:
        """A model that fails ONNX's check is repaired first, where that helps, since other steps rely on it."""
        flaws = base.stored.result["flaws"]
        repaired = self._applied(base, ["repair"]) if flaws else None
        return repaired if repaired and len(repaired.stored.result["flaws"]) < len(flaws) else base

    # The rules

    def _meet_rules(self, attempt: Attempt, cure: Cure, *, advised: bool = False) -> Attempt:
        self._note(cure, attempt, self._subject.review(attempt) if attempt.steps else cure.after)
        seen = {attempt.sha256}
        while len(attempt.steps) < _MOST_STEPS and (better := self._advance(attempt, cure, seen, advised)):
            attempt = better
        return attempt

    def _advance(self, attempt: Attempt, cure: Cure, seen: set[str], advised: bool) -> Attempt | None:
        """Add the first step that changes what the backend has to say, and that leads to no earlier model."""
        review, cure.failures = cure.after, []
        names_nodes = any(broken.operator or broken.rule == "type" for broken in review.broken)
        general = general_steps(attempt.model()) if names_nodes else []
        for entry in _unique([*review.steps, *(review.advised if advised else ()), *general]):
            try:
                edited = self._edit(attempt, entry)
                now = self._subject.review(edited)
            except BuildError as error:
                cure.failures.append("; ".join([f"{toml_value(entry)} was tried: {error.what}", *error.details[:3]]))
                continue
            is_progress = _counts(now.broken) != _counts(review.broken) or (
                entry not in general and (now.broken, now.warnings) != (review.broken, review.warnings)
            )
            if is_progress and edited.sha256 not in seen:
                seen.add(edited.sha256)
                self._note(cure, edited, now)
                return edited
            reasons = edited.stored.result["declined"][:3] if entry == LOWER else []
            cure.failures.append("; ".join([f"{toml_value(entry)} was tried, and did not help", *reasons]))
        return None

    @staticmethod
    def _note(cure: Cure, attempt: Attempt, now: Review) -> None:
        for gone in _counts(cure.after.broken).keys() - _counts(now.broken).keys():
            cure.answers[gone] = attempt.steps[-1]
        cure.after = now

    # The runtime

    def _answer_runtime(self, start: Attempt, first: Response, cure: Cure) -> Attempt | None:
        """Go on from whichever model got furthest, and among those from the one with the fewest steps."""
        frontier, seen = [(start, first, remedies_for(start.model(), first.error))], {start.sha256}
        inaccurate: list[str] = []
        while frontier and self._has_time():
            entry = base, response, remedies = min(frontier, key=lambda each: (-each[1].reached, len(each[0].steps)))
            if (remedy := next(remedies, None)) is None:
                frontier.remove(entry)
                continue
            if (attempt := self._applied(base, remedy)) is None or attempt.sha256 in seen:
                continue
            seen.add(attempt.sha256)
            rules = Cure(cure.after, cure.after)
            attempt = self._meet_rules(attempt, rules)
            if rules.after.broken:
                continue
            now = self._run(attempt)
            if _cures(now, first):
                return self._shortened(attempt, start, first)
            if now.error and now.reached == Reached.INACCURATE:
                inaccurate.append(f"with {listed(attempt.steps)} the backend takes it, but {now.error.what}")
                continue
            is_progress = now.reached >= response.reached and _words(now) != _words(response)
            if now.error and is_progress and len(attempt.steps) < _MOST_STEPS:
                frontier.append((attempt, now, remedies_for(attempt.model(), now.error)))
        failure = "none of the built-in steps that were tried on a copy cures it"
        if time.monotonic() >= self._deadline:
            failure += f", before the time was up (ZOOMAKE_CURE_SECONDS is {seconds_to_search():g})"
        cure.failures = [failure, *inaccurate[:1]]
        return None

    def _applied(self, attempt: Attempt, remedy: Remedy) -> Attempt | None:
        """With those of the steps that run and change something, if there are any."""
        base = attempt
        for entry in remedy:
            try:
                edited = self._edit(attempt, entry)
            except BuildError:
                continue
            attempt = edited if edited.stored.result["changed"] and edited.sha256 != attempt.sha256 else attempt
        return None if attempt is base else attempt

    def _shortened(self, cured: Attempt, start: Attempt, first: Response) -> Attempt:
        """Without the steps that turn out not to be needed."""
        count = len(start.steps)
        for entry in cured.steps[count:]:
            rest = [each for each in cured.steps[count:] if each is not entry]
            shorter = self._applied(start, rest) if self._has_time() else None
            if shorter and not self._subject.review(shorter).broken and _cures(self._run(shorter), first):
                cured = shorter
        return cured

    def _run(self, attempt: Attempt) -> Response:
        self._runs += 1
        return self._subject.run(attempt)

    def _has_time(self) -> bool:
        return self._runs < _MOST_RUNS and time.monotonic() < self._deadline


def _cures(now: Response, first: Response) -> bool:
    """Wrong results are cured only by results that were compared, and not by a model that cannot be judged."""
    return now.reached == Reached.PASSED and (first.reached != Reached.WRONG_RESULTS or now.was_compared)


def _counts(broken: Sequence[Violation]) -> Counter[tuple[str, str]]:
    return Counter((each.rule, each.message) for each in broken for _ in each.nodes or [""])


def _words(response: Response) -> object:
    return response.error and (response.error.what, response.error.details)


def _unique(entries: Sequence[StepEntry]) -> list[StepEntry]:
    return list({toml_value(entry): entry for entry in entries}.values())


def listed(steps: Sequence[StepEntry]) -> str:
    return ", ".join(map(toml_value, steps))
