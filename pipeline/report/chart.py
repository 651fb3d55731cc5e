"""A model's variants as small SVG charts: speed or size against accuracy, or bars where no accuracy was measured."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from pipeline.artifact.checks import Accuracy, passing_score
from pipeline.report.markup import Content, Markup, tag
from pipeline.report.overview import STATES, Variant
from pipeline.report.speed import latency_text
from pipeline.util.text import counted, score_text, shortened
from pipeline.util.units import size_text, time_text

_WIDTH, _HEIGHT = 340, 200
_LEFT, _RIGHT, _TOP, _BOTTOM = 50, 318, 10, 176
_BAR_ROW = 30
_LETTER, _LINE = 6.4, 12
"""The room that a label takes, in a wide sans-serif font."""
_LONGEST_LABEL = 24
_SAME_SPOT = 7
_RADIUS, _LEAST_RADIUS, _LARGEST_RADIUS = 4, 2.5, 9

Box = tuple[float, float, float, float]
"""Left, top, right and bottom."""


@dataclass(slots=True)
class _Spot:
    """The variants of one state that would hide each other."""

    x: float
    y: float
    variants: list[Variant]
    radius: float


@dataclass(frozen=True, slots=True)
class _Axis:
    """What a chart sets against accuracy."""

    title: str
    of: Callable[[Variant], float]
    text: Callable[[float], str]


_SIZE = _Axis("Size and accuracy", lambda each: each.size or 0, lambda size: size_text(size).replace(".0 ", " "))
_TIME = _Axis(
    "Time of one run and accuracy", lambda each: ((each.timing and each.timing.latency_ms) or 0) / 1000, time_text
)


def charts(variants: Sequence[Variant]) -> list[Markup]:
    """Scores are comparable only for one metric on one set of samples, so each such pair gets its own chart."""
    sized = [variant for variant in variants if variant.size is not None]
    by_measure = defaultdict(list)
    for variant in sized:
        if variant.accuracy and math.isfinite(variant.accuracy["artifact"]):
            by_measure[_measure(variant.accuracy)].append(variant)
    figures = []
    for measure, own in by_measure.items():
        timed = [variant for variant in own if variant.timing]
        figures += [_scatter(_TIME, measure, timed)] if timed else []
        figures += [_scatter(_SIZE, measure, own)] if timed != own else []
    scored = {variant.name for own in by_measure.values() for variant in own}
    rest = [variant for variant in sized if variant.name not in scored]
    is_measured = any(variant.accuracy for variant in variants)
    caption = "Size of the others, whose accuracy was not measured" if is_measured else "Size. No accuracy was measured"
    return figures + ([_bars(caption, rest)] if rest else [])


def _measure(accuracy: Accuracy) -> str:
    part = f' of part "{accuracy["part"]}"' if "part" in accuracy else ""
    against = "" if accuracy.get("labelled") else " against the source"
    data = f" of {accuracy['inputs']}" if "inputs" in accuracy else ""
    return f"{accuracy['metric']}{part}{against}, on {counted(accuracy['samples'], 'sample')}{data}"


def _bars(caption: str, variants: list[Variant]) -> Markup:
    def look(variant: Variant) -> tuple[str, str]:
        speed = f"{time_text(_TIME.of(variant))}, " if variant.timing else ""
        return speed + size_text(variant.size or 0), variant.state

    largest = max(variant.size or 1 for variant in variants)
    rows: list[Content] = []
    for (size, state), alike in groupby(sorted(variants, key=lambda each: (each.size, each.state)), look):
        own, top = list(alike), len(rows) * _BAR_ROW
        width = max((own[0].size or 0) / largest * _WIDTH, 1)
        rows.append(
            tag(
                f"g.{state}",
                tag("title", _tooltip(own)),
                tag("text.label", _label(own, 46 - len(size)), y=top + 11),
                tag("text", size, x=_WIDTH, y=top + 11, text_anchor="end"),
                tag("rect", y=top + 16, width=width, height=7, rx=2),
            )
        )
    return _figure(caption, len(rows) * _BAR_ROW, rows)


def _scatter(axis: _Axis, measure: str, variants: list[Variant]) -> Markup:
    records = [variant.accuracy for variant in variants]
    marks = {"source": {each["source"] for each in records}, "gate": set(map(passing_score, records))}
    levels = {name: value for name, (value, *others) in marks.items() if not others and value is not None}
    levels = {name: value for name, value in levels.items() if math.isfinite(value)}
    scores = [*(each["artifact"] for each in records), *levels.values()]
    margin = (max(scores) - min(scores)) / 7 or abs(scores[0]) / 100 or 1
    low, high = min(scores) - margin, max(scores) + margin
    sources = _source_times(variants) if axis is _TIME and "source" in levels else {}
    widest = max([*map(axis.of, variants), *sources.values()]) * 1.08 or 1
    x_of, y_of = _scale(0, widest, _LEFT, _RIGHT), _scale(low, high, _BOTTOM, _TOP)

    drawn: list[Content] = []
    for tick in _ticks(0, widest, 3):
        drawn.append(tag("line.grid", x1=x_of(tick), x2=x_of(tick), y1=_TOP, y2=_BOTTOM))
        text = axis.text(tick) if tick else "0"
        drawn.append(tag("text", text, x=x_of(tick), y=_BOTTOM + 16, text_anchor="middle"))
    for tick in _ticks(low, 1 if max(scores) <= 1 < high else high, 4):
        drawn.append(tag("line.grid", x1=_LEFT, x2=_WIDTH, y1=y_of(tick), y2=y_of(tick)))
        drawn.append(tag("text", f"{tick:.6g}", x=_LEFT - 5, y=y_of(tick) + 4, text_anchor="end"))
    drawn += [tag(f"line.{name}", x1=_LEFT, x2=_WIDTH, y1=y_of(at), y2=y_of(at)) for name, at in levels.items()]

    spots = _spots(variants, axis, x_of, y_of)
    taken = [_around(spot.x, spot.y, spot.radius + 1) for spot in spots]
    for runtime, seconds in sources.items():
        x, y = x_of(seconds), y_of(levels["source"])
        tooltip = tag("title", f"the source in {runtime}: {time_text(seconds)}")
        drawn.append(tag("path.origin", tooltip, d=f"M{x:.1f} {y - 5:.1f}l5 5l-5 5l-5-5z"))
        taken.append(_around(x, y, 5))
    for spot in spots:
        label = _label(spot.variants, _LONGEST_LABEL)
        label += f", {size_text(spot.variants[0].size or 0)}" if axis is _TIME else ""
        box = next((box for box in _places(spot, len(label) * _LETTER) if _is_free(box, taken)), None)
        taken += [box] if box else []
        name = box and tag("text.label", label, x=(box[0] + box[2]) / 2, y=box[3] - 2, text_anchor="middle")
        drawn.append(tag(f"g.{spot.variants[0].state}", tag("title", _tooltip(spot.variants)), name, _marker(spot)))
    key = [[" ", tag(f"span.key.{name}", f"{name} {score_text(at)}")] for name, at in levels.items()]
    legend = [tag("p.note", key) if key else None]
    if axis is _TIME:
        legend.append(tag("p.note", "A dot's area is its size." + (" ◇ is the source." if sources else "")))
    return _figure(f"{axis.title}: {measure}", _HEIGHT, drawn, legend)


def _source_times(variants: list[Variant]) -> dict[str, float]:
    """In seconds, by runtime."""
    timings = (variant.timing for variant in variants if variant.timing)
    return {each.runtime or "": each.source_latency_ms / 1000 for each in timings if each.source_latency_ms}


def _around(x: float, y: float, reach: float) -> Box:
    return x - reach, y - reach, x + reach, y + reach


def _figure(caption: str, height: int, drawn: Content, key: Content = None) -> Markup:
    image = tag("svg", drawn, viewBox=f"0 0 {_WIDTH} {height}", role="img", aria_label=caption)
    return tag("figure", tag("figcaption", caption), image, key)


def _scale(low: float, high: float, start: float, end: float) -> Callable[[float], float]:
    return lambda value: start + (value - low) / ((high - low) or 1) * (end - start)


def _ticks(low: float, high: float, about: int) -> list[float]:
    """Round numbers within the range."""
    rough = (high - low) / about
    if not 1e-9 < rough < math.inf:
        return []
    power = 10.0 ** math.floor(math.log10(rough))
    step = power * min((1, 2, 5, 10), key=lambda factor: abs(math.log(factor * power / rough)))
    return [count * step for count in range(math.ceil(low / step), math.floor(high / step + 1e-6) + 1)]


def _spots(
    variants: list[Variant], axis: _Axis, x_of: Callable[[float], float], y_of: Callable[[float], float]
) -> list[_Spot]:
    spots: list[_Spot] = []
    largest = max(variant.size or 1 for variant in variants)
    for variant in variants:
        x, y = x_of(axis.of(variant)), y_of(variant.accuracy["artifact"])
        alike = (spot for spot in spots if spot.variants[0].state == variant.state)
        if near := next((spot for spot in alike if math.hypot(spot.x - x, spot.y - y) < _SAME_SPOT), None):
            near.variants.append(variant)
        else:
            by_size = max(_LARGEST_RADIUS * math.sqrt((variant.size or 0) / largest), _LEAST_RADIUS)
            spots.append(_Spot(x, y, [variant], by_size if axis is _TIME else _RADIUS))
    return spots


def _marker(spot: _Spot) -> Markup:
    """Its shape tells the state too, for those who cannot tell the colours apart."""
    state = spot.variants[0].state
    if state == "missed":
        return tag("path", d=f"M{spot.x - 4:.1f} {spot.y - 4:.1f}l8 8m0-8l-8 8")
    return tag("circle" if state == "verified" else "circle.hollow", cx=spot.x, cy=spot.y, r=spot.radius)


def _places(spot: _Spot, width: float) -> Iterator[Box]:
    """Where a label could stand, the best place first."""
    centred = min(max(spot.x - width / 2, _LEFT + 2), _WIDTH - width)
    gap = spot.radius + 2
    above, below, level = spot.y - gap - _LINE, spot.y + gap, spot.y - _LINE / 2
    after, before = spot.x + gap + 1, spot.x - gap - 1 - width
    beside = [(left, top) for top in (level, above + 3, below - 3) for left in (after, before)]
    for left, top in ((centred, above), (centred, below), *beside):
        yield left, top, left + width, top + _LINE


def _is_free(box: Box, taken: list[Box]) -> bool:
    left, top, right, bottom = box
    is_inside = left >= _LEFT and right <= _WIDTH and top >= 0 and bottom <= _BOTTOM + 4
    return is_inside and not any(left < r and lf < right and top < b and t < bottom for lf, t, r, b in taken)


def _label(variants: list[Variant], longest: int) -> str:
    """A target's name, or what several have in common, such as "ort-*-int8 (9)"."""
    listed = ", ".join(variant.target for variant in variants)
    names = [variant.target.split("-") for variant in variants]
    shared = [pieces[0] if len(set(pieces)) == 1 else "*" for pieces in zip(*names, strict=False)]
    if len(variants) == 1:
        name, count = variants[0].target, ""
    elif len(set(map(len, names))) == 1 and set(shared) != {"*"}:
        name, count = "-".join(piece for piece, _ in groupby(shared)), f" ({len(variants)})"
    elif len(listed) <= longest:
        name, count = listed, ""
    else:
        name, count = variants[0].target, f" +{len(variants) - 1}"
    half = (longest - len(count) - 1) // 2
    return (name if len(name + count) <= longest else f"{name[:half]}…{name[-half:]}") + count


def _tooltip(variants: list[Variant]) -> str:
    first = variants[0]
    score = [score_text(first.accuracy["artifact"])] if first.accuracy else []
    speed = [latency_text(first.timing)] if first.timing else []
    figures = ", ".join([size_text(first.size or 0), *speed, *score, STATES[first.state]])
    return f"{shortened([variant.target for variant in variants], 12)}: {'about ' * (len(variants) > 1)}{figures}"
