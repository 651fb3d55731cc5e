"""The typed records: what they accept, and that their annotations alone decide it."""

import json
from typing import NotRequired, TypedDict

import pytest

from pipeline.artifact.checks import Checks
from pipeline.artifact.index import parse_index
from pipeline.artifact.last_run import LastRun, TaskRun
from pipeline.store.json_spec import FilePath, validate

SCORE = {"metric": "top1", "samples": 9, "source": None, "artifact": 1, "passed": True, "runtime": "onnxruntime"}


class Row(TypedDict):
    path: FilePath
    sizes: dict[str, list[int]]
    score: float | None
    note: NotRequired[str]


ROW = {"path": "a/b", "sizes": {"x": [1]}, "score": 1}


@pytest.mark.parametrize(
    ("change", "place"),
    [
        ({"path": "../b"}, "path"),
        ({"sizes": {"x": [1, -1]}}, r"sizes\[1\]"),
        ({"sizes": {"x": "12"}}, "sizes"),
        ({"sizes": None}, "sizes"),
        ({"score": "1"}, "score"),
        ({"note": 3}, "note"),
    ],
)
def test_a_value_of_another_type_is_refused_by_its_place(change, place):
    with pytest.raises(ValueError, match=f"^{place} is malformed"):
        validate(ROW | change, Row)


def test_only_filling_makes_up_for_an_absent_field():
    assert validate({"path": "a", "note": 3}, Row, fill=True) == {"path": "a", "sizes": {}, "score": None}
    with pytest.raises(ValueError, match="sizes"):
        validate({"path": "a"}, Row)
    with pytest.raises(ValueError, match="path"):
        validate({}, Row, fill=True)


def test_the_keys_of_a_later_release_pass_through_an_index():
    entry = {"model": "m", "target": "t", "later": [1], "steps": [{"use": "slim", "later": 2}]}
    index = parse_index(json.dumps({"format": 1, "artifacts": [entry], "later": 3}).encode(), "index.json")
    (read,) = index["artifacts"]
    assert (read["later"], read["steps"][0]["later"], index["later"]) == ([1], 2, 3)


def test_checks_are_read_as_they_were_written_with_the_weakest_part_on_top():
    parts = {
        "a": {"equivalence": {"verdict": "close", "method": "run"}, "backend": {"verdict": "ran"}, "accuracy": SCORE},
        "b": {"equivalence": {"verdict": "unverified", "reason": "why"}, "backend": {"verdict": "ran", "later": 1}},
    }
    checks = Checks.combined({name: records | {"checked": None} for name, records in parts.items()})
    document = json.loads(checks.to_bytes())
    assert list(document) == ["format", "equivalence", "backend", "accuracy", "parts"] and document["parts"] == parts
    assert document["equivalence"] == {"verdict": "unverified", "part": "b", "method": "run", "reason": 'part "b": why'}
    assert Checks.of(document) == checks


@pytest.mark.parametrize(("direction", "weakest"), [({}, "low"), ({"lower_is_better": True}, "high")])
def test_the_worst_score_of_the_parts_is_on_top(direction, weakest):
    verdicts = {"equivalence": {"verdict": "close"}, "backend": {"verdict": "ran"}}
    scores = {"low": 0.1, "high": 0.9}
    parts = {name: verdicts | {"accuracy": SCORE | direction | {"artifact": each}} for name, each in scores.items()}
    assert Checks.combined(parts).accuracy["part"] == weakest


def test_a_spoilt_record_never_counts_as_verified():
    checks = Checks.of({"equivalence": {"verdict": "identical", "not_run": "nms"}, "backend": {"verdict": "ran"}})
    assert (checks.equivalence, checks.backend, checks.verified_by) == ({}, {"verdict": "ran"}, "")


@pytest.mark.parametrize("count", [0, 2])
def test_the_last_run_is_json_whatever_its_texts_hold(tmp_path, monkeypatch, count):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "build").mkdir()
    task = TaskRun("fetch:m", "fetch", "m", "failed", '100%s "é"\n\udcff', 0.12345)
    LastRun([task] * count, 'a "b"').write()
    tasks = [task._asdict() | {"seconds": 0.123}] * count
    assert json.loads((tmp_path / "build/last-run.json").read_bytes()) == {
        "format": 1,
        "error": 'a "b"',
        "tasks": tasks,
    }
