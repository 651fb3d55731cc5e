"""Finding the steps that make a model pass a backend's rules, by trying each and reviewing again."""

from dataclasses import dataclass, field

from pipeline.backends import drive
from pipeline.backends.findings import Review, StepEntry, toml_value
from pipeline.backends.shipment import Shipment
from pipeline.errors import BuildError
from pipeline.graph.reader import read_skeleton
from pipeline.manifest.model import Target
from pipeline.workbench.bench import Bench, Draft
from pipeline.workbench.lookup import find

_MOST_STEPS = 12
_ADVISED = ("to_fp32",)
"""Steps that lose nothing, and so are taken when a mere warning names them."""


@dataclass
class Cure:
    before: Review
    after: Review
    """Of the model once `steps` have run."""
    steps: list[StepEntry] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    """Why the steps that were proposed for what is still broken did not help."""

    @property
    def guesses(self) -> list[str]:
        """What the user must look over, since no rule can know it."""
        fixes_sizes = any(_parts(entry)[0] == "set_input_shapes" for entry in self.steps)
        return ["the sizes in set_input_shapes are guesses: set those that you will feed"] * fixes_sizes


def cure(bench: Bench, draft: Draft, target: Target) -> Cure:
    review = _review(draft, target)
    found = Cure(review, review)
    while len(found.steps) < _MOST_STEPS and (edited := _advance(bench, draft, target, found)):
        draft = edited
    return found


def _advance(bench: Bench, draft: Draft, target: Target, found: Cure) -> Draft | None:
    """Add the first of the proposed steps that changes what the backend has to say."""
    found.failures = []
    advised = [name for name in _ADVISED if any(name in warning for warning in found.after.warnings)]
    for entry in [*found.after.steps, *advised]:
        name, given = _parts(entry)
        try:
            edited = bench.edit(draft, name, find(name).parameters(given))
        except BuildError as error:
            found.failures.append("; ".join([f"{toml_value(entry)} was tried: {error.what}", *error.details[:3]]))
            continue
        review = _review(edited, target)
        if (review.broken, review.warnings) == (found.after.broken, found.after.warnings):
            found.failures.append(f"{toml_value(entry)} was tried, and did not help")
            continue
        found.steps.append(entry)
        found.after = review
        return edited
    return None


def _review(draft: Draft, target: Target) -> Review:
    model = read_skeleton(draft.path)
    return drive.review(
        Shipment(target.backend, model, draft.path, None, target.options, target.allow, target.external_data)
    )


def _parts(entry: StepEntry) -> tuple[str, dict[str, object]]:
    given = {"use": entry} if isinstance(entry, str) else dict(entry)
    return given.pop("use"), given
