"""Whether an artifact computes what its source does.

Where the two graphs prove it, nothing is compared. Otherwise they are run.

A step with a reference is checked against that. The steps between two such steps are checked together, against the file
before them. So a chain falls into sections. Their inputs are chosen from the last to the first, since a reference
decides what the model before it is fed, and they are compared from the first to the last, so that the first faulty step
is the one that is blamed.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from pipeline.checks.chain import Chain
from pipeline.checks.ends import ChainEnds, NotComparable
from pipeline.checks.findings import Doubt, Findings
from pipeline.checks.guess import complete_feed
from pipeline.checks.model_file import only
from pipeline.checks.plan import CheckPlan
from pipeline.checks.proof import Proof, is_written_as_it_is, prove
from pipeline.checks.real_samples import RealSamples, read_real_samples
from pipeline.checks.resizing import SizeCheck, Sizes, named_shapes
from pipeline.checks.samples import Coverage, Sampler, coverage, require_known_names, settings_after
from pipeline.checks.sections import Outcome, Section, sections_of
from pipeline.checks.tolerance import INT8, ROUNDING, Difference, measure, worst
from pipeline.checks.transition import coarsest
from pipeline.checks.trial import OutputError, Trial
from pipeline.errors import BuildError
from pipeline.graph.declared import could_equal
from pipeline.graph.interface import shape_of
from pipeline.manifest.model import Verify
from pipeline.onnx_io import walk
from pipeline.runtimes.refusal import Refused
from pipeline.util.process import ChildDied
from pipeline.util.text import abridged, some_quoted

_MOST_DRY_RUNS = 2


@dataclass(frozen=True)
class Equivalence:
    moved: bool
    """Whether any value differs at all."""
    doubts: list[Doubt]
    notes: list[str]
    inputs: str
    """What was fed, in words."""
    outputs: list[OutputError] = field(default_factory=list)
    trial: Trial | None = None
    """What a backend needs to compare its own runtime. None if onnxruntime did not run the artifact."""
    method: Literal["proof", "run"] = "run"
    not_run: list[str] = field(default_factory=list)
    """The nodes that onnxruntime lacks, such as a TensorRT plug-in. The verdict ends before them."""

    @property
    def verdict(self) -> Literal["identical", "close", "unverified"]:
        return "unverified" if self.doubts else "close" if self.moved else "identical"

    @property
    def reason(self) -> str:
        """Why the verdict is "unverified"."""
        reason = "; ".join(dict.fromkeys(doubt.text for doubt in self.doubts))
        if self.doubts and all(doubt.precision for doubt in self.doubts):
            return f"{reason}. An accuracy gate on real data settles this"
        return reason

    @property
    def record(self) -> dict[str, Any]:
        """The entry in checks.json."""
        reason = {"reason": self.reason} if self.doubts else {}
        measured = {"notes": self.notes, "inputs": self.inputs, "outputs": list(map(asdict, self.outputs))}
        not_run = {"not_run": self.not_run} if self.not_run else {}
        return {"verdict": self.verdict, "method": self.method, **reason, **measured, **not_run}

    def require_within_bounds(self) -> None:
        """Raise if a difference was measured. Only a passing accuracy gate spares an artifact this."""
        if measured := [doubt.text for doubt in self.doubts if doubt.past_bounds]:
            raise BuildError(
                "the results differ from the source's by more than is allowed",
                details=[*dict.fromkeys(measured), f"fed {self.inputs}"],
                fix='judge the target on real data, with accuracy = { inputs = "real.npz", metric = "cosine", '
                "min = 0.99 }; or give verify real inputs, or your own rtol and atol",
            )

    def settled(self) -> "Equivalence":
        """The result once a measured accuracy has passed, which answers the doubts about precision and no others."""
        left = [doubt for doubt in self.doubts if not doubt.precision]
        if left == self.doubts:
            return self
        note = "the steps that change precision were judged by the measured accuracy"
        return replace(self, moved=True, doubts=left, notes=[*self.notes, note])


def check_equivalence(
    chain: Chain,
    artifact: Path,
    await_artifact: Callable[[], Mapping[Path, str]] = dict,
    *,
    profile: Sequence[Sizes] = (),
    has_accuracy_gate: bool = False,
    needs_trial: bool = True,
) -> Equivalence:
    """Compare `artifact`, the emitted model or the last skeleton, with the source. A mismatch raises `BuildError`.

    The artifact is not read before `await_artifact` gives its files' hashes, so it can be written meanwhile. `profile`
    has the sizes that the backend will be built for. With `has_accuracy_gate`, clipping after calibration is no error.
    Unless it `needs_trial` for a backend's runtime, a chain that is proved is not run.
    """
    if chain.evidence.resolve() != Path(chain.verify.inputs).resolve():  # the user may be replaying it
        chain.evidence.unlink(missing_ok=True)
    # Skeletons are run in the artifact's place, since a runtime maps their weights and copies those of a whole file.
    ends, findings = ChainEnds.of(chain), Findings(chain, has_accuracy_gate=has_accuracy_gate)
    result = _check(chain, ends, findings, prove(ends), profile, needs_trial)
    hashes, last = await_artifact(), ends.artifact
    if artifact.absolute() == last.path or is_written_as_it_is(last.model, last.folder, artifact, hashes):
        return result
    findings = Findings(chain, has_accuracy_gate=has_accuracy_gate)
    return _check(chain, ChainEnds.of(chain, artifact), findings, None, profile, needs_trial)


def _check(
    chain: Chain, ends: ChainEnds, findings: Findings, proof: Proof | None, profile: Sequence[Sizes], needs_trial: bool
) -> Equivalence:
    require_known_names(
        chain.verify, [ends.source, *(each.after for each in ends.transitions if each.reference)], ends.artifact
    )
    verify, sizes = _split_sizes(chain.verify, ends)
    real = read_real_samples(replace(chain, verify=verify), ends.source, ends.transitions)
    if not proof:
        return _run(ends, verify, real, sizes, profile, findings)
    # A proof says nothing of whether the model works on real samples, or at a size that the source did not allow.
    must_run = bool(real or sizes or proof.changes_sizes)
    if not (needs_trial or must_run) and _loads_and_runs(ends, proof, verify, findings.seed):
        return _proved(ends, [])
    findings.is_proved = not proof.needs_run
    ran = _run(ends, verify, real, sizes, profile, findings)
    if ran.doubts and must_run:
        return ran
    notes = [*ran.notes, *(f"a run could not confirm the proof: {doubt.text}" for doubt in ran.doubts)]
    return replace(_proved(ends, notes), inputs=ran.inputs, trial=ran.trial)


def _proved(ends: ChainEnds, notes: list[str]) -> Equivalence:
    removed = [note for step in ends.transitions if (note := step.removal_note())]
    outputs = [OutputError(name, 0.0, 0.0) for name in ends.artifact.outputs]
    return Equivalence(False, [], list(dict.fromkeys([*removed, *notes])), "none", outputs, method="proof")


def _loads_and_runs(ends: ChainEnds, proof: Proof, verify: Verify, seed: int) -> bool:
    """A proved artifact may still run on no input, as when a step fixes a length beyond its table of positions."""
    plan = CheckPlan(ends.source, ends.transitions)
    sampler = Sampler(plan, settings_after(verify, ends.source, []), seed)  # it refuses wrong settings
    if not proof.needs_run:
        return True
    for feeds in itertools.islice(sampler.candidates(), _MOST_DRY_RUNS):
        carried = plan.carry(feeds.samples[0], 0, len(ends.transitions))
        with suppress(Refused, ChildDied):
            ends.artifact.dry_run(complete_feed(ends.artifact, plan.shapes[-1], carried, seed))
            return True
    return False


def _run(
    ends: ChainEnds,
    verify: Verify,
    real: RealSamples | None,
    sizes: list[tuple[str, Sizes]],
    profile: Sequence[Sizes],
    findings: Findings,
) -> Equivalence:
    if real and (lost := real.lost_in_retyping(ends.transitions)):
        findings.doubt(lost)
    if real and not real.at(len(ends.transitions), ends.transitions):
        findings.notes.append(f"the artifact does not take the samples in {real.feeds.origin}, so it got guessed ones")
    sections = sections_of(ends, verify, real, findings)
    outcome, moved_before_reference = None, False
    for section in sections:
        moved_before_reference |= findings.moved and section.has_reference
        if outcome := section.compare(outcome.errors if outcome else {}):
            section.doubt_blank_results(outcome)
    inputs = _describe_inputs(sections)
    if outcome:
        if any(section.changes_sizes for section in sections):
            sizes = [*sizes, *(("the backend's profile", each) for each in profile)]
        inputs += _try_named_sizes(sections[-1], outcome, sizes, real.feeds.samples if real and real.position else [])
        _note_unseen(ends, sections[-1], outcome, findings)
        if moved_before_reference:
            outcome = _measure_end_to_end(ends, outcome, findings)
    return Equivalence(
        findings.moved,
        findings.doubts,
        list(dict.fromkeys(findings.notes)),
        inputs,
        [OutputError.of(name, diff) for name, diff in outcome.errors.items() if math.isfinite(diff.error)]
        if outcome
        else [],
        _trial(ends, outcome, findings) if outcome and not ends.artifact.foreign_nodes else None,
        not_run=abridged(list(map(walk.label, ends.artifact.foreign_nodes))),
    )


def _split_sizes(verify: Verify, ends: ChainEnds) -> tuple[Verify, list[tuple[str, Sizes]]]:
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


def _try_named_sizes(
    last: Section, outcome: Outcome, sizes: Sequence[tuple[str, Sizes]], real: Sequence[dict[str, Any]]
) -> str:
    """Run the artifact at the sizes that the user names, and say which new sizes it was run at."""
    check: SizeCheck = last.size_check
    feeds = [only(values, last.plan.artifact.inputs) for values in outcome.samples]
    named = [named_shapes(each, last.plan.artifact, feeds[0], key) for key, each in sizes]
    ran = [{name: list(np.shape(value)) for name, value in feed.items()} for feed in feeds]
    for shapes in named:
        if shapes not in ran:
            check.try_shapes(feeds, shapes)
    if real and check.axes and {name: list(np.shape(value)) for name, value in real[0].items()} not in ran:
        check.try_feed(real[0])
    return "".join(f"; and at {text}" for text in check.tried)


def _describe_inputs(sections: Sequence[Section]) -> str:
    return next((section.description for section in reversed(sections) if section.description), "none")


def _note_unseen(ends: ChainEnds, last: Section, outcome: Outcome, findings: Findings) -> None:
    """Say which of the artifact's outputs the comparison could not vouch for."""
    artifact, compared = ends.artifact, last.plan.compared[-1]
    if not artifact.uncomputable.isdisjoint(artifact.outputs):
        nodes = ", ".join(map(walk.label, artifact.foreign_nodes[:3]))
        if len(artifact.foreign_nodes) <= sum(bool(transition.plugin_inputs) for transition in ends.transitions):
            findings.notes.append(f"the plug-in node {nodes} itself was not run; the trunk that feeds it was checked")
        else:
            findings.doubt(f"onnxruntime lacks {nodes}, so only the graph before that was checked")
    missed = [name for name in compared if name not in outcome.errors and name in artifact.outputs]
    if missed and not findings.doubts:
        findings.doubt(f"the source has nothing to compare {some_quoted(missed)} with")
    compared = [name for name in compared if name in outcome.samples[0]]
    if void := [name for name in compared if coverage(outcome.samples, [name]) == Coverage.NONE]:
        findings.notes.append(f"{some_quoted(void)} held no numbers on these inputs")


