"""What the page shows when a variant's row is opened: its chain, its checks, its files and how to deploy it."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from urllib.parse import quote

from pipeline.artifact.checks import CHECKS_FILE, Checks, Comparison, Remarks
from pipeline.artifact.description import Part, Source
from pipeline.measure.timing import Timing
from pipeline.report.attention import failure_details
from pipeline.report.markup import Content, Markup, tag
from pipeline.report.overview import Variant
from pipeline.util.text import abridged, counted, score_text, shape_text
from pipeline.util.units import size_text, time_text

_MOST_LINES = 8
_LONGEST_VALUE = 160


def variant_details(variant: Variant) -> Iterator[Content]:
    artifact = variant.artifact
    if variant.failure:
        yield tag("h4", "The last build failed")
        yield tag("p", variant.failure["error"]["what"])
        yield failure_details(variant, variant.failure)
    if not artifact:
        command = f"doit build:{variant.model}:{variant.target}"
        yield None if variant.failure else tag("p", "Build it with ", tag("code", command))
        return
    if artifact["stale"]:
        yield tag(
            "p.caution",
            f"What follows is the artifact of an earlier build. It is out of date: {artifact['stale_reason']}",
        )
    for name, own, checks in variant.parts:
        yield tag("h4.part", "Part ", tag("code", name)) if name else None
        yield _chain(own)
        yield tag("div.columns", _interface(own), _results(checks, variant.backend))
        yield [tag("h4", "Deploy"), tag("pre", str(own["deploy"]))] if own.get("deploy") else None
    yield _timing(variant.timing) if variant.timing else None
    names = [*artifact["files"], CHECKS_FILE]
    paths = {name: quote(f"./{artifact['path']}/{name}", errors="replace") for name in names}
    yield tag("h4", "Files")
    yield tag("p.names", [[tag("a", name, href=path), " "] for name, path in paths.items()])


def source_text(source: Source) -> str:
    command = source.get("command")
    words = command if isinstance(command, list) else [source.get(key) for key in ("path", "url", "hf", "file")]
    return " ".join(str(word) for word in (*words, source.get("member")) if word)


def _timing(timing: Timing) -> Content:
    times = {"one run": timing.latency_ms, "the source's": timing.source_latency_ms, "loading": timing.load_ms}
    rows = [[name, time_text(milliseconds / 1000)] for name, milliseconds in times.items() if milliseconds]
    rows += [["memory", size_text(timing.memory_bytes)]] if timing.memory_bytes else []
    notes = filter(None, [f"fed {timing.inputs}", timing.note])
    return [tag("h4", f"Timed in {timing.runtime}"), _table(rows), _lines("note", list(notes))]


def _chain(artifact: Part) -> Markup:
    source = artifact["source"]
    before = source["operators"]
    facts = f"{counted(sum(source['operators'].values()), 'node')}, sha256 {source['sha256'][:12]}"
    links = [tag("li", tag("b", "source"), " ", source_text(source), tag("p.note", facts))]
    for step in artifact["steps"]:
        change = Counter(step["operators"])
        change.subtract(before)
        operators = ", ".join(f"{count:+d} {name}" for name, count in sorted(change.items()) if count)
        told = [
            _lines("note", [operators] if operators else []),
            _lines("note", step["changed"]),
            _lines("caution", [f"declined: {line}" for line in step["declined"]]),
            _lines("caution", step["warnings"]),
        ]
        links.append(tag("li", tag("b", step["use"]), " ", tag("code", ", ".join(_settings(step["parameters"]))), told))
        before = step["operators"]
    return tag("ol.chain", links)


def _settings(parameters: Mapping[str, object]) -> Iterator[str]:
    for name, value in parameters.items():
        if value or type(value) in (int, float):
            text = json.dumps(value, ensure_ascii=False)
            yield f"{name} = {text if len(text) <= _LONGEST_VALUE else text[:_LONGEST_VALUE] + '…'}"


def _interface(artifact: Part) -> Markup:
    rows = [
        [side, tag("code", value["name"]), f"{value['type']} {shape_text(value['shape'])}"]
        for side, values in (("input", artifact["inputs"]), ("output", artifact["outputs"]))
        for value in values
    ]
    return tag("div", tag("h4", "Interface"), _table(rows))


def _results(checks: Checks, backend: str) -> Iterator[Content]:
    equivalence, loaded, accuracy = checks.equivalence, checks.backend, checks.accuracy
    yield _result(
        f"Against the source: {equivalence.get('verdict', 'unknown')}",
        equivalence,
        _lines("caution", [equivalence["reason"]] if "reason" in equivalence else []),
        _errors(equivalence),
        _lines("note", [f"fed {equivalence['inputs']}"] if equivalence.get("inputs", "none") != "none" else []),
    )
    allowed = [f"accepted by allow: {broken['message']}" for broken in loaded.get("allowed", ())]
    title = f"In {loaded.get('runtime') or backend}: {loaded.get('verdict', 'unknown')}"
    yield _result(title, loaded, _errors(loaded), _lines("caution", allowed))
    if accuracy:
        figures = {"artifact": accuracy["artifact"], "source": accuracy["source"]}
        figures |= {"min": accuracy.get("min"), "max": accuracy.get("max"), "max_drop": accuracy.get("max_drop")}
        how = f"{counted(accuracy['samples'], 'sample')} of {accuracy.get('inputs')}, in {accuracy['runtime']}"
        scores = _table([[key, score_text(figure)] for key, figure in figures.items() if figure is not None])
        yield _result(f"Accuracy: {accuracy['metric']}", accuracy, scores, tag("p.note", how))


def _result(title: str, record: Remarks, *content: Content) -> Markup:
    remarks = [_lines("caution", record.get("warnings", [])), _lines("note", record.get("notes", []))]
    return tag("div", tag("h4", title), content, remarks)


def _errors(record: Comparison) -> Markup | None:
    rows = [
        [tag("code", output["name"]), *(_figure(output.get(key)) for key in ("max_abs_error", "tolerance"))]
        for output in record.get("outputs", ())
    ]
    return _table(rows, ["Compared", "Largest error", "Tolerance"]) if rows else None


def _figure(number: object) -> str:
    return f"{number:.3g}" if isinstance(number, int | float) else str(number or "")


def _table(rows: Iterable[Sequence[str]], heads: Sequence[str] = ()) -> Markup:
    head = tag("tr", [tag("th", text) for text in heads]) if heads else None
    return tag("table", head, [tag("tr", [tag("td", cell) for cell in row]) for row in rows])


def _lines(kind: str, lines: Sequence[str]) -> list[Markup]:
    """artifact.json and checks.json have them all."""
    return [tag(f"p.{kind}", line) for line in abridged(lines, _MOST_LINES)]
