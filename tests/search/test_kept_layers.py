"""The search, on made-up layers whose sensitivities add up."""

import math

import numpy as np
import pytest

from pipeline.search.kept_layers.search import Candidate, Layer, Search


class Additive:
    """The gate passes while the sensitivities of the narrowed layers stay within `budget`. Each call takes a second."""

    def __init__(self, sensitivities, budget, sizes=None, misleading=None):
        self.layers = [
            Layer(f"n{at}", "MatMul", size, size) for at, size in enumerate(sizes or [100] * len(sensitivities))
        ]
        self.sensitivities, self.budget, self.calls = dict(zip(self.layers, sensitivities, strict=True)), budget, 0
        self.seen = self.sensitivities | {
            self.layers[at]: sensitivity for at, sensitivity in (misleading or {}).items()
        }

    def sensitivity(self, narrowed):
        self.calls += 1
        return sum(self.seen[layer] for layer in narrowed)

    def score(self, kept):
        self.calls += 1
        loss = sum(sensitivity for layer, sensitivity in self.sensitivities.items() if layer not in kept)
        return Candidate(tuple(kept), -loss, loss <= self.budget, sum(layer.weight_bytes for layer in kept))

    def search(self, seconds=math.inf):
        search = Search(self.layers, self, seconds, lambda: self.calls)
        return search.run(), search


def names(search):
    return {layer.name for layer in search.best.kept}


@pytest.mark.parametrize("culprit", [1.0, math.inf])
def test_a_few_culprits_among_thousands_take_few_evaluations(culprit):
    sensitivities = [1e-6] * 2000
    sensitivities[3] = sensitivities[1234] = sensitivities[1235] = culprit
    ending, search = (scorer := Additive(sensitivities, 0.5)).search()
    assert (ending, names(search)) == ("found", {"n3", "n1234", "n1235"})
    assert scorer.calls < 90
    assert len(search.trials) <= 8


@pytest.mark.parametrize("seed", range(5))
def test_spread_sensitivity_gives_the_shortest_list(seed):
    sensitivities = np.random.default_rng(seed).lognormal(size=50)
    ending, search = Additive(list(sensitivities), sensitivities.sum() / 3).search()
    assert (ending, search.best.passed) == ("found", True)
    assert len(search.best.kept) == np.sum(np.cumsum(np.sort(sensitivities)) > sensitivities.sum() / 3)
    assert len(search.trials) <= 15


def test_two_light_layers_are_kept_before_a_heavy_one():
    _, search = Additive([3, 2, 2, *[0] * 7], 3, sizes=[10_000, *[10] * 9]).search()
    assert names(search) == {"n1", "n2"}


def test_a_layer_that_only_looked_harmful_is_dropped():
    _, search = Additive([0, 0, 5, 0, 4, 0], 1, misleading={0: 9}).search()
    assert names(search) == {"n2", "n4"}


@pytest.mark.parametrize(
    ("sensitivities", "budget", "ending", "trials"),
    [
        ([1, 1], 2, "passes already", 1),
        ([1, 1], -1, "fails unnarrowed", 2),
        ([1], 0.5, "nothing passes", 2),
        ([1, 2, 3], 0.5, "nothing passes", 4),
    ],
)
def test_the_other_endings(sensitivities, budget, ending, trials):
    found, search = Additive(sensitivities, budget).search()
    assert (found, len(search.trials), search.best.passed) == (ending, trials, ending == "passes already")


@pytest.mark.parametrize("seconds", [0, 1, 5, 12, 30, 60])
def test_the_time_limit_holds_and_leaves_the_best_so_far(seconds):
    sensitivities = np.random.default_rng(0).lognormal(size=100)
    ending, search = (scorer := Additive(list(sensitivities), sensitivities.sum() / 3)).search(seconds)
    assert scorer.calls <= seconds + 1
    assert search.cut_short
    assert ending == ("found" if seconds >= 30 else "out of time")
    assert search.best.passed == (ending == "found")
