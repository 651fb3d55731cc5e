"""The results as a Markdown table."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from benchmarks.measure import Contestant


@dataclass
class Table:
    rows: list[Sequence[str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    apart: list[str] = field(default_factory=list)
    """Tables with columns of their own."""

    def add_apart(self, head: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
        self.apart.append(_markdown(head, rows))

    def add(self, job: str, ours: Contestant, *others: Contestant) -> None:
        """Each ratio is zoomake's figure divided by the other's, so less is better."""
        for other in others:
            ratios = f"{ours.time / other.time:.2f}", f"{ours.memory / other.memory:.2f}"
            self.rows.append([job, _figures(ours), other.name, _figures(other), *ratios])
            job = ""

    def __str__(self) -> str:
        head = ["Job", "zoomake", "Beside", "Theirs", "Time ratio", "Memory ratio"]
        tables = [*self.apart, *([_markdown(head, self.rows)] if self.rows else [])]
        return "\n\n".join([*tables, "\n".join(f"- {note}" for note in self.notes)])


def _markdown(head: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [head, ["---"] * len(head), *rows])


def _figures(contestant: Contestant) -> str:
    return f"{contestant.time:.2f} s, {contestant.memory / 1e6:.0f} MB"
