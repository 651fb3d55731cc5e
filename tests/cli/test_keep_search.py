"""The search, on made-up layers whose harms add up."""

import math

import numpy as np
import pytest

from pipeline.cli.common.keep_search import Layer, Search, Trial


class Additive:
    """The gate passes while the harms of the narrowed layers stay within `budget`. Each call takes a second."""

    def __init__(self, harms, budget, sizes=None, misleading=None):
        self.layers = [Layer(f"n{at}", "MatMul", sizes[at] if sizes else 100) for at in range(len(harms))]
        self.harms, self.budget, self.calls = dict(zip(self.layers, harms, strict=True)), budget, 0
        self.seen = self.harms | {self.layers[at]: harm for at, harm in (misleading or {}).items()}

    def harm(self, narrowed):
        self.calls += 1
        return sum(self.seen[layer] for layer in narrowed)

    def trial(self, kept):
        self.calls += 1
        loss = sum(harm for layer, harm in self.harms.items() if layer not in kept)
        return Trial(tuple(kept), -loss, loss <= self.budget, sum(layer.weight_bytes for layer in kept))

    def search(self, seconds=math.inf):
        search = Search(self.layers, self, seconds, lambda: self.calls)
        return search.run(), search


def names(search):
    return {layer.name for layer in search.best.kept}


@pytest.mark.parametrize("culprit", [1.0, math.inf])
def test_a_few_culprits_among_thousands_take_few_evaluations(culprit):
    harms = [1e-6] * 2000
    harms[3] = harms[1234] = harms[1235] = culprit
    ending, search = (judge := Additive(harms, 0.5)).search()
    assert (ending, names(search)) == ("found", {"n3", "n1234", "n1235"})
    assert judge.calls < 90
    assert len(search.trials) <= 8


@pytest.mark.parametrize("seed", range(5))
def test_spread_harm_gives_the_shortest_list(seed):
    harms = np.random.default_rng(seed).lognormal(size=50)
    ending, search = Additive(list(harms), harms.sum() / 3).search()
    assert (ending, search.best.passed) == ("found", True)
    assert len(search.best.kept) == np.sum(np.cumsum(np.sort(harms)) > harms.sum() / 3)
    assert len(search.trials) <= 15


def test_two_light_layers_are_kept_before_a_heavy_one():
    _, search = Additive([3, 2, 2, *[0] * 7], 3, sizes=[10_000, *[10] * 9]).search()
    assert names(search) == {"n1", "n2"}


def test_a_layer_that_only_looked_harmful_is_dropped():
    _, search = Additive([0, 0, 5, 0, 4, 0], 1, misleading={0: 9}).search()
    assert names(search) == {"n2", "n4"}


@pytest.mark.parametrize(
    ("harms", "budget", "ending", "trials"),
    [
        ([1, 1], 2, "passes already", 1),
        ([1, 1], -1, "fails unnarrowed", 2),
        ([1], 0.5, "nothing passes", 2),
        ([1, 2, 3], 0.5, "nothing passes", 4),
    ],
)
def test_the_other_endings(harms, budget, ending, trials):
    found, search = Additive(harms, budget).search()
    assert (found, len(search.trials), search.best.passed) == (ending, trials, ending == "passes already")


@pytest.mark.parametrize("seconds", [0, 1, 5, 12, 30, 60])
def test_the_time_limit_holds_and_leaves_the_best_so_far(seconds):
    harms = np.random.default_rng(0).lognormal(size=100)
    ending, search = (judge := Additive(list(harms), harms.sum() / 3)).search(seconds)
    assert judge.calls <= seconds + 1
    assert search.cut_short
    assert ending == ("found" if seconds >= 30 else "out of time")
    assert search.best.passed == (ending == "found")
