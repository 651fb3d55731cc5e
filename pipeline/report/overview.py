"""The index arranged for the page: a grid of models by targets, and each model's chains merged into a tree."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

Entry = Mapping[str, Any]

OTHER_TARGETS = "other targets"
_MOST_COLUMNS = 8
_URGENCY = ("failed", "stale", "unverified", "skipped", "good")


@dataclass(slots=True)
class Product:
    """One target of a model: its artifact, its failure, or both."""

    model: str
    target: str
    artifact: Entry | None = None
    checks: Entry = field(default_factory=dict)
    failure: Entry | None = None

    @property
    def state(self) -> str:
        if self.failure or not self.artifact:
            return "failed"
        if self.artifact["stale"]:
            return "stale"
        verdict = self.artifact["verdicts"]["equivalence"]
        return verdict if verdict in ("unverified", "skipped") else "good"


@dataclass(slots=True)
class Link:
    """A source or a step, with all that is made from it."""

    told: Entry
    operators: list[tuple[str, int]]
    """How far the count of each operator rose or fell."""
    steps: list["Link"] = field(default_factory=list)
    products: list[Product] = field(default_factory=list)

    @property
    def parameters(self) -> dict[str, Any]:
        """Those that are not empty or false."""
        return {name: value for name, value in self.told["parameters"].items() if value or type(value) in (int, float)}


@dataclass(slots=True)
class Row:
    model: str
    products: list[Product]
    cells: dict[str, list[Product]]
    sources: list[Link]
    """More than one where a stale artifact came from an earlier source."""

    @property
    def state(self) -> str:
        return min((product.state for product in self.products), key=_URGENCY.index)


@dataclass(slots=True)
class Overview:
    columns: list[str]
    rows: list[Row]
    failures: Sequence[Entry]
    counts: dict[str, int]


def arrange(artifacts: Sequence[Entry], checks: Mapping[str, Entry], failures: Sequence[Entry]) -> Overview:
    """`checks` holds each artifact's checks.json by its path. The models that need attention come first."""
    products = {
        (a["model"], a["target"]): Product(a["model"], a["target"], a, checks[a["path"] + a.get("part", "")])
        for a in artifacts
    }
    for failure in failures:
        name = failure["model"], failure["target"]
        products.setdefault(name, Product(*name)).failure = failure
    columns = _columns(Counter(target for _, target in products))
    by_model = defaultdict(list)
    for name in sorted(products):
        by_model[name[0]].append(products[name])
    rows = [_row(model, own, columns) for model, own in by_model.items()]
    rows.sort(key=lambda row: min(_URGENCY.index(row.state), _URGENCY.index("skipped")))
    states = Counter(product.state for product in products.values())
    return Overview(columns, rows, failures, {state: states[state] for state in _URGENCY if states[state]})


def _columns(uses: Counter[str]) -> list[str]:
    """Rare targets share one column, so that the grid stays narrow."""
    if len(uses) <= _MOST_COLUMNS:
        return sorted(uses)
    return [*sorted(target for target, _ in uses.most_common(_MOST_COLUMNS - 1)), OTHER_TARGETS]


def _row(model: str, products: list[Product], columns: list[str]) -> Row:
    row = Row(model, products, {column: [] for column in columns}, [])
    for product in products:
        row.cells[product.target if product.target in row.cells else OTHER_TARGETS].append(product)
        if product.artifact:
            link = _follow(row.sources, product.artifact["source"], None)
            for step in product.artifact["steps"]:
                link = _follow(link.steps, step, link)
            link.products.append(product)
    return row


def _follow(links: list[Link], told: Entry, parent: Link | None) -> Link:
    for link in links:
        if link.told == told:
            return link
    change = Counter(told["operators"] if parent else ())
    change.subtract(parent.told["operators"] if parent else ())
    links.append(Link(told, sorted((name, count) for name, count in change.items() if count)))
    return links[-1]
