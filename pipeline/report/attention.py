"""The page's first section: one plain line for each thing that needs attention, with the rest folded away."""

import textwrap
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from pipeline.artifact.checks import passing_score
from pipeline.artifact.index import Error, Failure
from pipeline.report.markup import Content, Markup, tag
from pipeline.report.overview import STATES, URGENT, Model, Variant
from pipeline.util.text import accuracy_text, counted, score_text, shortened

_KINDS = {state: STATES[state] for state in URGENT} | {"warning": "warning"}
_LONGEST_LINE = 190
_MOST_LINES = 10
"""Of one kind, before the rest are folded."""
_MOST_MODELS_APART = 3
"""With one and the same line. More than that share it."""


@dataclass(frozen=True, slots=True)
class Notice:
    kind: str
    line: str
    variant: Variant
    more: Markup
    """What is folded under the line."""


def attention(models: Sequence[Model]) -> Markup:
    found: dict[str, list[Notice]] = {kind: [] for kind in _KINDS}
    for variant in (variant for model in models for variant in model.variants):
        for notice in _notices(variant):
            found[notice.kind].append(notice)
    sections: list[Content] = []
    for kind, notices in found.items():
        lines = [_line(group) for group in _grouped(notices)]
        shown = _MOST_LINES if len(lines) > _MOST_LINES + 1 else len(lines)
        summary = tag("summary", tag(f"span.chip.{kind}", _KINDS[kind]), f" and {len(lines) - shown} more")
        sections += [lines[:shown], tag("details.rest", summary, lines[shown:]) if lines[shown:] else None]
    if not any(found.values()):
        return tag("section.attention", tag("h2", "Nothing needs attention"))
    return tag("section.attention", tag("h2", "Needs attention"), tag("div.card", sections))


def failure_details(variant: Variant, failure: Failure) -> Markup:
    error = failure["error"]
    return tag(
        "div",
        tag("p", error["what"]) if error["what"] != _failure_line(error) else None,
        tag("p", tag("b", "Fix: "), error["fix"]) if error["fix"] else None,
        tag("pre", "\n".join(error["details"])) if error["details"] else None,
        tag("p.note", "Task ", tag("code", failure["task"]), f", in {error['where']}" if error["where"] else None),
        tag("p.note", "dist/ still holds the artifact of an earlier build, marked stale.")
        if variant.artifact
        else None,
    )


def _notices(variant: Variant) -> Iterator[Notice]:
    def told(kind: str, text: str) -> Notice:
        line = _headline(text)
        return Notice(kind, line, variant, tag("p", text) if line != text else Markup())

    if failure := variant.failure:
        part = f'part "{failure["part"]}": ' if "part" in failure else ""
        yield Notice(variant.state, part + _failure_line(failure["error"]), variant, failure_details(variant, failure))
        return
    if variant.artifact and variant.artifact["stale"]:
        yield told("stale", f"out of date: {variant.artifact['stale_reason']}")
    for name, own, checks in variant.parts:
        part = f'part "{name}": ' if name else ""
        if checks.equivalence.get("verdict") == "unverified":
            yield told("unverified", part + checks.equivalence.get("reason", "the comparison was incomplete"))
        warnings = [f"{step['use']}: {warning}" for step in own["steps"] for warning in step["warnings"]]
        for warning in (*warnings, *checks.backend.get("warnings", ()), *checks.accuracy.get("warnings", ())):
            yield told("warning", part + warning)


def _failure_line(error: Error) -> str:
    if (accuracy := error.get("accuracy")) and (least := passing_score(accuracy)) is not None:
        return f"it scores {accuracy_text(accuracy)}, and must reach {score_text(least)}"
    causes = error.get("causes")
    return _headline(f"{error['what']}: {shortened(causes, 3)}" if causes else error["what"])


def _headline(text: str) -> str:
    """The first clause. What follows it is advice, or a tool's own words."""
    clause = text.strip().partition("\n")[0].partition("; ")[0]
    line = textwrap.shorten(clause, _LONGEST_LINE, placeholder=" …") if len(clause) > _LONGEST_LINE else clause
    return line if len(line) > len(" …") else clause[:_LONGEST_LINE]


def _grouped(notices: list[Notice]) -> list[list[Notice]]:
    """One cause often stops all of a model's targets, or many models."""
    by_line: dict[str, dict[str, list[Notice]]] = defaultdict(lambda: defaultdict(list))
    for notice in notices:
        by_line[notice.line][notice.variant.model].append(notice)
    groups: list[list[Notice]] = []
    for by_model in by_line.values():
        apart = list(by_model.values())
        groups += apart if len(apart) <= _MOST_MODELS_APART else [[notice for own in apart for notice in own]]
    return groups


def _line(group: list[Notice]) -> Markup:
    first = group[0]
    variants = {notice.variant.name: notice.variant for notice in group}
    models = list(dict.fromkeys(variant.model for variant in variants.values()))
    if len(variants) == 1:
        subject = tag("a", first.variant.name, href=first.variant.link)
    elif len(models) == 1:
        subject = tag("a", f"{models[0]}, {counted(len(variants), 'target')}", href=first.variant.link)
    else:
        subject = tag("b", counted(len(models), "model"))

    by_text: dict[Markup, dict[str, Variant]] = defaultdict(dict)
    for notice in group:
        by_text[notice.more][notice.variant.name] = notice.variant
    folded = [
        [tag("p.names", [[tag("a", name, href=each.link), " "] for name, each in own.items()]), more]
        if len(variants) > 1
        else [more]
        for more, own in by_text.items()
    ]
    line = [tag(f"span.chip.{first.kind}", _KINDS[first.kind]), " ", tag("span.line", subject, " ", first.line)]
    words = " ".join([_KINDS[first.kind], *variants])
    if not any(map(any, folded)):
        return tag("div.notice", tag("p.summary", line), data_words=words)
    return tag("details.notice", tag("summary", line), tag("div.fold", folded), data_words=words)
