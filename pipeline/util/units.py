"""Sizes and ages as people read and write them."""

import re
from collections.abc import Mapping

from pipeline.errors import BuildError

DAY = 86_400
_AGES = {"s": 1, "m": 60, "h": 3600, "d": DAY, "w": 7 * DAY, "": DAY}
_LATENCIES = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1, "min": 60}  # a bare "m" is more likely a slip for "ms"
_SIZES = {"": 1, "b": 1} | {
    prefix + ending: base**power
    for power, prefix in enumerate("kmgt", 1)
    for ending, base in (("", 1000), ("b", 1000), ("ib", 1024))
}
_AMOUNT = re.compile(r"\s*(\d{1,20}(?:\.\d{1,15})?)\s*([a-z%]*)\s*", re.ASCII)


def size_text(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.95 or unit == "GB":
            break
        count /= 1000
    return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"


def time_text(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{seconds * 1000:.3g} ms"


def parse_latency(text: str, setting: str) -> float:
    """A short time such as "40ms", in seconds. It needs its unit."""
    return _amount(
        text.replace("\u00b5", "u").replace("\u03bc", "u"), _LATENCIES, "time", "500us, 40ms or 1.5s", setting
    )


def parse_percentage(text: str, setting: str) -> float:
    """A share such as "2%", as 0.02."""
    share = _amount(text, {"%": 1}, "percentage", '"2%", or as a number without quotes', setting) / 100
    if share > 1:
        raise BuildError(f'{setting} is "{text}"', fix='give at most "100%"')
    return share


def parse_size(text: str, setting: str) -> float:
    return _amount(text, _SIZES, "size", "500MB, 20GB or 1TiB", setting)


def parse_age(text: str, setting: str) -> float:
    """An age such as "12h", in seconds. A bare number is days."""
    return _amount(text, _AGES, "age", "12h, 30d or 8w", setting)


def parse_duration(text: str, setting: str) -> float:
    """A time such as "10m", in seconds. A bare number is seconds."""
    return _amount(text, _AGES | {"": 1}, "time", "90s, 10m or 2h", setting)


def _amount(text: str, units: Mapping[str, float], kind: str, examples: str, setting: str) -> float:
    found = _AMOUNT.fullmatch(text.lower())
    if not found or found[2] not in units:
        raise BuildError(f'{setting} is "{text}", which is no {kind}', fix=f"write it like {examples}")
    return float(found[1]) * units[found[2]]
