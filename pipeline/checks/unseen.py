"""Cases for what the run did not see: outputs that were compared with nothing, and real samples that were lost."""

from pipeline.checks.cases import Case, Cases, Finding
from pipeline.checks.ends import ChainEnds
from pipeline.checks.figures import is_drowned
from pipeline.checks.model_file import details_of, lacks_operator
from pipeline.checks.samples import Coverage, coverage
from pipeline.checks.subject import Subject
from pipeline.checks.tolerance import BF16, FP16, arrays_in, is_float
from pipeline.checks.transition import coarsest, labels
from pipeline.onnx_io import walk
from pipeline.util.text import some_quoted


def unloadable_source(ends: ChainEnds) -> Cases[None]:
    """A proof holds between two broken files too, and without a backend's runtime nothing else loads them."""
    failure = None if ends.artifact.foreign_nodes else ends.artifact.dry_run_failure()
    if failure and not lacks_operator(failure):
        text = "the model fails ONNX's full check, and onnxruntime cannot load it"
        yield Case(Finding.FAULT, text, details=details_of(failure), fix='export it again, or try the step "repair"')


def unseen_outputs(subject: Subject) -> Cases[None]:
    ends, artifact, result = subject.ends, subject.ends.artifact, subject.result
    if not result:
        return
    if not artifact.uncomputable.isdisjoint(artifact.outputs):
        nodes = ", ".join(map(walk.label, artifact.foreign_nodes[:3]))
        if len(artifact.foreign_nodes) <= sum(bool(transition.plugin_inputs) for transition in ends.transitions):
            yield Case(
                Finding.NOTE, f"the plug-in node {nodes} itself was not run; the trunk that feeds it was checked"
            )
        else:
            yield Case(Finding.NO_RUNTIME, f"onnxruntime lacks {nodes}, so only the graph before that was checked")
    compared = subject.sections[-1].plan.compared[-1]
    if missed := [name for name in compared if name not in result.errors and name in artifact.outputs]:
        text = f"the source has nothing to compare {some_quoted(missed)} with"
        yield Case(Finding.NO_COUNTERPART, text, fix="give the step that writes it a reference")
    compared = [name for name in compared if name in result.samples[0]]
    if void := [name for name in compared if coverage(result.samples, [name]) == Coverage.NONE]:
        yield Case(Finding.NOTE, f"{some_quoted(void)} held no numbers on these inputs")


def lost_samples(subject: Subject) -> Cases[None]:
    real, steps = subject.real, subject.ends.transitions
    if not real:
        return
    if lost := real.lost_in_retyping(steps):
        yield Case(Finding.GAP, lost, fix="if they are normalized, let preprocess do that inside the model")
    if not real.at(len(steps), steps):
        origin = real.feeds.origin
        yield Case(Finding.NOTE, f"the artifact does not take the samples in {origin}, so it got guessed ones")
    for section in subject.sections if subject.verify.inputs else ():
        narrowing = [step for step in section.plan.transitions if step.stage.changes == "precision"]
        baseline = section.baseline
        if not narrowing or isinstance(baseline, Case) or baseline.feeds.origin:
            continue
        # Guesses cover the whole range of an integer type, as after `preprocess`.
        if any(is_float(array.dtype) for array in arrays_in(list(baseline.feeds.samples[0].values()))):
            text = f"none of the samples in {real.feeds.origin} reaches {labels(narrowing)}, so it got guessed ones"
            fix = "give verify inputs with the artifact's own names, types and sizes"
            yield Case(Finding.GAP, text, fix=fix, narrows=True)


def faint_outputs(subject: Subject) -> Cases[None]:
    """FP16's tolerance has room for all of an output that hardly varies, such as a probability of 1e-7."""
    result, steps = subject.result, subject.ends.transitions
    if not result or subject.settings.override or coarsest(steps) not in (FP16, BF16):
        return
    names = [name for name in result.errors if name in subject.ends.artifact.varying]
    if faint := [
        name
        for name in names
        if all(name in each for each in result.expected)
        and is_drowned([each[name] for each in result.expected], [each[name] for each in result.samples])
    ]:
        text = f"{some_quoted(faint)} varies so little on these inputs that the tolerance would accept anything"
        yield Case(Finding.GAP, text, fix=subject.sections[-1].sampler.advice(), narrows=True)
