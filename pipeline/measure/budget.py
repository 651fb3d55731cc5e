"""Holding an artifact to its budget. A miss counts only if it is larger than the noise, and is seen again."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from pipeline.errors import BuildError
from pipeline.manifest.model import Budget
from pipeline.measure.timing import Effort, Timing, this_machine
from pipeline.util.units import size_text, time_text

_MEMORY_NOISE = 0.02
_AGAIN = Effort(least_seconds=3, most_seconds=5)
_MOST_TRIES = 3


@dataclass(frozen=True, slots=True)
class _Miss:
    key: str
    text: str
    is_clear: bool
    """Whether it is larger than the noise."""


def require_size(size: int, budget: Budget) -> None:
    if budget.size is not None and size > budget.size:
        found, allowed = size_text(size), size_text(budget.size)
        if found == allowed:
            found, allowed = f"{size:,} B", f"{budget.size:,.0f} B"
        raise BuildError(
            f"the budget is missed: size is {found}, and may be {allowed}",
            fix="narrow the model, as with quantize_weights, or raise the budget",
        )


def hold_to(budget: Budget, measure: Callable[[Effort], Timing], first: Timing) -> tuple[Timing, list[str]]:
    """The last timing, with a warning for each miss that may be noise. It measures again only after a miss."""
    timing, seen = first, Counter[str]()
    for tries in range(1, _MOST_TRIES + 1):
        misses = list(_misses(timing, budget))
        seen.update(miss.key for miss in misses if miss.is_clear)
        if confirmed := [miss for miss in misses if seen[miss.key] > 1]:
            raise _missed(confirmed, timing)
        if not misses or tries == _MOST_TRIES:
            break
        timing = measure(replace(_AGAIN, memory=budget.memory is not None))
    return timing, [f"the budget is missed, but within the noise: {miss.text}" for miss in misses]


def _misses(timing: Timing, budget: Budget) -> Iterator[_Miss]:
    if budget.latency is not None and (latency := _known("latency", timing.latency_ms, timing) / 1000) > budget.latency:
        text = f"latency is {time_text(latency)}, and may be {time_text(budget.latency)}"
        yield _Miss("latency", text, latency > budget.latency * (1 + timing.latency_noise))
    if budget.speedup is not None and (speedup := _known("speedup", timing.speedup, timing)) < budget.speedup:
        text = f"speedup is {speedup:.3g}, and must be {budget.speedup:g}"
        yield _Miss("speedup", text, speedup * (1 + timing.speedup_noise) < budget.speedup)
    if budget.memory is not None and (memory := _known("memory", timing.memory_bytes, timing)) > budget.memory:
        text = f"memory is {size_text(memory)}, and may be {size_text(budget.memory)}"
        yield _Miss("memory", text, memory > budget.memory * (1 + _MEMORY_NOISE))


def _known(key: str, figure: float | None, timing: Timing) -> float:
    if figure is None:
        raise BuildError(
            f"the budget's {key} cannot be measured: {timing.note or 'this system does not tell it'}",
            fix=f"take {key} out of this target's budget; where the model has it, move it to the other targets",
        )
    return figure


def _missed(misses: list[_Miss], timing: Timing) -> BuildError:
    error = BuildError(
        f"the budget is missed: {'; '.join(miss.text for miss in misses)}",
        details=[f"measured twice in {timing.runtime}, on {this_machine()}", f"fed {timing.inputs}"],
        fix="give the target faster steps, or loosen the budget",
    )
    error.facts["missed"] = [miss.key for miss in misses]
    return error
