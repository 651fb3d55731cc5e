"""`dist/index.html`: one file that needs no network."""

import base64
import hashlib
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from pipeline.artifact.checks import METHODS, Accuracy, Checks
from pipeline.measure.timing import Timing
from pipeline.report.attention import attention
from pipeline.report.chart import charts
from pipeline.report.markup import Content, Markup, tag
from pipeline.report.overview import STATES, Model, Variant, count_states, state_of
from pipeline.report.speed import latency_text, speedup_text
from pipeline.report.variant_details import source_text, variant_details
from pipeline.util.text import counted, score_text, shortened
from pipeline.util.units import size_text

_STATIC = Path(__file__).parent / "static"
_MOST_OPEN = 20
"""A larger zoo shows a line for each model, which opens."""
_BY = {"proof": "by proof", "run": "by a run", "accuracy": "by accuracy"}
_GLOSSARY = {
    "by proof": "The artifact's graph and weights are the source's expression, so it is equal on every input.",
    "by a run": "The artifact and its source ran on the same inputs, and agreed: exactly (identical), or within the "
    "tolerance of its steps (close).",
    "by accuracy": "The artifact passed its accuracy gate on real samples.",
    "partly verified": "It was compared only up to a node that cannot run here, such as a TensorRT plug-in.",
    "unverified": "No fault was found, but the comparison was incomplete.",
    "not checked": "The target has verify = false.",
    "stale": "The artifact is older than its manifest, source or code.",
    "not built": "The manifest declares it, but no build has asked for it or has come that far.",
    "ran": "The backend's own runtime ran the artifact, and agreed.",
    "built, parsed": "The backend's compiler or runtime took the artifact. No result of it was shown to agree.",
    "speed": "The time of one run on the machine that wrote this page, and the speedup over the source in the same "
    "runtime.",
    "rules-only": "Only the backend's rules were applied.",
}


def render_page(models: Sequence[Model]) -> bytes:
    style, script = ((_STATIC / name).read_text(encoding="utf-8") for name in ("page.css", "page.js"))
    # The browser is told to run this one script and to fetch nothing, whatever a model's names may hold.
    script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{script_hash}'"
    cards = [
        [_model(model, len(models) <= _MOST_OPEN or (model.is_urgent and number < _MOST_OPEN)), "\n"]
        for number, model in enumerate(models)
    ]
    terms = [[tag("dt", term), tag("dd", meaning)] for term, meaning in _GLOSSARY.items()]
    body = tag(
        "body",
        _header(models),
        attention(models),
        tag("section.models", tag("h2", "Models"), cards) if models else None,
        tag("section", tag("h2", "What the words mean"), tag("dl", terms)),
        tag("script", Markup(script)),
    )
    return (
        '<!doctype html>\n<html lang="en">\n<head>\n<meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">\n'
        f"<title>Model zoo</title>\n<style>{style}</style>\n</head>\n{body}\n</html>\n"
    ).encode("utf-8", "replace")


def _header(models: Sequence[Model]) -> Markup:
    variants = [variant for model in models for variant in model.variants]
    counts = count_states(variants)
    verified = [variant.checks for variant in variants if variant.state == "verified"]
    methods = Counter(checks.verified_by for checks in verified)
    how = ", ".join(f"{methods[method]} {_BY[method]}" for method in METHODS if methods[method])
    ran = sum(checks.backend.get("verdict") == "ran" for checks in verified)
    counts.pop("verified", None)
    return tag(
        "header",
        tag("h1", "Model zoo"),
        tag("p.note", f"{counted(len(models), 'model')}, {counted(len(variants), 'target')}"),
        Markup('<input type="search" placeholder="Filter by model, target or state" aria-label="Filter" hidden>'),
        tag(
            "p.totals",
            _chips(counts),
            tag("span.chip.verified" if verified else "span.chip.unchecked", f"{len(verified)} verified"),
            f" ({how}). {ran} of them also ran in the backend's own runtime." if verified else None,
        ),
    )


def _chips(counts: dict[str, int]) -> Content:
    return [[tag(f"span.chip.{state}", f"{count} {STATES[state]}"), " "] for state, count in counts.items()]


