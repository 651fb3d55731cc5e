"""Whether the shapes that the artifact records for its inner tensors and outputs are true.

An optimizer folds a recorded size into the nodes that read it. So a false one changes what a default session computes,
while every run with the optimizer off agrees.
"""

import itertools
from collections.abc import Iterator, Mapping
from contextlib import suppress
from copy import deepcopy

import onnx

from pipeline.checks.cases import Case, Cases, Finding
from pipeline.checks.ends import ChainEnds
from pipeline.checks.feed_sizes import describe_sizes
from pipeline.checks.input_settings import settings_after
from pipeline.checks.model_file import ModelFile, Values, only
from pipeline.checks.plan import CheckPlan
from pipeline.checks.samples import Sampler
from pipeline.checks.shapes import Shape, fixed_axes, shapes_of
from pipeline.checks.subject import Subject
from pipeline.checks.transition import labels, trace
from pipeline.graph import declared
from pipeline.graph.inference import infer_shapes
from pipeline.graph.interface import fed_inputs, shape_of
from pipeline.graph.value_info import recorded_types
from pipeline.onnx_io import walk
from pipeline.runtimes.refusal import Refused
from pipeline.util.process import ChildDied
from pipeline.util.text import shape_text

Claims = list[tuple[str, Shape]]
"""Each recorded shape, by its tensor, which may have several."""

_UNNAMED = "free axis "


def false_shapes(subject: Subject) -> Cases[None]:
    """Only a user's step is doubted, and only for what the source did not record too. Inference spares most runs."""
    ends, file = subject.ends, subject.ends.artifact
    suspects = [step for step in ends.transitions if not step.stage.is_built_in]
    claims = _new_claims(ends) if suspects else []
    if not claims:
        return
    inferred, symbols = _inferred(file.inlined)
    doubted = [(name, claim) for name, claim in claims if not _follows(claim, inferred.get(name), symbols, file, name)]
    inner = [(name, claim) for name, claim in doubted if not file.has(name)]
    main = [(name, claim) for name, claim in doubted if file.has(name) and name not in file.uncomputable]
    for text in (*_contradicted(inner, inferred, symbols), *_disproved(subject, main)):
        yield Case(
            Finding.FAULT,
            f"{labels(suspects)} left a false shape in the model, which a runtime's optimizer may act on: {text}",
            fix="correct the step: delete graph.value_info, and free the outputs' axes; or use set_input_shapes",
        )
        return


def _claims(file: ModelFile) -> Claims:
    graphs = walk.graphs(file.inlined.graph)
    values = [value for graph in graphs for value in (*graph.value_info, *graph.output)]
    given = {value.name for value in file.model.graph.input}
    return [
        (value.name, shape) for value in values if (shape := shape_of(value)) is not None and value.name not in given
    ]


def _new_claims(ends: ChainEnds) -> Claims:
    """All are new once an input takes sizes that it did not."""
    claims, old = _claims(ends.artifact), _claims(ends.source)
    for name, shape in ends.artifact.input_shapes.items():
        former = ends.source.input_shapes.get(trace(ends.transitions, name) or "")
        pairs = zip(former or (), shape or (), strict=False)
        if any(isinstance(was, int) and was != now for was, now in pairs):
            return claims
    recorded, shapes = {(name, tuple(claim)) for name, claim in old}, {tuple(claim) for _, claim in old}

    def is_old(name: str, claim: Shape) -> bool:
        origin = trace(ends.transitions, name) or name
        return (origin, tuple(claim)) in recorded if ends.source.has(origin) else tuple(claim) in shapes

    return [(name, claim) for name, claim in claims if not is_old(name, claim)]


def _inferred(model: onnx.ModelProto) -> tuple[dict[str, Shape | None], set[str]]:
    """The shapes that follow from the inputs' alone, and the names of the inputs' free axes."""
    model = deepcopy(model)
    free = [
        axis for value in fed_inputs(model.graph) for axis in declared.axes(value.type) if not declared.is_fixed(axis)
    ]
    for number, axis in enumerate(free):
        axis.dim_param = axis.dim_param or f"{_UNNAMED}{number}"
    graphs = walk.graphs(infer_shapes(model, ignore="shapes", data_prop=True).graph)
    shapes = {name: declared.shape(kind) for graph in graphs for name, kind in recorded_types(graph).items()}
    return shapes, {axis.dim_param for axis in free}


def _follows(claim: Shape, inferred: Shape | None, symbols: set[str], file: ModelFile, name: str) -> bool:
    if inferred is None or len(inferred) != len(claim):
        return False
    # Exporters give an output's axes the names of the input's, whatever their sizes.
    binding = symbols if name not in file.outputs else set()
    pairs = zip(claim, inferred, strict=True)
    return all(said == found for said, found in pairs if isinstance(said, int) or said in binding)


def _contradicted(claims: Claims, inferred: Mapping[str, Shape | None], symbols: set[str]) -> Iterator[str]:
    """No run shows the tensors inside a subgraph, so inference decides."""
    for name, claim in claims:
        found = inferred.get(name)
        pairs = zip(claim, found or (), strict=False)
        if any(
            isinstance(said, int) and said != size and (isinstance(size, int) or size in symbols)
            for said, size in pairs
        ):
            yield f'"{name}" is recorded as {shape_text(claim)}, and is {shape_text(found)}'


def _disproved(subject: Subject, claims: Claims) -> Iterator[str]:
    file = subject.ends.artifact
    for feed in _feeds(subject) if claims else ():
        fed = shapes_of(feed)
        sizes = dict(axis for name in fed for axis in fixed_axes(file.input_shapes[name], fed[name]))
        with suppress(Refused, ChildDied):
            [found] = file.shapes([feed], list(dict(claims)), dry=not subject.sections)
            for name, claim in claims:
                binding = {} if name in file.outputs else sizes
                said = [binding.get(axis) if isinstance(axis, str) else axis for axis in claim]
                if not declared.could_equal(said, found[name]):
                    where = f"at {describe_sizes(feed)}"
                    yield f'"{name}" is recorded as {shape_text(claim)}, and is {list(found[name])} {where}'


def _feeds(subject: Subject) -> list[Values]:
    """One of each size that was run. Where a proof spared the run, guesses of two sizes."""
    ends, seed = subject.ends, subject.settings.seed
    if subject.result:
        ran = [*subject.result.samples, *subject.sections[-1].size_check.runs]
        feeds = [only(values, ends.artifact.inputs) for values in ran]
    elif subject.sections:
        return []
    else:
        plan = CheckPlan(ends.source, ends.transitions)
        guesses = Sampler(plan, settings_after(subject.verify, ends.source, []), seed).guesses()
        feeds = [plan.last_feed(each.samples[0], seed) for each in itertools.islice(guesses, 2)]
    return list({describe_sizes(feed): feed for feed in feeds}.values())
