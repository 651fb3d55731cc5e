"""A runtime is opened once, run often and closed, and its crashes and hangs stay in its child process."""

import os
from functools import partial

import numpy as np
import pytest

from pipeline import runtimes
from pipeline.backends import loading, runner
from pipeline.backends.loading import BackendSession
from pipeline.runtimes.refusal import Refused
from pipeline.runtimes.session import Session
from pipeline.util.process import ChildDied
from tests.backends.logged_model import Logged, crash_if_damaged, damage, damage_and_crash
from tests.backends.shipping import PROGRAMS, target_model, written
from tests.models import parse


@pytest.fixture
def log(tmp_path):
    return tmp_path / "log"


def logged(log, name, kind=Session, **settings):
    return kind(partial(Logged, log, name), "logged", **settings)


def test_several_models_are_each_loaded_once_and_closed(log):
    with logged(log, "a") as first, logged(log, "b") as second:
        counts = [session.run({})["runs"] for session in (first, second, first, first, second)]
    assert counts == [1, 1, 2, 3, 2]
    assert log.read_text().split() == ["+a", "+b", "-b", "-a"]


def test_a_kept_model_is_taken_over_until_another_is_loaded(log):
    for name, keep_as in ("a", "key"), ("a", "key"), ("b", ""), ("a", "key"), ("c", ""):
        with logged(log, name, keep_as=keep_as):
            pass
    assert log.read_text().split() == ["+a", "-a", "+b", "-b", "+a", "-a", "+c", "-c"]


def test_a_refusal_names_its_feed_and_leaves_the_session_open(log):
    with logged(log, "a") as session:
        with pytest.raises(Refused) as raised:
            session.run_all([{}, {}, {"refuse": True}])
        assert (raised.value.sample, session.run({})) == (2, {"runs": 3})


def test_a_crash_costs_only_the_session_that_caused_it(log):
    with logged(log, "a") as bystander:
        with pytest.raises(ChildDied, match="SIGABRT"), logged(log, "b") as session:
            session.run({"crash": True})
        assert bystander.run({}) == {"runs": 1}


def test_a_hang_is_stopped_and_not_tried_again(log, monkeypatch):
    with logged(log, "a", BackendSession) as session:
        monkeypatch.setenv("ZOOMAKE_TIMEOUT", "0.2")
        with pytest.raises(Refused, match=r"logged did not finish in 0\.2 s"):
            session.run({"hang": True})
    assert log.read_text().split() == ["+a"]


def test_damage_is_blamed_neither_on_the_next_runtime_nor_on_the_next_model():
    other = loading.call("second", crash_if_damaged)
    loading.call("first", damage)
    assert loading.call("second", crash_if_damaged) == other != runtimes.call(os.getpid)
    assert loading.call("first", crash_if_damaged) != other
    with pytest.raises(Refused, match="first was killed by SIGABRT"):
        loading.call("first", damage_and_crash)


def test_damage_that_shows_on_closing_is_blamed_on_the_model_that_did_it(log):
    with logged(log, "innocent") as session:
        session.run({})
        runtimes.call(damage, runtime="logged")
    with pytest.raises(ChildDied, match="SIGABRT"), logged(log, "guilty") as session:
        session.run({"damage": True})


@pytest.mark.parametrize(
    "backend",
    ["onnxruntime", "opencv", "openvino", "triton", *(pytest.param(name, marks=pytest.mark.slow) for name in PROGRAMS)],
)
def test_two_models_of_a_backend_feed_each_other(tmp_path, require, backend):
    require(*PROGRAMS.keys() & {backend})
    first, second = (
        target_model(tmp_path, parse(f"g (float[1, 4] x) => (float[1, 4] y) {{ y = {operator}(x) }}"), backend)
        for operator in ("Exp", "Tanh")
    )
    states = [np.float32([[-2, -1, 0, 1]])]
    with runner.open(first, written(first)) as encoder, runner.open(second, written(second)) as decoder:
        for _ in range(3):
            states.append(decoder.run({"x": encoder.run({"x": states[-1]})["y"]})["y"])
    np.testing.assert_allclose(states[1:], np.tanh(np.exp(states[:-1])), atol=1e-5)
