"""What counts as one run of a decoder, in sessions whose seconds are made up."""

from types import SimpleNamespace

import pytest

from pipeline.measure.timing import Effort
from pipeline.work.timing import _Loaded, _round


def decoder(first, later):
    return _Loaded(SimpleNamespace(time=lambda feeds, by_cpu: sum(feeds)), [later], [first])


@pytest.mark.parametrize(("later_tokens", "latency", "speedup"), [(0, 1, 4), (10, 110, 0.5)])
def test_a_slow_first_token_can_outweigh_quick_later_ones(later_tokens, latency, speedup):
    figures = _round([decoder(100, 1)], [decoder(15, 4)], Effort(later_tokens=later_tokens))
    assert (figures["latency"], figures["speedup"]) == (latency, speedup)
