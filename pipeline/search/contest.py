"""The search for the best recipe of a model or a part. `tune` is this search with one recipe.

Each recipe is built and timed, and goes no further unless it would take the lead. It is then scored on a few samples,
and on all that are chosen on. One that fails is repaired, with another calibration method and by keeping layers, for as
long as it could still lead. The leader is confirmed on the samples that were held out, and by all of a build's checks.
"""

import contextlib
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from pipeline.data.folder import limited
from pipeline.errors import BuildError
from pipeline.search.gate import Gate, Mark, Positions, Split
from pipeline.search.kept_layers.search import Candidate, Ending, Layer, OutOfTime, Search
from pipeline.search.recipes import KEY, UNNARROWED, Goal, Recipe
from pipeline.search.trials import Speed, Trials
from pipeline.util.process import ChildDied
from pipeline.util.text import counted

_RESERVE = 0.1
"""A list of layers is fitted to the samples that it was chosen on, so it must leave this share of the allowed loss."""
_LEAST_GAIN = {"speed": 0.05, "size": 0.02}
_LEAST_LEAD = 0.02
"""Over another narrow recipe. Below that it is a tie, and the better score wins."""
_MOST_PROBED = {"to_fp16": 256}
"""An overflow may show in one sample only. Rounding shows in all."""
_FEW_PROBED = 8
_REPAIR_SHARE = 0.7
"""Of the time that is left, for one recipe if others wait."""


@dataclass(eq=False)
class Trial:
    recipe: Recipe
    size: int | None = None
    speed: Speed | None = None
    mark: Mark | None = None
    passed: bool | None = None
    """None if it was not judged."""
    remark: str = ""
    """Why it is out, unless that is its score."""
    is_behind: bool = False
    """Whether it was left unscored since another is better anyway."""
    is_repaired: bool = False
    is_derived: bool = False
    """Whether it came of another's repair."""

    @property
    def outcome(self) -> str:
        if self.mark and self.mark.overflows:
            return "overflows"
        unjudged = "no clear gain" if self.is_behind else "not scored in time"
        return self.remark or {None: unjudged, True: "passes", False: "fails the gate"}[self.passed]


@dataclass
class Repair:
    """The search for one recipe's layers to keep."""

    recipe: Recipe
    search: Search
    ending: Ending = "out of time"

    def names(self, kept: Sequence[Layer]) -> list[str]:
        return _names(self.recipe, self.search.layers, kept)


