"""Find a short keep_nodes with which a target passes its accuracy gate, and write it into models.toml.

It ranks the layers of the target's quantize, quantize_weights or to_fp16 by the error that narrowing each causes, and
keeps the worst until the gate passes. The exit status is 1 if no list was found.
"""

import argparse
import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pipeline.cli.common.keep_place import KEY, KeepPlace, keep_place, target_name
from pipeline.cli.common.keep_search import Ending, Layer, Search, Trial
from pipeline.cli.common.keep_trials import TUNABLE, Trials
from pipeline.cli.common.output import add_json_option, report, section
from pipeline.engine.build import Build
from pipeline.engine.jobs.base import AnyJob
from pipeline.engine.jobs.check import CheckJob
from pipeline.engine.jobs.step import StepJob
from pipeline.engine.zoo import Zoo, open_zoo
from pipeline.errors import BuildError, unknown
from pipeline.graph.selection import choose_nodes
from pipeline.manifest.model import Accuracy
from pipeline.onnx_io.reader import read_skeleton
from pipeline.report.terminal import Terminal, warn
from pipeline.store.cache import open_cache
from pipeline.util.paths import MANIFEST_FILE
from pipeline.util.text import counted, score_text, some_quoted
from pipeline.util.toml_text import toml_pairs
from pipeline.util.units import parse_duration, size_text

EXAMPLE = """
zoomake tune classifier:int8
zoomake tune encoder:half --time-limit 30m --dry-run
"""

_LAYERS_SHOWN = 12


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("target", metavar="MODEL:TARGET", help="for a model with parts, MODEL/PART:TARGET")
    parser.add_argument(
        "--time-limit", default="10m", metavar="TIME", help="such as 90s or 2h; no trial starts later (default: 10m)"
    )
    parser.add_argument("--step", metavar="STEP", help="which step, where there are several: its name or its number")
    parser.add_argument(
        "--samples", type=int, default=4, metavar="N", help="how many samples the ranking runs on (default: 4)"
    )
    parser.add_argument("--reset", action="store_true", help="replace the step's keep_nodes, instead of adding to it")
    parser.add_argument("--dry-run", action="store_true", help=f"print the list, and leave {MANIFEST_FILE} alone")
    add_json_option(parser)


def run(arguments: argparse.Namespace) -> int:
    seconds = parse_duration(arguments.time_limit, "--time-limit")
    if arguments.samples < 1:
        raise BuildError(f"--samples is {arguments.samples}", fix="give 1 or more")
    with open_zoo(writable=True) as zoo:
        check = _check_job(zoo, arguments.target)
        accuracy, tuned = _gate(check), _tuned_step(check, arguments.step)
        place = None if arguments.dry_run else keep_place(zoo, check, tuned)
        present = list(tuned.step.parameters[KEY])
        fixed = [] if arguments.reset else present
        build = Build(zoo, open_cache(zoo.manifest.cache, warn))
        _bring_up_to_date(build, build.freshness.dependencies.leading_to(check)[:-1])
        try:
            trials = Trials(build.freshness.context, check, tuned, accuracy, fixed, arguments.samples)
            trials.on_trial = lambda trial: Terminal(sys.stderr).say("  ".join(_row(trial, len(trials.layers))))
            ending = (search := Search(trials.layers, trials, seconds)).run()
        except BuildError as error:
            raise error.at(check.where) from None
        warn(*filter(None, [trials.scores[0].doubt]))
        names = [*fixed, *(layer.name for layer in trials.layers if layer in search.best.kept)]
        lines = [*_ranking_lines(search), *_result_lines(search, accuracy), ""]
        lines += _advice(ending, search, tuned, arguments.time_limit)
        is_new = search.best.passed and names != present
        if is_new and place:
            _require_in_all(build, place, names)
            lines += place.write(names)
        elif is_new:
            lines.append(toml_pairs({KEY: names}))

    document = {"target": target_name(check), "step": tuned.step.use, "metric": accuracy.metric, "outcome": ending}
    report(arguments, {**document, KEY: names, "written": bool(is_new and place), **_figures(search)}, lines)
    return 0 if search.best.passed else 1


def _check_job(zoo: Zoo, word: str) -> CheckJob:
    checks = {target_name(job): job for job in zoo.jobs.values() if isinstance(job, CheckJob)}
    word = word.strip().removeprefix("build:")
    if word in checks:
        return checks[word]
    meant = [
        name
        for name, job in checks.items()
        if word in (job.model.name, f"{job.model.name}:{job.target.name}", f"{job.model.name}:{job.target.family}")
    ]
    meant = [name for name in meant if any(job.step.use in TUNABLE for job in checks[name].steps)] or meant
    if len(meant) == 1:
        return checks[meant[0]]
    if meant:
        raise BuildError(f'"{word}" stands for several, and tune takes one', fix=f"name one of {some_quoted(meant)}")
    raise unknown("target", word, checks)


def _gate(check: CheckJob) -> Accuracy:
    accuracy = check.target.accuracy
    if accuracy is None or not accuracy.is_gate:
        raise BuildError(
            "the target has no accuracy gate to pass",
            where=check.where,
            fix='give it one, such as accuracy = { inputs = "data:NAME", metric = "cosine", min = 0.99 }',
        )
    return accuracy


