"""Cases for the sizes that the user names: in `verify`, by real samples, or in the backend's profile."""

from dataclasses import replace

import numpy as np

from pipeline.checks.cases import Cases
from pipeline.checks.ends import ChainEnds
from pipeline.checks.model_file import Values, only
from pipeline.checks.resizing import Sizes, named_shapes
from pipeline.checks.subject import Subject
from pipeline.graph.declared import could_equal
from pipeline.graph.interface import shape_of
from pipeline.manifest.model import Verify


def named_sizes(subject: Subject) -> Cases[None]:
    if not subject.result:
        return
    check, artifact, real = subject.sections[-1].size_check, subject.ends.artifact, subject.real
    sizes = list(subject.sizes)
    if any(section.changes_sizes for section in subject.sections):
        sizes += [("the backend's profile", each) for each in subject.profile]
    feeds = [only(values, artifact.inputs) for values in subject.result.samples]
    named = [named_shapes(each, artifact, feeds[0], key) for key, each in sizes]
    ran = list(map(_shapes, feeds))
    for shapes in named:
        if shapes not in ran:
            yield from check.try_shapes(feeds, shapes)
    samples = real.feeds.samples if real and real.position else []
    if samples and check.axes and _shapes(samples[0]) not in ran:
        yield from check.try_feed(samples[0])


def _shapes(feed: Values) -> dict[str, list[int]]:
    return {name: list(np.shape(value)) for name, value in feed.items()}


def split_sizes(verify: Verify, ends: ChainEnds) -> tuple[Verify, list[tuple[str, Sizes]]]:
    """`verify` without the sizes that only the artifact takes, and those sizes, each with the key that names it."""
    source, artifact = (
        {name: shape_of(value) for name, value in file.inputs.items()} for file in (ends.source, ends.artifact)
    )
    shapes = {
        name: shape
        for name, shape in verify.shapes.items()
        if name in source and name in artifact and could_equal(shape, artifact[name])
        if not could_equal(shape, source[name]) and shape != artifact[name]
    }
    old_axes, new_axes = ({axis for shape in side.values() for axis in shape or ()} for side in (source, artifact))
    new: Sizes = {**{axis: size for axis, size in verify.dims.items() if axis in new_axes - old_axes}, **shapes}
    rest = replace(verify, shapes={name: shape for name, shape in verify.shapes.items() if name not in shapes})
    return rest, [*([("verify", new)] if new else []), *(("verify.sizes", each) for each in verify.sizes)]
