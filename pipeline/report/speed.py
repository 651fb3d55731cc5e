"""A timing in words, for the terminal and the page."""

from pipeline.measure.timing import Timing
from pipeline.util.units import size_text, time_text


def latency_text(timing: Timing) -> str:
    if timing.first_token_ms and timing.next_token_ms:
        return f"{time_text(timing.first_token_ms / 1000)}, then {time_text(timing.next_token_ms / 1000)} a token"
    return time_text(timing.latency_ms / 1000) if timing.latency_ms else "-"


def speedup_text(timing: Timing) -> str:
    if not timing.speedup:
        return "-"
    return f"{timing.speedup:.2f}x" + (", slower" if timing.is_slower else "")


def size_share(timing: Timing) -> str:
    whole = timing.source_size_bytes
    return f"{timing.size_bytes / whole:.0%} of {size_text(whole)}" if whole else "-"


def speed_remark(timing: Timing) -> str:
    """What a reader must not overlook."""
    if timing.is_slower and timing.source_latency_ms and timing.latency_ms:
        ours, theirs = (time_text(each / 1000) for each in (timing.latency_ms, timing.source_latency_ms))
        return f"slower than its source: {ours} against {theirs}"
    return timing.note if timing.latency_ms or not timing.note else f"not timed: {timing.note}"