def _measure_end_to_end(ends: ChainEnds, outcome: Outcome, findings: Findings) -> Outcome:
    """Errors before a reference cannot be added to those after it, so the artifact is compared with the source too."""
    tolerance, names = max(coarsest(ends.transitions), ROUNDING), list(outcome.errors)
    with suppress(Refused, ChildDied, NotComparable):
        expected = [ends.run_source(only(values, ends.artifact.inputs), names) for values in outcome.samples]
        errors = dict(_errors(expected, outcome, findings.override or tolerance))
        if fault := next((f'end to end, "{name}" {diff.fault}' for name, diff in errors.items() if diff.fault), ""):
            if findings.override or tolerance == INT8:
                findings.doubt(fault, precision=not findings.override, past_bounds=True)
            else:
                findings.notes.append(f"each step passes alone, but rounding turns a later decision: {fault}")
            return replace(outcome, errors={name: diff for name, diff in errors.items() if not diff.fault})
        return replace(outcome, expected=expected, errors=errors)
    return outcome


def _errors(expected: list[dict[str, Any]], outcome: Outcome, tolerance: Any) -> Iterator[tuple[str, Difference]]:
    for name in outcome.errors:
        pairs = zip(expected, outcome.samples, strict=True)
        yield name, worst([measure(want[name], got[name], tolerance) for want, got in pairs])


def _trial(ends: ChainEnds, outcome: Outcome, findings: Findings) -> Trial:
    artifact = ends.artifact
    return Trial(
        artifact=artifact,
        feeds=[only(values, artifact.inputs) for values in outcome.samples],
        expected=[only(values, artifact.outputs) for values in outcome.expected],
        own=[{name: values[name] for name in artifact.outputs} for values in outcome.samples],
        steps=coarsest(ends.transitions),
        unstable=findings.unstable,
        override=findings.override,
    )