@dataclass
class Contest:
    trials: Trials
    goal: Goal
    present: Recipe
    """What the target has. It stays unless it fails, or is beaten by more than the noise."""
    recipes: Sequence[Recipe]
    check: Callable[[Recipe], None]
    """Raises what a build would fail with."""
    say: Callable[[str], None]
    simplifications: Sequence[Recipe] = ()
    is_fixed: bool = False
    """Whether only the layers that `present` keeps may change. Nothing is then timed, and any error is raised."""
    most_bytes: float = math.inf

    tried: list[Trial] = field(default_factory=list)
    repairs: list[Repair] = field(default_factory=list)
    winner: Trial | None = None
    held_out: Mark | None = None
    """The winner's, if no choice was made on those samples."""
    missed_held_out: bool = False
    error: BuildError | None = None
    """The first refusal, or that of the model before it was narrowed."""
    cut_short: bool = False
    interrupted: bool = False
    _deadline: float = math.inf
    _gate: Gate | None = None

    def __post_init__(self) -> None:
        self.split = Split.of(self.trials.feed_count)
        self.probed = self.split.choosing

    @property
    def gate(self) -> Gate:
        assert self._gate
        return self._gate

    def run(self, deadline: float) -> None:
        """No recipe is begun after the `deadline` or Ctrl-C, and the best so far is then confirmed."""
        self._deadline = deadline
        self._begin()
        while True:
            try:
                if self._round():
                    return
            except KeyboardInterrupt:
                if self.interrupted:
                    raise
                self.cut_short = self.interrupted = True
                self.say("stopping with the best so far, which is checked first; Ctrl-C again writes nothing")

    def _round(self) -> bool:
        """Whether it has ended."""
        if not self.interrupted:
            self._explore()
        if leader := self.leader:
            self.winner = leader if self._confirm(leader) else None
            return bool(self.winner)
        if self.is_fixed and self.split.held_out and not self.cut_short:
            self._choose_on_all()
            return False
        return True

    def _mark(self, recipe: Recipe, positions: Positions) -> Mark:
        mark, accuracy = self.trials.mark(recipe, positions), self.trials.accuracy
        if not self._gate:
            is_drop_alone = (accuracy.min, accuracy.max) == (None, None) and not accuracy.is_drop_relative
            depends_on_source = (mark.labelled or accuracy.metric_file) and not is_drop_alone
            whole = self.trials.mark(recipe, self.split.all) if depends_on_source else mark
            self._gate = Gate(accuracy, whole.source)
        return mark

    @property
    def leader(self) -> Trial | None:
        passing = [trial for trial in self.tried if trial.passed]
        if self.is_fixed:
            return passing[-1] if passing else None
        holder = self._holder
        better = [trial for trial in passing if not holder or self._beats(trial, holder)]
        least = min(map(self._cost, better), default=0)
        tied = [trial for trial in better if self._cost(trial) <= least * (1 + _LEAST_LEAD)]
        return min(tied, key=lambda trial: self.gate.loss(trial.mark) if trial.mark else 0, default=holder)

    @property
    def _holder(self) -> Trial | None:
        """The one to beat."""
        return next((each for each in self.tried if each.passed and each.recipe in (self.present, UNNARROWED)), None)

    def _begin(self) -> None:
        """The target as it is comes first, whatever the time. It is judged as a build would, on all the samples."""
        if self.present.narrowing:
            present = self._enter(self.present)
            if not present.remark:
                with self._refusable(present):
                    present.mark = self._mark(self.present, self.split.all)
                    present.passed = self.gate.passes(present.mark)
                self._tell(present)
            if self.is_fixed and present.passed:
                self._choose_on_all()
                self._repair(present, math.inf)
        if not self.is_fixed:
            plain = self._enter(UNNARROWED)
            if not plain.remark:
                plain.mark = self._mark(UNNARROWED, self.split.screening)
                plain.passed = not self.gate.is_hopeless(plain.mark)
                self._tell(plain)

    def _explore(self) -> None:
        if self.is_fixed:
            if not self.leader:
                self._repair(self.tried[0], self._deadline - time.monotonic())
            return
        self.trials.memory.deadline = self._deadline
        try:
            self._try_all()
        except OutOfTime:
            self.cut_short = True
        finally:
            self.trials.memory.deadline = math.inf

    def _try_all(self) -> None:
        for recipe in self.recipes:
            self._judge(self._enter(recipe))
        while waiting := [trial for trial in self.tried if self._is_worth_repair(trial)]:
            seconds = (self._deadline - time.monotonic()) * (_REPAIR_SHARE if len(waiting) > 1 else 1)
            self._repair(min(waiting, key=self._promise), seconds)
        leader = self.leader
        for simplification in self.simplifications if leader else ():
            if leader and not any(simplification.steps[-1] in trial.recipe.steps for trial in self.tried):
                self._judge(self._enter(leader.recipe.after(simplification)), leader)

    def _enter(self, recipe: Recipe, speed: Speed | None = None) -> Trial:
        """Build a recipe, and time it if that decides, unless its `speed` is known."""
        if known := next((trial for trial in self.tried if trial.recipe.steps == recipe.steps), None):
            return known
        trial = Trial(recipe, speed=speed)
        with self._refusable(trial):
            trial.size, changes = self.trials.size(recipe)
            if recipe.steps and not changes and not self.is_fixed:
                trial.remark = "changes nothing"
            elif trial.size > self.most_bytes:
                trial.remark = "over the budget's size"
            elif self.goal == "speed" and not speed:
                self._time(trial)
        self.tried.append(trial)
        if trial.remark:
            self._tell(trial)
        return trial

    def _time(self, trial: Trial, attempt: int = 0) -> None:
        speed = self.trials.speed(trial.recipe, attempt)
        if isinstance(speed, Speed):
            trial.speed = speed
        elif self.goal == "speed":
            trial.remark = speed

    @contextlib.contextmanager
    def _refusable(self, trial: Trial) -> Iterator[None]:
        try:
            yield
        except (BuildError, ChildDied) as failure:
            error = failure if isinstance(failure, BuildError) else BuildError(f"the runtime {failure}")
            if self.is_fixed:
                raise error from None
            trial.passed, trial.remark = False, error.what
            self.error = error if trial.recipe == UNNARROWED or not self.error else self.error

    def _judge(self, trial: Trial, rival: Trial | None = None) -> None:
        """With a `rival`, it must beat that one by more than the noise."""
        if trial.remark or trial.passed is not None:
            return
        was_behind = trial.is_behind
        trial.is_behind = not self._may_lead(trial) or bool(rival and not self._beats(trial, rival))
        if not trial.is_behind:
            with self._refusable(trial):
                trial.mark, trial.passed = self.score(trial.recipe, 0)
        if not (was_behind and trial.is_behind):
            self._tell(trial)

    def score(self, recipe: Recipe, reserve: float) -> tuple[Mark, bool]:
        """Its mark, and whether it passes on the samples that are chosen on."""
        if not self.is_fixed:
            mark = self._mark(recipe, self.split.screening)
            if self.gate.is_hopeless(mark):
                return mark, False
        mark = self._mark(recipe, self.split.choosing)
        return mark, self.gate.passes(mark, reserve)

    def _cost(self, trial: Trial) -> float:
        return (trial.speed and trial.speed.time if self.goal == "speed" else trial.size) or math.inf

    def _beats(self, trial: Trial, other: Trial) -> bool:
        speeds = [each.speed for each in (trial, other) if each.speed and self.goal == "speed"]
        gain = max(_LEAST_GAIN[self.goal], math.hypot(*(speed.noise for speed in speeds)))
        return self._cost(trial) * (1 + gain) < self._cost(other)

    def _may_lead(self, trial: Trial) -> bool:
        leader = self.leader
        if leader and leader is not self._holder and leader.recipe.narrowing:
            return self._cost(trial) * (1 + _LEAST_LEAD) < self._cost(leader)
        return not leader or self._beats(trial, leader)

    def _is_worth_repair(self, trial: Trial) -> bool:
        has_failed = trial.passed is False and not trial.remark and not trial.is_repaired
        return has_failed and bool(trial.recipe.narrowing) and self._may_lead(trial)

    def _promise(self, trial: Trial) -> float:
        """Its likely cost after a repair. The further it misses the gate, the more of its gain it will lose."""
        assert trial.mark
        allowed, loss = max(self.gate.allowed_loss, 0), self.gate.loss(trial.mark)
        staying = math.sqrt(allowed / loss) if loss > allowed and not trial.mark.overflows else 1
        return staying * self._cost(trial) + (1 - staying) * self._full_cost(trial)

    def _full_cost(self, trial: Trial) -> float:
        """The cost of keeping every layer."""
        cost = min((self._cost(each) for each in self.tried if not each.recipe.narrowing), default=math.inf)
        return cost if math.isfinite(cost) else 2 * self._cost(trial)

    def _repair(self, trial: Trial, seconds: float) -> None:
        trial.is_repaired = True
        with self._refusable(trial):
            best = self._best_method(trial)
            if best.passed and not self.is_fixed:
                return
            best.is_repaired = True
            recipe, leader, affordable = best.recipe, self.leader, 1.0
            if leader and not self.is_fixed and (gain := self._full_cost(best) - self._cost(best)) > 0:
                affordable = (self._cost(leader) / (1 + _LEAST_LEAD) - self._cost(best)) / gain
            layers = self.trials.layers(recipe, self.goal)
            repair = Repair(recipe, Search(layers, _Scorer(self, recipe, layers), seconds, affordable=affordable))
            self.repairs.append(repair)
            try:
                repair.ending = repair.search.run()
                self.cut_short |= repair.search.cut_short
            finally:
                self._take(repair)

    def _best_method(self, trial: Trial) -> Trial:
        """Of a recipe and its alternatives, the one that loses least on a few samples."""
        if not trial.recipe.alternatives:
            return trial
        screening = self.split.screening
        losses = {trial: self.gate.loss(self._mark(trial.recipe, screening))}
        for recipe in trial.recipe.alternatives:
            other = self._enter(recipe, trial.speed)
            if not other.remark:
                other.mark = self._mark(recipe, screening)
                losses[other] = self.gate.loss(other.mark)
                other.passed, other.is_repaired, other.is_derived = False, True, True
                if not self.gate.is_hopeless(other.mark) and losses[other] == min(losses.values()):
                    other.mark, other.passed = self.score(recipe, 0)
                self._tell(other)
                if other.passed:
                    return other
        return min(losses, key=losses.__getitem__)

    def _take(self, repair: Repair) -> None:
        """Enter the best list that a repair found, even if time has run out."""
        if not repair.search.trials or not (best := repair.search.best).passed or not best.kept:
            return
        memory, recipe = self.trials.memory, repair.recipe.with_parameters(**{KEY: repair.names(best.kept)})
        deadline, memory.deadline = memory.deadline, math.inf
        trial = self._enter(replace(recipe, name=_name_keeping(repair.recipe, best.kept)))
        if not trial.remark:
            trial.mark, trial.passed = self._mark(recipe, self.split.choosing), True
            trial.is_repaired = trial.is_derived = True
        memory.deadline = deadline

    def _confirm(self, leader: Trial) -> bool:
        is_new = leader.recipe != self.present
        if is_new and self.goal == "speed" and leader.recipe != UNNARROWED and not self._is_fastest_again(leader):
            return False
        self.held_out = None
        if is_new and leader.recipe.narrowing and self.split.held_out:
            self.say(f"confirming {leader.recipe.name} on the samples that were held out")
            self.held_out = self._mark(leader.recipe, self.split.held_out)
            if not self.gate.passes(self.held_out):
                self.missed_held_out = True
                self._choose_on_all()
                for trial in self.tried:
                    if trial.passed and trial.recipe.narrowing and trial.recipe != self.present:
                        trial.mark = self._mark(trial.recipe, self.split.all)
                        trial.passed = self.gate.passes(trial.mark)
                return False
        if not leader.speed and not self.is_fixed:
            self._time(leader)
        self.say(f"running a build's checks on {leader.recipe.name}")
        with self._refusable(leader):
            self.check(leader.recipe)
        return bool(leader.passed)

    def _is_fastest_again(self, leader: Trial) -> bool:
        """Of many timings one is fast by luck, so the leader gets a second. Narrowing must pay in both."""
        first = leader.speed
        self._time(leader, attempt=1)
        if leader.remark:
            leader.passed = False
            return False
        assert first and leader.speed
        second = leader.speed
        middle = math.sqrt(first.time * second.time)
        leader.speed = replace(second, time=middle, speedup=second.speedup and 1 / middle)
        rivals = [each for each in self.tried if each.passed and each is not leader]
        rivals = [
            each for each in rivals if each is self._holder or (leader.recipe.narrowing and not each.recipe.narrowing)
        ]
        if not all(self._beats(replace(leader, speed=second), rival) for rival in rivals):
            leader.passed, leader.remark = False, "no faster when it was timed again"
        return bool(leader.passed)

    def _choose_on_all(self) -> None:
        self.split, self.held_out = self.split.merged(), None
        for trial in self.tried:
            trial.is_repaired = trial.is_derived

    def _tell(self, trial: Trial) -> None:
        figures = [f"{trial.speed.speedup:.2f}x"] if trial.speed and trial.speed.speedup else []
        figures += [str(trial.mark)] if trial.mark else []
        self.say(f"{trial.recipe.name}: {', '.join([*figures, trial.outcome])}")


