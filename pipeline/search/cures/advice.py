"""Putting a cure into words. A step is named only if it was tried and helped, so no advice leads in a circle."""

from dataclasses import replace

from pipeline.backends.cures import REPLACE
from pipeline.backends.findings import Review, Violation
from pipeline.backends.runner import ALLOW_LOAD
from pipeline.errors import BuildError
from pipeline.manifest.load import step_parts
from pipeline.runtimes.refusal import BrokenByCompiler, WrongResults
from pipeline.search.cures.search import Cure, listed
from pipeline.util.toml_text import toml_pairs
from pipeline.work.messages import LOWER


def reworded(cure: Cure, review: Review | None = None) -> Review:
    """The first review, or this one, with each rule's proposal replaced by what came of trying."""
    review = review or cure.before
    return replace(review, broken=[_reworded(cure, broken) for broken in review.broken])


def _reworded(cure: Cure, broken: Violation) -> Violation:
    if (broken.rule, broken.message) in {(each.rule, each.message) for each in cure.after.broken}:
        if broken.rule == "static-shape":
            return replace(broken, cure="set_input_shapes, with sizes that the model takes", steps=[])
        if broken.rule == "batch" and broken.steps:
            return replace(broken, cure="max_batch_size = 0", steps=[])
        if broken.steps and not all(step in cure.steps for step in broken.steps):
            return replace(broken, cure=f"export the model so that this holds, or {REPLACE}", steps=[])
        is_cured = broken.steps and all(each.nodes != broken.nodes for each in cure.after.broken)
        return broken if is_cured or not broken.steps else replace(broken, cure=REPLACE, steps=[])
    if broken.steps and all(step in cure.steps for step in broken.steps):
        return broken
    step = cure.answers.get((broken.rule, broken.message), cure.steps[-1])
    name, parameters = step_parts(step)
    words = f"{name} with {toml_pairs(parameters)}" if parameters else name
    if name == LOWER:
        words += ", which rewrites it as nodes that the backend takes"
    return replace(broken, cure=words, steps=[step])


def remarks(cure: Cure) -> list[str]:
    """What is left for the user to see to."""
    lines = _guessed_sizes(cure)
    if cure.options:
        lines.append(f"the sizes in {', '.join(cure.options)} are guesses: set those that you will feed")
    left = reworded(cure, cure.after).broken
    lines += [f"no step cures [{each.rule}] {each.summary}; cure: {each.cure}" for each in left]
    if cure.left:
        lines.append(f"the build will fail: {'; '.join([cure.left.what, *cure.left.details])}")
    return [*lines, *(() if cure.passes else cure.failures), *cure.warnings]


def with_cure(cure: Cure, refusal: BuildError | None = None) -> BuildError:
    """The build's error: the runtime's `refusal`, or else the broken rules."""
    adding = f"add {listed(cure.steps)} to the target's steps"
    error = refusal or reworded(cure).error(cure.steps)
    assert error
    if refusal and cure.passes:
        error.fix = f"{adding}, which cured a copy of the model"
        error.fix += "" if isinstance(refusal, WrongResults | BrokenByCompiler) else f"; or, {ALLOW_LOAD}"
    before = {(each.rule, each.message) for each in cure.before.broken}
    newly = [each for each in cure.after.broken if (each.rule, each.message) not in before]
    error.details += [f"after those steps: [{each.rule}] {each.summary}" for each in newly]
    if cure.left and not refusal:
        error.details.append(f"after those steps: {'; '.join([cure.left.what, *cure.left.details])}")
    error.details += [] if cure.passes else cure.failures
    error.details += _guessed_sizes(cure)
    return error


def _guessed_sizes(cure: Cure) -> list[str]:
    fixes_sizes = any(step_parts(entry)[0] == "set_input_shapes" for entry in cure.steps)
    return ["the sizes in set_input_shapes are guesses: set those that you will feed"] if fixes_sizes else []
