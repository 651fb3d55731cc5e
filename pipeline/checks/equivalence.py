"""Whether an artifact computes what its source does: gathering the cases, and recording the judge's verdict.

Where the two graphs prove it, nothing is compared. Otherwise they are run, section by section.
"""

import itertools
import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, cast

from pipeline.checks.cases import Case, Cases, Finding, Result
from pipeline.checks.chain import Chain
from pipeline.checks.declarations import declarations
from pipeline.checks.decoders import decoder_sizes
from pipeline.checks.ends import ChainEnds
from pipeline.checks.feed_sizes import Sizes
from pipeline.checks.input_settings import require_known_names, settings_after
from pipeline.checks.judge import Score, Verdict, fails, judge
from pipeline.checks.model_file import details_of, only
from pipeline.checks.named_sizes import named_sizes, split_sizes
from pipeline.checks.overflow import overflow_beyond_samples
from pipeline.checks.plan import CheckPlan, Settings
from pipeline.checks.proof import Proof, is_written_as_it_is, prove
from pipeline.checks.reach import edited_places
from pipeline.checks.real_samples import read_real_samples
from pipeline.checks.samples import Sampler
from pipeline.checks.sections import compare_end_to_end, sections_of
from pipeline.checks.subject import Subject
from pipeline.checks.tolerance import INT8, UserTolerance
from pipeline.checks.transition import coarsest
from pipeline.checks.trial import OutputError, Trial
from pipeline.checks.unscored import unscored_outputs
from pipeline.checks.unseen import faint_outputs, lost_samples, unloadable_source, unseen_outputs
from pipeline.data.npz import save_feed
from pipeline.errors import BuildError
from pipeline.manifest.model import Verify
from pipeline.onnx_io import walk
from pipeline.runtimes.ort import Deployed
from pipeline.runtimes.refusal import Refused
from pipeline.runtimes.session import Session
from pipeline.util.process import ChildDied
from pipeline.util.text import abridged

SOURCES: tuple[Callable[[Subject], Cases[None]], ...] = (
    lost_samples,
    named_sizes,
    decoder_sizes,
    declarations,
    unseen_outputs,
    faint_outputs,
    edited_places,
    overflow_beyond_samples,
)
"""Each is asked for its cases after the sections have run, and also where a proof spared that."""

_MOST_DRY_RUNS = 2


@dataclass(frozen=True)
class Equivalence:
    cases: Sequence[Case]
    evidence: Path
    """Where a failing input is saved."""
    inputs: str
    """What was fed, in words."""
    outputs: Sequence[OutputError]
    trial: Trial | None
    """What a backend needs to compare its own runtime. None if onnxruntime did not run the artifact."""
    not_run: Sequence[str] = ()
    """The nodes that onnxruntime lacks, such as a TensorRT plug-in. The verdict ends before them."""

    has_real_inputs: bool = False

    def including(self, cases: Sequence[Case]) -> "Equivalence":
        """With cases about the file as it is run, of which a proof of the graphs says nothing."""
        if cases and judge(self.cases).method == "proof":
            return replace(self, cases=[Case(Finding.COMPARED), *cases])
        return replace(self, cases=[*self.cases, *cases])

    def as_deployed(self) -> "Equivalence":
        """With a quantized file's results in a default onnxruntime session, which may fuse it into other arithmetic."""
        trial = self.trial
        if not trial or not trial.artifact.is_quantized or trial.artifact.random_outputs or trial.steps != INT8:
            return self
        try:
            with Session(partial(Deployed, trial.artifact.path)) as session:
                outputs = [session.run(feed) for feed in trial.feeds]
        except (Refused, ChildDied) as failure:
            text = "onnxruntime runs the artifact with its optimizer off, but not with its default options"
            return self.including(
                [Case(Finding.FAULT, text, details=details_of(failure), fix="keep that node in FP32")]
            )
        cases = (case for case in trial.cases(outputs, session.name) if case.narrows or case.finding == Finding.FAULT)
        named = (replace(case, text=f'"{case.output}" {case.text}') if case.output else case for case in cases)
        return self.including([replace(case, finding=Finding.DIFFERENCE, narrows=True) for case in named])

    def gated_on(self, output: str) -> "Equivalence":
        """With the damage to the outputs that a gate on this one cannot see."""
        return self.including(list(unscored_outputs(self.trial, output, self.cases))) if self.trial else self

    def verdict(self, score: Score | None = None, **policy: Any) -> Verdict:
        """Raises if the artifact must not ship. The keywords are those of `judge`."""
        return _accepted(judge(self.cases, score, **policy), self.evidence)

    def record(self, verdict: Verdict) -> dict[str, Any]:
        """The entry in checks.json."""
        reason = {"reason": verdict.reason} if verdict.reason else {}
        measured = {"notes": list(verdict.notes), "inputs": self.inputs, "outputs": list(map(asdict, self.outputs))}
        not_run = {"not_run": self.not_run} if self.not_run else {}
        return {"verdict": verdict.name, "method": verdict.method, **reason, **measured, **not_run}