def _model(model: Model, is_open: bool) -> Markup:
    artifacts = [variant.artifact for variant in model.variants if variant.artifact]
    sources = dict.fromkeys(source_text(own["source"]) for variant in model.variants for _, own, _ in variant.parts)
    licences = dict.fromkeys(artifact["license"] for artifact in artifacts)
    about = " · ".join(filter(None, [shortened(list(sources), 3), *licences]))
    has_scores = any(variant.accuracy or variant.checks.accuracy for variant in model.variants)
    heads = [tag("th", "Target"), tag("th", "Steps"), tag("th.number", "Size")]
    has_timings = any(variant.timing for variant in model.variants)
    heads += [tag("th.number", "Speed")] * has_timings + [tag("th.number", "Accuracy")] * has_scores
    heads += [tag("th", "Verdict"), tag("th", "Backend")]
    rows = [_variant(variant, has_scores, has_timings, len(heads)) for variant in model.variants]
    return tag(
        "details.model.card",
        tag("summary", tag("h3", model.name), " ", _chips(count_states(model.variants)), tag("span.note", about)),
        tag(
            "div.body",
            tag("table.variants", tag("thead", tag("tr", heads)), rows),
            tag("aside", charts(model.variants)),
        ),
        id=model.name,
        open="" if is_open else None,
    )


def _variant(variant: Variant, has_scores: bool, has_timings: bool, columns: int) -> Markup:
    """Its row, one for each part, and one that the style sheet shows while the first row's <details> is open."""

    def row(
        name: Markup,
        steps: Sequence[str],
        size: int | None,
        timing: Timing | None,
        accuracy: Accuracy,
        *verdicts: Content,
    ) -> list[Markup]:
        cells = [tag("th", name, scope="row"), tag("td.steps", " → ".join(steps))]
        cells.append(tag("td.number", "" if size is None else size_text(size)))
        cells += [tag("td.number", _speed(timing))] * has_timings + [tag("td.number", _score(accuracy))] * has_scores
        return cells + [tag("td", verdict) for verdict in verdicts]

    checks, parts = Checks() if variant.failure else variant.checks, [] if variant.failure else variant.parts
    built_with = variant.artifact.get("steps", []) if variant.artifact else []
    steps = variant.failure["steps"] if variant.failure else [step["use"] for step in built_with]
    name = tag("details", tag("summary", variant.target))
    verdicts = _verdict(variant.state, checks), [tag("span.note", variant.backend), " ", _loaded(checks)]
    rows = [tag("tr", row(name, steps, variant.size, variant.timing, variant.accuracy, *verdicts))]
    for part, own, its in parts:
        if part:
            steps, verdict = [step["use"] for step in own["steps"]], _verdict(state_of(its), its)
            rows.append(tag("tr.part", row(tag("span", part), steps, None, None, its.accuracy, verdict, _loaded(its))))
    rows.append(tag("tr.more", tag("td", variant_details(variant), colspan=columns)))
    method = checks.verified_by if variant.state == "verified" else ""
    words = [variant.name, variant.backend, STATES[variant.state], method, *(part for part, _, _ in parts)]
    words += [record.get("verdict", "") for record in (checks.equivalence, checks.backend)]
    return tag("tbody.variant", rows, id=variant.name, data_words=" ".join(filter(None, words)))


def _verdict(state: str, checks: Checks) -> Content:
    text = f"verified {_BY[checks.verified_by]}" if state == "verified" else STATES[state]
    verdict = checks.equivalence.get("verdict") if state in ("verified", "partly") else None
    return [tag(f"span.chip.{state}", text), " ", tag("span.note", verdict) if verdict else None]


def _loaded(checks: Checks) -> Markup:
    return tag("span.word", checks.backend.get("verdict"))


def _speed(timing: Timing | None) -> Content:
    if not timing:
        return None
    kind = "caution" if timing.is_slower else "note"
    return [latency_text(timing), " ", tag(f"span.{kind}", speedup_text(timing)) if timing.speedup else None]


def _score(accuracy: Accuracy) -> Content:
    return [tag("span.note", accuracy["metric"]), " ", score_text(accuracy["artifact"])] if accuracy else None