def _tuned_step(check: CheckJob, wanted: str | None) -> StepJob:
    steps = {str(number): job for number, job in enumerate(check.steps, 1) if job.step.use in TUNABLE}
    if not steps:
        raise BuildError(
            "the target has no step that narrows it", where=check.where, fix=f"add one of {', '.join(TUNABLE)}"
        )
    chosen = [job for number, job in steps.items() if wanted in (None, number, job.step.use)]
    if len(chosen) != 1:
        raise BuildError(
            "several steps narrow the target" if chosen else f'no step "{wanted}" narrows the target',
            where=check.where,
            fix="give " + " or ".join(f"--step {number} for {job.step.use}" for number, job in steps.items()),
        )
    return chosen[0]


def _bring_up_to_date(build: Build, jobs: Sequence[AnyJob]) -> None:
    for job in jobs:
        if build.assess(job) and (error := build.perform(job).error):
            raise error


def _require_in_all(build: Build, place: KeepPlace, names: Sequence[str]) -> None:
    """The other targets may have other steps before this one, and so other nodes."""
    for target, job in place.others.items():
        _bring_up_to_date(build, build.freshness.dependencies.leading_to(job.previous))
        try:
            choose_nodes(read_skeleton(Path(job.previous.output)), names)
        except BuildError as error:
            raise BuildError(
                f"the list does not suit {target}, which has its {job.step.use} from the same text",
                details=[error.what],
                where=job.where,
                fix=f"give the target a step of its own, with {toml_pairs({KEY: names})}",
            ) from None


def _row(trial: Trial, layers: int) -> list[str]:
    kept = f"{len(trial.kept)} of {counted(layers, 'layer')} kept"
    outcome = "passes" if trial.passed else "overflows" if trial.overflows else "fails"
    return [kept, score_text(trial.score), size_text(trial.size), outcome]


def _ranked(search: Search) -> list[tuple[Layer, float]]:
    """Each layer that was measured alone, with the relative error that it causes."""
    return [(layer, math.sqrt(harm)) for layer, harm in sorted(search.harms.items(), key=lambda item: -item[1])]


def _ranking_lines(search: Search) -> list[str]:
    kept = search.best.kept
    rows = [
        [layer.name, layer.operator, size_text(layer.weight_bytes), _error_text(error), "kept" * (layer in kept)]
        for at, (layer, error) in enumerate(_ranked(search))
        if at < _LAYERS_SHOWN or layer in kept
    ]
    return section("the worst layers, with their weights and the outputs' error if only that layer is narrowed", rows)


def _error_text(error: float) -> str:
    return f"{error:.2%}" if math.isfinite(error) else "overflow"


def _result_lines(search: Search, accuracy: Accuracy) -> list[str]:
    shown = sorted({*search.trials[:2], search.best}, key=lambda trial: len(trial.kept))
    return section(f"{accuracy.metric} and size", [_row(trial, len(search.layers)) for trial in shown])


def _narrowed_share(search: Search) -> float:
    total, kept = (sum(layer.weight_bytes for layer in layers) for layers in (search.layers, search.best.kept))
    return 1 - kept / total if total else 1


def _advice(ending: Ending, search: Search, tuned: StepJob, limit: str) -> list[str]:
    best, use = search.best, tuned.step.use
    reached = f"the best was {score_text(best.score)}, with {counted(len(best.kept), 'layer')} kept"
    growth = best.size - search.trials[0].size
    cost = size_text(growth) if growth > 0 else "nothing"
    lines = [
        {
            "passes already": "the target passes its gate as it is",
            "found": f"keeping {counted(len(best.kept), 'layer')} costs {cost}, "
            f"and {_narrowed_share(search):.0%} of the weights are still narrowed",
            "fails unnarrowed": f"nothing passes: the gate fails even if {use} narrows no layer; see to its bounds, "
            "its samples and the other steps",
            "nothing passes": f"nothing passes unless {use} narrows no layer; {reached}",
            "out of time": f"nothing passed within {limit}; {reached}; raise --time-limit, or use fewer samples",
        }[ending]
    ]
    if ending == "found" and search.cut_short:
        lines.append(f"time ran short, so a longer --time-limit than {limit} may find a shorter list")
    return lines


def _figures(search: Search) -> dict[str, Any]:
    def described(trial: Trial) -> dict[str, Any]:
        return {"kept": len(trial.kept), "score": trial.score, "passed": trial.passed, "bytes": trial.size}

    return {
        "best": described(search.best) | {"narrowed_share": _narrowed_share(search)},
        "cut_short": search.cut_short,
        "layers": len(search.layers),
        "ranking": [
            {
                "node": layer.name,
                "operator": layer.operator,
                "weight_bytes": layer.weight_bytes,
                "error": error if math.isfinite(error) else None,
            }
            for layer, error in _ranked(search)
        ],
        "trials": list(map(described, search.trials)),
        "probes": search.probes,
    }
