"""Checking that a server may join requests along their first axis, and cut the outputs along theirs."""

from typing import Any

import numpy as np

from pipeline.api import Tensors
from pipeline.backends.base import Opening
from pipeline.checks.tolerance import OTHER_RUNTIME, Tolerance, measure
from pipeline.checks.trial import Trial
from pipeline.errors import BuildError
from pipeline.graph import dataflow
from pipeline.runtimes.refusal import Refused
from pipeline.util.text import shape_text

FREE_BATCH = 'free the batch with set_batch and size = "batch", or else set max_batch_size = 0'

_LOUDER = 8
"""One request that is this much larger than another outweighs it in a mean or a maximum."""


def check_batching(opening: Opening, trial: Trial, largest: int) -> None:
    """Raises unless each request gets the answer that it would get alone."""
    first, last = (_rows(trial.feeds[0], rows) for rows in (np.s_[:1], np.s_[-1:]))
    requests = [first, last][:largest]
    try:
        with opening as session:
            *answers, together = session.run_all([*requests, _joined(*requests)])
    except Refused as refusal:
        what = f"the model does not run on a batch of {len(requests) if refusal.sample else 1}, as Triton may give it"
        raise BuildError(what, details=refusal.details, fix=FREE_BATCH) from None
    artifact = trial.artifact
    tolerance = max(artifact.arithmetic, OTHER_RUNTIME)
    # Another batch size has other kernels, whose rounding can turn a decision, and other random draws.
    is_steady = not (trial.unstable or artifact.decisions or artifact.random_outputs)
    for name, array in together.items():
        row = (1, *array.shape[1:])
        if array.shape[:1] != (len(requests),) or any(answer[name].shape != row for answer in answers):
            what = (
                f'the first axis of "{name}" is no batch: it is {shape_text(array.shape)} for {len(requests)} requests'
            )
            raise BuildError(what, fix=FREE_BATCH)
        if is_steady:
            _require_same(name, np.concatenate([answer[name] for answer in answers]), array, tolerance)
    if largest > 1:
        _check_neighbours(trial, first, [last, _changed(first, _LOUDER), _changed(last, -_LOUDER)], tolerance)


def _check_neighbours(trial: Trial, request: Tensors, neighbours: list[Tensors], tolerance: Tolerance) -> None:
    """Keep a request in its place in a batch of two, and change the other. Kernels and random draws stay the same.

    A decision hides most changes, so what goes into each is compared too.
    """
    artifact = trial.artifact
    reads = (name for node in artifact.decisions for name in dataflow.reads(node))
    names = list(dict.fromkeys([*artifact.outputs, *(name for name in reads if name in artifact.varying)]))
    [three] = artifact.run([_joined(request, request, request)], names) if artifact.decisions else [{}]
    for place in (0, 1):
        [twins] = artifact.run([_joined(request, request)], names, keep=True)
        batched = [name for name in names if name in artifact.outputs or _is_batched(twins[name], three[name])]
        for neighbour in neighbours:
            pair = (neighbour, request) if place else (request, neighbour)
            try:
                [results] = artifact.run([_joined(*pair)], names, keep=True)
            except Refused:  # the model does not take the invented request
                continue
            for name in batched:
                _require_same(name, twins[name][place : place + 1], results[name][place : place + 1], tolerance)


def _is_batched(of_two: Any, of_three: Any) -> bool:
    """Whether an inner tensor has a row for each request."""
    if not (isinstance(of_two, np.ndarray) and of_two.dtype.kind == "f"):
        return False
    return bool(of_two.shape[:1] == (2,) and np.shape(of_three) == (3, *of_two.shape[1:]))


def _require_same(name: str, alone: Any, joined: Any, tolerance: Tolerance) -> None:
    if np.array_equal(alone, joined, equal_nan=alone.dtype.kind == "f"):
        return
    if fault := measure(alone, joined, tolerance).fault:
        raise BuildError(
            f'requests that Triton joins would change each other\'s results: "{name}" {fault}', fix=FREE_BATCH
        )


def _rows(feed: Tensors, rows: slice) -> Tensors:
    return {name: array[rows] for name, array in feed.items()}


def _joined(*requests: Tensors) -> Tensors:
    return {name: np.concatenate([each[name] for each in requests]) for name in requests[0]}


def _changed(request: Tensors, factor: int) -> Tensors:
    """Another request, since real samples may hold only one. Integers only change places, as they may be indices."""
    rolled = {name: np.roll(array, 1) for name, array in request.items()}
    with np.errstate(over="ignore"):
        return {name: array * factor if array.dtype.kind == "f" else array for name, array in rolled.items()}