def check_equivalence(
    chain: Chain,
    artifact: Path,
    await_artifact: Callable[[], Mapping[Path, str]] = dict,
    *,
    profile: Sequence[Sizes] = (),
    has_accuracy_gate: bool = False,
    needs_trial: bool = True,
) -> Equivalence:
    """Compare `artifact`, the emitted model or the last skeleton, with the source.

    It raises at the first case that fails, unless it `has_accuracy_gate` and that could still accept the case. The
    artifact is not read before `await_artifact` gives its files' hashes, so it can be written meanwhile. `profile` has
    the sizes that the backend will be built for. Unless it `needs_trial` for a backend's runtime, a chain that is
    proved is not run.
    """
    if chain.evidence.resolve() != Path(chain.verify.inputs).resolve():  # the user may be replaying it
        chain.evidence.unlink(missing_ok=True)
    # Skeletons are run in the artifact's place, since a runtime maps their weights and copies those of a whole file.
    ends = ChainEnds.of(chain)
    result = _check(chain, ends, prove(ends), profile, has_accuracy_gate, needs_trial)
    hashes, last = await_artifact(), ends.artifact
    if artifact.absolute() == last.path or is_written_as_it_is(last.model, last.folder, artifact, hashes):
        return result
    return _check(chain, ChainEnds.of(chain, artifact), None, profile, has_accuracy_gate, needs_trial)


def _accepted(verdict: Verdict, evidence: Path) -> Verdict:
    """Raises for a failure, and saves the input that shows it, so that the user can try it again."""
    case = verdict.failure
    if not case:
        return verdict
    details = [*case.details, *([f"fed {case.fed}"] if case.fed else [])]
    if case.feed is not None:
        save_feed(case.feed, evidence)
        details.append(f"the failing input is saved as {os.path.relpath(evidence)}")
    raise BuildError(case.text, details=details, fix=case.fix)


def _check(
    chain: Chain, ends: ChainEnds, proof: Proof | None, profile: Sequence[Sizes], has_gate: bool, needs_trial: bool
) -> Equivalence:
    cases: list[Case] = []

    def gather(stream: Cases[Result]) -> Result:
        while True:
            try:
                cases.append(next(stream))
            except StopIteration as end:
                return cast(Result, end.value)
            if fails(cases[-1], gate_passed=has_gate):
                _accepted(judge(cases[-1:]), chain.evidence)

    files = [ends.source, *(each.after for each in ends.transitions if each.reference)]
    require_known_names(chain.verify, files, ends.artifact)
    verify, sizes = split_sizes(chain.verify, ends)
    real = read_real_samples(replace(chain, verify=verify), ends.source, ends.transitions)
    override = None if verify.rtol is None and verify.atol is None else UserTolerance(verify.rtol, verify.atol)
    settings = Settings(chain.seed, override, is_proved=bool(proof and not proof.needs_run))
    must_run = bool(not proof or real or sizes or proof.changes_sizes)
    if proof:
        cases.append(Case(Finding.PROVED_IF_RUN if must_run else Finding.PROVED))
    if proof and chain.is_flawed and not needs_trial:
        gather(unloadable_source(ends))
    is_spared = proof and not (must_run or needs_trial) and _loads_and_runs(ends, proof, verify, chain.seed)
    sections = [] if is_spared else sections_of(ends, verify, real, settings)

    result, moved_before_reference = None, False
    for section in sections:
        moved_before_reference |= section.has_reference and any(case.moved for case in cases)
        result = gather(section.compare(result.errors if result else {}))
    subject = Subject(ends, verify, settings, real, sizes, profile, sections, result)
    for source in SOURCES:
        gather(source(subject))
    if result and moved_before_reference:
        result = gather(compare_end_to_end(ends, result, settings))
    return _equivalence(cases, replace(subject, result=result), chain.evidence, has_gate)


def _loads_and_runs(ends: ChainEnds, proof: Proof, verify: Verify, seed: int) -> bool:
    """A proved artifact may still run on no input, as when a step fixes a length beyond its table of positions."""
    plan = CheckPlan(ends.source, ends.transitions)
    sampler = Sampler(plan, settings_after(verify, ends.source, []), seed)  # it refuses wrong settings
    if not proof.needs_run:
        return True
    tries = (plan.last_feed(each.samples[0], seed) for each in itertools.islice(sampler.candidates(), _MOST_DRY_RUNS))
    return any(not ends.artifact.dry_run_failure(feed) for feed in tries)


def _equivalence(cases: list[Case], subject: Subject, evidence: Path, has_gate: bool) -> Equivalence:
    artifact, sections, result = subject.ends.artifact, subject.sections, subject.result
    inputs = next((section.description for section in reversed(sections) if section.description), "none")
    outputs, trial = [], None
    if result:
        inputs += "".join(f"; and at {text}" for text in sections[-1].size_check.tried)
        outputs = [OutputError.of(name, diff) for name, diff in result.errors.items() if math.isfinite(diff.error)]
    if result and not artifact.foreign_nodes:
        resized = [values for values in sections[-1].size_check.runs if values.keys() >= artifact.outputs.keys()]
        samples = [*result.samples, *resized]
        trial = Trial(
            artifact=artifact,
            feeds=[only(values, artifact.inputs) for values in samples],
            expected=[only(values, artifact.outputs) for values in (*result.expected, *resized)],
            own=[{name: values[name] for name in artifact.outputs} for values in samples],
            steps=coarsest(subject.ends.transitions),
            unstable=any(case.finding in (Finding.DRIFT, Finding.UNREPEATABLE) for case in cases),
            override=subject.settings.override,
            is_gated=has_gate,
        )
    not_run = abridged(list(map(walk.label, artifact.foreign_nodes)))
    if judge(cases).method == "proof":
        outputs, not_run = [OutputError(name, 0.0, 0.0) for name in artifact.outputs], []
    has_real_inputs = bool(sections) and sections[-1].is_real
    return Equivalence(cases, evidence, inputs, outputs, trial, not_run, has_real_inputs)
