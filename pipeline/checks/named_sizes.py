"""Cases for the sizes that the user names: in `verify`, by real samples, or in the backend's profile."""

from dataclasses import replace

from pipeline.checks.cases import Case, Cases, Finding
from pipeline.checks.ends import ChainEnds
from pipeline.checks.feed_sizes import Sizes, is_costly, with_sums
from pipeline.checks.model_file import ModelFile, Values, only
from pipeline.checks.shapes import fixed_axes, shapes_of
from pipeline.checks.subject import Subject
from pipeline.errors import BuildError, unknown
from pipeline.graph.axes import is_batch_axis
from pipeline.graph.declared import could_equal
from pipeline.manifest.model import Verify
from pipeline.util.text import shape_text


def named_sizes(subject: Subject) -> Cases[None]:
    if not subject.result:
        return
    check, artifact, real = subject.sections[-1].size_check, subject.ends.artifact, subject.real
    sizes = list(subject.sizes)
    if any(section.changes_sizes for section in subject.sections):
        sizes += [("the backend's profile", each) for each in subject.profile]
    feeds = [only(values, artifact.inputs) for values in subject.result.samples]
    named = [_named_shapes(each, artifact, feeds[0], key) for key, each in sizes]
    ran = list(map(shapes_of, feeds))
    for (key, _), whole in zip(sizes, named, strict=True):
        shapes = _with_least_batch(whole, artifact) if is_costly(whole) else whole
        if shapes != whole:
            yield Case(Finding.NOTE, f"a large size in {key} was tried with a batch of 2")
        if shapes not in ran:
            yield from check.try_shapes(feeds, shapes)
    samples = real.feeds.samples if real and real.position else []
    if samples and check.axes and shapes_of(samples[0]) not in ran:
        yield from check.try_feed(samples[0])
    if real:  # guesses come in two sizes
        yield from check.try_second_size(feeds, is_proved=subject.settings.is_proved)


def _named_shapes(sizes: Sizes, file: ModelFile, feed: Values, key: str) -> dict[str, list[int]]:
    """The shape of each of the file's inputs at these `sizes`, and else as in `feed`. `key` names the setting."""
    declared = {name: file.input_shapes[name] for name in shapes_of(feed)}
    symbols = [axis for shape in declared.values() for axis in shape or () if isinstance(axis, str)]
    bound: dict[str, int] = {}
    for name, size in sizes.items():
        if isinstance(size, int):
            if name not in symbols:
                raise unknown("axis", name, symbols, named_by=key)
            bound[name] = size
        elif name not in declared:
            raise unknown("input", name, declared, named_by=key)
        elif len(size) != feed[name].ndim or not could_equal(size, declared[name]):
            raise BuildError(
                f'{key} gives "{name}" the shape {list(size)}, and the artifact takes {shape_text(declared[name])}',
                fix="give the artifact's own rank and fixed sizes",
            )
        else:
            bound.update(fixed_axes(declared[name], size))
    shapes = {
        name: [
            bound.get(axis, size) if isinstance(axis, str) else size
            for axis, size in zip(shape or feed[name].shape, feed[name].shape, strict=True)
        ]
        for name, shape in declared.items()
    }
    given = {name: list(size) for name, size in sizes.items() if not isinstance(size, int)}
    return with_sums(file, shapes | given, but=bound)


def _with_least_batch(shapes: dict[str, list[int]], file: ModelFile) -> dict[str, list[int]]:
    """The other axes are still tried at their full sizes, and a larger batch has been run by itself."""
    declared = {name: file.input_shapes[name] or shape for name, shape in shapes.items()}
    return {
        name: [
            min(size, 2) if not isinstance(declared[name][at], int) and is_batch_axis(declared[name], at) else size
            for at, size in enumerate(shape)
        ]
        for name, shape in shapes.items()
    }


def split_sizes(verify: Verify, ends: ChainEnds) -> tuple[Verify, list[tuple[str, Sizes]]]:
    """`verify` without the sizes that only the artifact takes, and those sizes, each with the key that names it."""
    source, artifact = ends.source.input_shapes, ends.artifact.input_shapes
    shapes = {
        name: shape
        for name, shape in verify.shapes.items()
        if name in source and name in artifact and could_equal(shape, artifact[name])
        if not could_equal(shape, source[name]) and shape != artifact[name]
    }
    new_axes = set(ends.artifact.input_axes) - set(ends.source.input_axes)
    new: Sizes = {**{axis: size for axis, size in verify.dims.items() if axis in new_axes}, **shapes}
    rest = replace(verify, shapes={name: shape for name, shape in verify.shapes.items() if name not in shapes})
    return rest, [*([("verify", new)] if new else []), *(("verify.sizes", each) for each in verify.sizes)]
