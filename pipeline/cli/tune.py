"""Find a short keep_nodes with which a target passes its accuracy gate, and write it into models.toml.

It ranks the layers of the target's quantize, quantize_weights or to_fp16 by the error that narrowing each causes, and
keeps the worst until the gate passes. The exit status is 1 if no list was found.
"""

import argparse
import math
import sys
from typing import Any

from pipeline.cli.common.confirmation import INTERRUPTED, confirmation
from pipeline.cli.common.output import report, section
from pipeline.engine.build import Build
from pipeline.engine.tuning import TuneRequest, tune
from pipeline.engine.zoo import open_zoo
from pipeline.errors import BuildError
from pipeline.report.terminal import Terminal, warn
from pipeline.search.kept_layers.search import Candidate, Ending, Layer, Search
from pipeline.search.recipes import KEY
from pipeline.store.cache import open_cache
from pipeline.util.paths import MANIFEST_FILE
from pipeline.util.text import counted, score_text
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


def run(arguments: argparse.Namespace) -> int:
    seconds = parse_duration(arguments.time_limit, "--time-limit")
    if arguments.samples < 1:
        raise BuildError(f"--samples is {arguments.samples}", fix="give 1 or more")
    request = TuneRequest(
        arguments.target, arguments.step, seconds, arguments.samples, arguments.reset, arguments.dry_run
    )
    with open_zoo(writable=True) as zoo:
        tuning = tune(Build(zoo, open_cache(zoo.manifest.cache, warn)), request, Terminal(sys.stderr).say)
    warn(*tuning.warnings)
    search = tuning.search
    lines = [*_ranking_lines(search), *_result_lines(search, tuning.metric), ""]
    lines += _advice(tuning.ending, search, tuning.step, arguments.time_limit)
    lines += confirmation(tuning.contest) if tuning.is_new else []
    if tuning.is_new:
        lines += tuning.written or [toml_pairs({KEY: tuning.names})]
    document = {"target": tuning.target, "step": tuning.step, "metric": tuning.metric, "outcome": tuning.ending}
    report(
        arguments,
        {**document, KEY: tuning.names, "written": bool(tuning.written), **_figures(search, tuning.score)},
        lines,
    )
    return INTERRUPTED if tuning.contest.interrupted else 0 if tuning.contest.winner else 1


def _row(trial: Candidate, layers: int) -> list[str]:
    kept = f"{len(trial.kept)} of {counted(layers, 'layer')} kept"
    outcome = "passes" if trial.passed else "overflows" if trial.overflows else "fails"
    return [kept, score_text(trial.score), size_text(trial.size), outcome]


def _ranked(search: Search) -> list[tuple[Layer, float]]:
    """Each layer that was measured alone, with the relative error that it causes."""
    ranked = sorted(search.sensitivities.items(), key=lambda item: -item[1])
    return [(layer, math.sqrt(squared)) for layer, squared in ranked]


def _ranking_lines(search: Search) -> list[str]:
    kept = search.best.kept
    rows = [
        [
            layer.name,
            layer.operator,
            size_text(layer.weight_bytes),
            _error_text(error),
            "kept" if layer in kept else "",
        ]
        for at, (layer, error) in enumerate(_ranked(search))
        if at < _LAYERS_SHOWN or layer in kept
    ]
    return section("the worst layers, with their weights and the outputs' error if only that layer is narrowed", rows)


def _error_text(error: float) -> str:
    return f"{error:.2%}" if math.isfinite(error) else "overflow"


def _result_lines(search: Search, metric: str) -> list[str]:
    shown = sorted({*search.trials[:2], search.best}, key=lambda trial: len(trial.kept))
    return section(f"{metric} and size", [_row(trial, len(search.layers)) for trial in shown])


def _narrowed_share(search: Search) -> float:
    total, kept = (sum(layer.weight_bytes for layer in layers) for layers in (search.layers, search.best.kept))
    return 1 - kept / total if total else 1


def _advice(ending: Ending, search: Search, use: str, limit: str) -> list[str]:
    best = search.best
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


def _figures(search: Search, score: float) -> dict[str, Any]:
    def described(trial: Candidate) -> dict[str, Any]:
        return {"kept": len(trial.kept), "score": trial.score, "passed": trial.passed, "bytes": trial.size}

    return {
        "best": described(search.best) | {"score": score, "narrowed_share": _narrowed_share(search)},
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