@dataclass
class _Scorer:
    """A recipe's layers, as the search for those to keep sees them."""

    contest: Contest
    recipe: Recipe
    layers: Sequence[Layer]

    def score(self, kept: Sequence[Layer]) -> Candidate:
        contest, is_all = self.contest, len(kept) == len(self.layers)
        recipe = self.recipe.with_parameters(**{KEY: self._names(kept), "optional": True})
        if kept and is_all and not contest.is_fixed:  # that is the model before it was narrowed
            return Candidate(tuple(kept), 0, True, 0, narrows=False)
        is_last_word = contest.is_fixed and not contest.split.held_out
        size, narrows = contest.trials.size(recipe)
        mark, passed = contest.score(recipe, 0 if is_last_word or is_all or not kept else _RESERVE)
        contest.say(f"{_name_keeping(self.recipe, kept)}: {mark}, {'passes' if passed else 'fails'}")
        lower_is_better = contest.trials.accuracy.lower_is_better
        return Candidate(tuple(kept), mark.score, passed, size, narrows, mark.overflows, lower_is_better)

    def sensitivity(self, narrowed: Sequence[Layer]) -> float:
        contest, chosen = self.contest, set(narrowed)
        most = _MOST_PROBED.get(self.recipe.steps[-1].use)
        positions = limited(contest.split.choosing, most) if most else limited(contest.probed, _FEW_PROBED)
        kept = self._names([layer for layer in self.layers if layer not in chosen])
        return contest.trials.sensitivity(self.recipe, kept, self._names(self.layers), tuple(positions))

    def _names(self, kept: Sequence[Layer]) -> list[str]:
        return _names(self.recipe, self.layers, kept)


def _names(recipe: Recipe, layers: Sequence[Layer], kept: Sequence[Layer]) -> list[str]:
    """Its `keep_nodes` with these layers added, in the order of the graph."""
    chosen = set(kept)
    return [*recipe.kept, *(layer.name for layer in layers if layer in chosen)]


def _name_keeping(recipe: Recipe, kept: Sequence[Layer]) -> str:
    return f"{recipe.name}, {counted(len(kept), 'layer')} kept" if kept else recipe.name
