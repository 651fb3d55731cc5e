"""FP16 on inputs that the comparison left out: the other real samples, and the ranges that a guess cannot rule out."""

import re
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from pipeline.checks.baseline import Baseline
from pipeline.checks.cases import Case, Cases, Finding
from pipeline.checks.compare import ChainComparison
from pipeline.checks.guess import GUESSES, value_range
from pipeline.checks.input_settings import settings_after
from pipeline.checks.locate import overflowing_nodes
from pipeline.checks.model_file import Values, only
from pipeline.checks.real_samples import RealSamples
from pipeline.checks.sections import Section
from pipeline.checks.shapes import shapes_of
from pipeline.checks.subject import Subject
from pipeline.checks.tolerance import FP16, is_float, measure
from pipeline.checks.transition import Transition, trace
from pipeline.manifest.model import Verify
from pipeline.runtimes.refusal import Refused
from pipeline.util.process import ChildDied
from pipeline.util.text import some_quoted
from pipeline.util.toml_text import toml_value

_PIXELS, _PCM = (0, 255), (-32768, 32767)
_SOUND = re.compile("audio|wav|pcm|speech", re.IGNORECASE)
_IMAGE = re.compile("image|img|pixel|frame", re.IGNORECASE)
_COMPUTED = re.compile("past|cache|state|hidden|embed|feat|mel|latent|logit|noise", re.IGNORECASE)


def overflow_beyond_samples(subject: Subject) -> Cases[None]:
    ends = subject.ends
    for section in subject.sections:
        steps = [step for step in section.plan.transitions if _narrows_to_fp16(step)]
        if not steps or not isinstance(section.baseline, Baseline):
            continue
        start = ends.transitions.index(section.plan.transitions[0])
        if subject.real and subject.verify.inputs:
            if section.is_real:
                yield from _on_further_samples(subject, subject.real, section, start)
        elif not section.is_real and not any(step.reference for step in ends.transitions[:start]):
            verify = settings_after(subject.verify, ends.source, ends.transitions[:start])
            is_fed = {
                trace(ends.transitions[start:], name) for name in ends.artifact.inputs if _is_passed(subject, name)
            }
            feed = only(section.baseline.samples[0], section.plan.source.inputs)
            if ranges := {name: each for name, each in _open_ranges(section, feed, verify) if name in is_fed}:
                yield from _at_wide_ranges(section, steps[0], feed, ranges, subject.settings.seed)


def _narrows_to_fp16(step: Transition) -> bool:
    return step.stage.changes == "precision" and step.after.float_arithmetic == FP16 != step.before.float_arithmetic


def _is_passed(subject: Subject, name: str) -> bool:
    """Whether the artifact's input holds what the source's did, which is not so behind `preprocess`."""
    for step in reversed(subject.ends.transitions):
        if name not in step.after.inputs or not step.takes_the_same(name):
            return False
        name = step.origin(name) or ""
    return True


def _open_ranges(section: Section, feed: Values, verify: Verify) -> Iterator[tuple[str, tuple[int, int]]]:
    """The float inputs that may take raw pixels or sound, each with the range that such data comes in."""
    sizes = shapes_of(feed)
    for name, shape in sizes.items():
        if name in verify.ranges or name in verify.values or _COMPUTED.search(name) or not is_float(feed[name].dtype):
            continue
        is_picture = len(shape) >= 4 and not {1, 3}.isdisjoint((shape[1], shape[-1]))
        spread = value_range(section.plan.source, name, feed[name].dtype, sizes, GUESSES[1])
        if spread == "normal" and _SOUND.search(name):
            yield name, _PCM
        elif spread == (0, 1) or (spread == "normal" and (is_picture or _IMAGE.search(name))):
            yield name, _PIXELS


def _at_wide_ranges(
    section: Section, step: Transition, feed: Values, ranges: dict[str, tuple[int, int]], seed: int
) -> Iterator[Case]:
    plan, rng = section.plan, np.random.default_rng(seed)
    index = plan.transitions.index(step)
    wide = feed | {
        name: np.asarray(rng.uniform(*each, feed[name].shape), feed[name].dtype) for name, each in ranges.items()
    }
    feeds = plan.feeds_around(index, wide)
    origins = {name: origin for name in plan.compared[index + 1] if (origin := step.origin(name))}
    with suppress(Refused, ChildDied):
        expected = step.before.run([feeds[0]], list(origins.values()))[0]
        actual = step.after.run([feeds[1]], list(origins))[0]
        faulty = [name for name, origin in origins.items() if measure(expected[origin], actual[name], FP16).fault]
        nodes = overflowing_nodes([step], [feeds[0]], faulty, "", share=1) if faulty else []
        if nodes:
            name, (low, high) = next(iter(ranges.items()))
            line = toml_value({"ranges": {each: [-1, 1] for each in ranges}})
            text = (
                f'after {step.stage.label}, {some_quoted(nodes)} overflows FP16 if "{name}" runs from {low} to {high}'
            )
            fix = f"add verify = {line} with the inputs' true ranges"
            yield Case(Finding.GAP, f"{text}, which nothing rules out", fix=fix, narrows=True)


def _on_further_samples(subject: Subject, real: RealSamples, section: Section, start: int) -> Iterator[Case]:
    plan, ends = section.plan, subject.ends
    for more in real.further():
        moved = more.at(start, ends.transitions)
        if not (feeds := moved and section.sampler.usable(moved)):
            continue
        try:
            samples = plan.source.run(feeds.samples, plan.fetched[0])
        except (Refused, ChildDied):
            continue
        for case in ChainComparison(plan, Baseline(feeds, samples), subject.settings, {}).run():
            if case.finding in (Finding.FAULT, Finding.DRIFT):
                yield case
