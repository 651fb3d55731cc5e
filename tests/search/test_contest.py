"""The search among recipes, on made-up ones whose times and losses are known."""

import math

import pytest

from pipeline.errors import BuildError
from pipeline.manifest.model import Accuracy, StepUse
from pipeline.search.contest import Contest
from pipeline.search.gate import Gate, Mark, Split
from pipeline.search.kept_layers.search import Layer
from pipeline.search.recipes import UNNARROWED, Recipe
from pipeline.search.trials import Memory, Speed

SAMPLES = 40
SPLIT = Split.of(SAMPLES)


def recipe(name):
    return Recipe(name, (StepUse("quantize", {"name": name, "keep_nodes": []}),))


class MadeUp:
    """Each recipe has its time and each layer's harm. A kept layer costs its share of the time saved."""

    accuracy, feed_count = Accuracy("x.npz", "cosine", min=0.99), SAMPLES

    def __init__(self, recipes, savings=(1, 1, 1, 1), noise=0.03, unseen=1, again=None, stop_at=None):
        self.recipes, self.noise, self.unseen, self.again, self.stop_at = recipes, noise, unseen, again, stop_at
        self.all_layers = [Layer(f"n{at}", "MatMul", 100, saving) for at, saving in enumerate(savings)]
        self.memory, self.scored = Memory(), []

    def facts(self, recipe, kept=None):
        if not recipe.steps:
            return 1, 0
        time, harms = self.recipes[recipe.steps[-1].parameters["name"]]
        kept = recipe.kept if kept is None else kept
        lost = sum(each.saving for each in self.all_layers if each.name in kept) / sum(
            x.saving for x in self.all_layers
        )
        return time + (1 - time) * lost, sum(harm for at, harm in enumerate(harms) if f"n{at}" not in kept)

    def size(self, recipe):
        if recipe.name == self.stop_at:
            raise KeyboardInterrupt
        return self.memory.recall(recipe.steps, lambda: (100, True))

    def speed(self, recipe, attempt=0):
        time = self.again if attempt and self.again else self.facts(recipe)[0]
        return Speed(time, self.noise, time, 1 / time)

    def mark(self, recipe, positions):
        self.scored.append((recipe.name, len(positions)))
        hardness = sum(self.unseen if at in SPLIT.held_out else 1 for at in positions) / len(positions)
        return Mark(1 - self.facts(recipe)[1] * hardness, 1, len(positions))

    def layers(self, recipe, goal):
        return self.all_layers

    def sensitivity(self, recipe, kept, all_names, positions):
        return self.facts(recipe, kept)[1]

    def search(self, refused="", deadline=math.inf):
        def check(found):
            if found.name == refused:
                raise BuildError("the budget is missed")

        contest = Contest(self, "speed", UNNARROWED, list(map(recipe, self.recipes)), check, lambda line: None)
        contest.run(deadline)
        return contest


HARMLESS = [0.001] * 4


def test_the_fastest_that_passes_wins_and_a_slower_one_is_never_scored():
    trials = MadeUp({"a": (0.6, HARMLESS), "b": (0.4, HARMLESS), "c": (0.5, HARMLESS), "ruin": (0.3, [1] * 4)})
    contest = trials.search()
    assert (contest.winner.recipe.name, contest.held_out.samples) == ("b", 20)
    assert "c" not in dict(trials.scored) and max(count for name, count in trials.scored if name == "ruin") == 6


@pytest.mark.parametrize(
    "trials",
    [
        MadeUp({"a": (0.97, HARMLESS)}),
        MadeUp({"a": (0.85, HARMLESS)}, noise=0.2),
        MadeUp({"a": (0.7, HARMLESS)}, again=1.0),
    ],
)
def test_a_gain_within_the_noise_changes_nothing(trials):
    assert trials.search().winner.recipe == UNNARROWED


def test_harm_is_weighed_against_the_time_that_a_layer_saves():
    contest = MadeUp({"a": (0.3, [0.007, 0.004, 0.004, 0])}, savings=(100, 1, 1, 20)).search()
    assert contest.winner.recipe.kept == ["n1", "n2"]


def test_a_repair_is_made_for_a_small_lead_over_another_narrow_recipe():
    trials = MadeUp({"safe": (0.52, HARMLESS), "frail": (0.48, [0.02, 0, 0, 0])}, savings=(1, 9, 10, 10))
    assert trials.search().winner.recipe.kept == ["n0"]


def test_the_better_score_wins_a_tie():
    contest = MadeUp({"safe": (0.5, HARMLESS), "fast": (0.48, [0.002] * 4)}).search()
    assert contest.leader.recipe.name == "fast"
    contest.leader.speed = Speed(0.495, 0.03, 0.495, 1 / 0.495)
    assert contest.leader.recipe.name == "safe"


def test_a_repair_that_would_lose_the_lead_is_given_up():
    contest = MadeUp({"safe": (0.5, HARMLESS), "frail": (0.4, [1, 1, 1, 0])}).search()
    assert contest.winner.recipe.name == "safe" and not any(trial.recipe.kept for trial in contest.tried)


def test_a_choice_that_fails_on_the_held_out_samples_is_made_again_on_all():
    contest = MadeUp({"a": (0.3, [0.006, 0.002, 0, 0])}, unseen=3).search()
    assert (contest.winner.recipe.kept, contest.missed_held_out, contest.held_out) == (["n0"], True, None)


def test_the_next_best_wins_if_a_build_refuses_the_best():
    assert MadeUp({"a": (0.4, HARMLESS), "b": (0.6, HARMLESS)}).search(refused="a").winner.recipe.name == "b"


def test_ctrl_c_keeps_the_best_so_far():
    contest = MadeUp({"a": (0.6, HARMLESS), "b": (0.4, HARMLESS)}, stop_at="b").search()
    assert (contest.winner.recipe.name, contest.interrupted, contest.held_out.samples) == ("a", True, 20)


def test_nothing_is_begun_after_the_time_limit():
    contest = MadeUp({"a": (0.6, HARMLESS)}).search(deadline=0)
    assert (contest.winner.recipe, contest.cut_short) == (UNNARROWED, True)


@pytest.mark.parametrize("count", [1, 3, 4, 9, 64, 65, 1000])
def test_calibration_never_sees_a_held_out_sample(count):
    split = Split.of(count)
    calibrated = {at * count // split.calibrated for at in range(split.calibrated)}
    assert calibrated <= set(split.choosing) and split.all == tuple(range(count))
    assert len(split.held_out) >= (count // 2 if count > 3 else 0)


def test_hard_samples_are_judged_by_the_loss_to_the_source():
    gate = Gate(Accuracy("x.npz", "top1", min=0.78), source=0.8)
    assert gate.passes(Mark(0.69, 0.7, 100)) and not gate.passes(Mark(0.87, 0.9, 100))
    assert not gate.is_hopeless(Mark(4 / 6, 5 / 6, 6))
    assert gate.can_tell(Mark(0.8, 0.8, 50)) and not gate.can_tell(Mark(0.8, 0.8, 40))
    words = Gate(Accuracy("x.npz", "wer", max=0.1), source=0.06)
    assert words.passes(Mark(0.23, 0.2, 10)) and not words.passes(Mark(0.05, 0.0, 10))
