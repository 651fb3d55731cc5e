"""Checking the standard tail of `append_nms` against the NumPy reference."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.checks.link import NMS_OUTPUTS, Link
from pipeline.checks.nms_reference import detect
from pipeline.checks.route import NMS_INPUTS
from pipeline.checks.snapshot import Values, only
from pipeline.checks.tolerance import EXACT, FP16, ROUNDING, Gap, measure

_CROWD = 4
"""Candidates for each detection in the crowded scene."""


@dataclass(frozen=True)
class TailResult:
    sample: int
    gaps: dict[str, Gap]
    close_call: bool


def check_tail(link: Link, samples: list[Values], seed: int) -> Iterator[TailResult]:
    """Run the tail on the trunk's results, and on invented ones: a detector finds little in noise."""
    assert link.nms
    trunk = [link.successor(link.nms[role]) or link.nms[role] for role in NMS_INPUTS]
    scenes = [(index, [values[name] for name in trunk]) for index, values in enumerate(samples)]
    scenes += [(0, scene) for scene in _invented(scenes[0][1], link, seed)]
    for index, tensors in scenes:
        reference = detect(tensors[0], tensors[1], tensors[2], link.nms)
        pins = dict(zip(trunk[:2], tensors, strict=False))
        actual = link.after.run_pinned(only(samples[index], link.after.inputs), pins, NMS_OUTPUTS)
        boxes = FP16 if actual["nmsed_boxes"].itemsize < 4 else ROUNDING
        gaps = {
            name: measure(reference.outputs[name], actual[name], boxes if name == "nmsed_boxes" else EXACT)
            for name in NMS_OUTPUTS
        }
        yield TailResult(index, gaps, reference.close_call)


def _invented(real: list[Any], link: Link, seed: int) -> Iterator[list[Any]]:
    """A scene with fewer candidates than rows, and one whose candidates are many and lie next to each other."""
    assert link.nms
    encodings, scores, anchors = real
    rng = np.random.default_rng(seed)
    boxes = rng.standard_normal(encodings.shape).astype(encodings.dtype)
    batch, count = scores.shape[:2]
    for candidates in (link.nms["max_detections"] // 2 + 1, link.nms["max_detections"] * _CROWD):
        threshold = link.nms["score_threshold"]
        invented = np.zeros(scores.shape, scores.dtype).reshape(batch, count, -1)
        for image in invented:
            near = image[rng.integers(max(count - candidates, 0) + 1) :][:candidates]
            near[:] = rng.uniform(0, threshold, near.shape) if threshold > 0 else 0
            for row in near:
                labels = rng.choice(min(len(row), 3), 2)
                row[labels] = threshold + abs(1 - threshold) * rng.uniform(-0.2, 1, 2)
        yield [boxes, invented.reshape(scores.shape), anchors]
