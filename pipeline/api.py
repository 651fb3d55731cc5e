"""How a step is declared, and what it may tell the runner."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, TypeVar, get_args, overload

from pipeline.errors import unknown

EXPORTS = {
    "BuildError": "pipeline.errors",
    "Declined": "pipeline.errors",
    "Effects": "pipeline.api",
    "NearTie": "pipeline.api",
    "Report": "pipeline.api",
    "Run": "pipeline.api",
    "Samples": "pipeline.manifest.data_kinds",
    "Tensors": "pipeline.api",
    "apply": "pipeline.cli.apply",
    "backend": "pipeline.backends.base",
    "read_samples": "pipeline.data.samples",
    "step": "pipeline.api",
    "toolkit": "pipeline.graph.surgeon.toolkit",
}
"""The public names of `pipeline`, each with the module that defines it, or that it is."""

Changes = Literal["nothing", "rounding", "precision", "results"]
Function = TypeVar("Function", bound=Callable[..., Any])


Tensors = dict[str, Any]
"""NumPy arrays by name. A sequence is a list, a map is a dict, and an absent optional is None."""


@dataclass(frozen=True)
class Effects:
    """What a step says that it did on purpose, where the check would otherwise suspect a mistake."""

    selects_outputs: bool = False
    """It cut the model, or dropped or reordered inputs or outputs."""
    trades_names: bool = False
    """By `Report.renamed`, an input or output took the name that another one had."""
    resizes_inputs: bool = False
    """An input's fixed sizes changed, and its axes mean what they did."""
    reshapes_inputs: bool = False
    """An input takes the same values as before, in the same order, in another shape."""
    plugin_inputs: Sequence[str] = ()
    """It added one node that only the target's runtime has. These tensors feed it, and are compared in its place."""
    same_as: str = ""
    """It did what the built-in step of this name does with `parameters`, so that step's reference applies."""
    parameters: Mapping[str, Any] = field(default_factory=dict)


@dataclass
class Report:
    """What a step did. Returning one is optional."""

    changed: list[str] = field(default_factory=list)
    declined: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    renamed: dict[str, str] = field(default_factory=dict)
    """Old tensor name to new, so that the checks can follow the interface."""
    effects: Effects = field(default_factory=Effects)


@dataclass(frozen=True)
class TensorSpec:
    """What a model declares of an input or an output."""

    dtype: Any
    """A NumPy type, or None for a sequence, a map or an optional."""
    shape: list[int | str | None] | None
    """For each axis a size, a name, or None if it is free and unnamed. None if the rank is unknown."""


class Run(Protocol):
    """The model before a step, as the step's reference gets it."""

    @property
    def inputs(self) -> Mapping[str, TensorSpec]: ...
    @property
    def outputs(self) -> Mapping[str, TensorSpec]: ...
    @property
    def metadata(self) -> Mapping[str, str]: ...
    def __call__(
        self, inputs: Mapping[str, Any], tensors: Sequence[str] | None = None, *, within: Mapping[str, Any] = {}
    ) -> Tensors:
        """The model's outputs, or else these `tensors`, which may be inner ones.

        `within` says how far the step's own nodes may lie from some of the `inputs`, as when they round to bytes.
        """

    def reject(self, what: str, fix: str, *, as_fed: bool = False) -> None:
        """Fail the step, since values do not mean what it takes them for. `what` reads on from the step's name.

        `as_fed` says that they come straight from the inputs, so that only real samples can show it.
        """


class NearTie(Tensors):
    """A reference's outputs, where rounding may turn one of its decisions. A mismatch with them proves nothing."""


@dataclass(frozen=True)
class Step:
    function: Callable[..., Any]
    changes: Changes
    weights: bool
    must_match: bool
    cleanup: bool
    reference: Callable[..., Tensors] | None = None
    test_tensors: Callable[..., Iterable[Tensors]] | None = None

    @property
    def name(self) -> str:
        return self.function.__name__


@overload
def step(function: Function, /) -> Function: ...
@overload
def step(
    *,
    changes: Changes = "nothing",
    weights: bool = True,
    must_match: bool = False,
    cleanup: bool = True,
    reference: Callable[..., Tensors] | None = None,
    test_tensors: Callable[..., Iterable[Tensors]] | None = None,
) -> Callable[[Function], Function]: ...
def step(
    function: Function | None = None,
    /,
    *,
    changes: Changes = "nothing",
    weights: bool = True,
    must_match: bool = False,
    cleanup: bool = True,
    reference: Callable[..., Tensors] | None = None,
    test_tensors: Callable[..., Iterable[Tensors]] | None = None,
) -> Function | Callable[[Function], Function]:
    """Declare a step: a function that edits its first argument, a `gs.Graph` or an `onnx.ModelProto`, in place.

    `changes` tells the checks how far the results may move. With `weights=False` a `ModelProto` arrives without its
    large tensors. A step with `must_match` fails unless its `Report` lists a change, and takes `optional = true`.
    With `cleanup=False` the nodes that the step leaves unused stay.

    `reference(before, inputs, **parameters)` says in NumPy what the new model must compute, in terms of the model
    `before` the step. `test_tensors(tensors, rng, **parameters)` is given what the reference read from `before`, and
    yields other values for some of those tensors, on which the new nodes are tried too. Both take the parameters of
    the step that they name.
    """
    if changes not in get_args(Changes):
        raise unknown("value of changes", str(changes), get_args(Changes))

    def mark(marked: Function) -> Function:
        marked.__dict__["zoomake_step"] = Step(marked, changes, weights, must_match, cleanup, reference, test_tensors)
        return marked

    return mark if function is None else mark(function)


def declaration(candidate: object) -> Step | None:
    """What `@step` recorded about `candidate`, if it is a step."""
    found = getattr(candidate, "zoomake_step", None)
    return found if isinstance(found, Step) else None
