"""How a step is declared, and what it may tell the runner."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar, get_args, overload

from pipeline.errors import unknown

EXPORTS = {
    "BuildError": "pipeline.errors",
    "Declined": "pipeline.errors",
    "Report": "pipeline.api",
    "apply": "pipeline.cli.apply",
    "backend": "pipeline.backends.declaration",
    "step": "pipeline.api",
    "toolkit": "pipeline.graph.surgeon.toolkit",
}
"""The public names of `pipeline`, each with the module that defines it, or that it is."""

Changes = Literal["nothing", "rounding", "precision", "results"]
Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass
class Report:
    """What a step did. Returning one is optional."""

    changed: list[str] = field(default_factory=list)
    declined: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    renamed: dict[str, str] = field(default_factory=dict)
    """Old tensor name to new, so that the checks can follow the interface."""
    facts: dict[str, Any] = field(default_factory=dict)
    """Anything else that the checks need to know, as JSON data."""


@dataclass(frozen=True)
class Step:
    function: Callable[..., Any]
    changes: Changes
    weights: bool
    must_match: bool
    cleanup: bool

    @property
    def name(self) -> str:
        return self.function.__name__


@overload
def step(function: Function, /) -> Function: ...
@overload
def step(
    *, changes: Changes = "nothing", weights: bool = True, must_match: bool = False, cleanup: bool = True
) -> Callable[[Function], Function]: ...
def step(
    function: Function | None = None,
    /,
    *,
    changes: Changes = "nothing",
    weights: bool = True,
    must_match: bool = False,
    cleanup: bool = True,
) -> Function | Callable[[Function], Function]:
    """Declare a step: a function that edits its first argument, a `gs.Graph` or an `onnx.ModelProto`, in place.

    `changes` tells the checks how far the results may move. With `weights=False` a `ModelProto` arrives without its
    large tensors. A step with `must_match` fails unless its `Report` lists a change, and takes `optional = true`.
    With `cleanup=False` the nodes that the step leaves unused stay.
    """
    if changes not in get_args(Changes):
        raise unknown("value of changes", str(changes), get_args(Changes))

    def mark(marked: Function) -> Function:
        marked.__dict__["zoomake_step"] = Step(marked, changes, weights, must_match, cleanup)
        return marked

    return mark if function is None else mark(function)


def declaration(candidate: object) -> Step | None:
    """What `@step` recorded about `candidate`, if it is a step."""
    found = getattr(candidate, "zoomake_step", None)
    return found if isinstance(found, Step) else None
