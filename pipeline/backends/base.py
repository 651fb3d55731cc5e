"""How a backend is declared, whether it is built in or a plug-in's; what it is given, and what it gives back."""

import importlib
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import KW_ONLY, asdict, dataclass, field, replace
from functools import cache
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import onnx

from pipeline.backends.findings import Review
from pipeline.backends.narrowing import Narrowing
from pipeline.backends.registry import BUILT_IN, MODEL_FILE, STEM, file_name
from pipeline.errors import BuildError
from pipeline.graph.quantization.precision import Precision
from pipeline.onnx_io.writer import write_model
from pipeline.runtimes.session import Session
from pipeline.store.digest import copy_hashing, hash_file
from pipeline.store.files import leaves_folder, plain_name

if TYPE_CHECKING:
    from pipeline.checks.cases import Case
    from pipeline.checks.trial import Trial

Function = TypeVar("Function", bound=Callable[..., Any])
Verdict = Literal["rules-only", "parsed", "built", "ran"]
Opening = AbstractContextManager[Session[Any]]
"""A session that is yet to be entered, with any scratch files that it needs."""

_NAME = re.compile(r"[a-z0-9_][a-z0-9_-]*")
_OUR_DOCUMENTS = ("artifact.json", "checks.json")


@dataclass(frozen=True, slots=True)
class TargetModel:
    """A target's model after its last step, with the target's settings for the backend."""

    backend: str
    model: onnx.ModelProto
    """The skeleton that was read from `skeleton`. Its weights are in that file's folder."""
    skeleton: Path
    original: Path | None
    """The source, if it is a single file that no step has touched. It is then copied as it is."""
    options: Mapping[str, Any]
    """With the defaults filled in. Paths can be opened as they stand."""
    allow: tuple[str, ...]
    external_data: bool | None
    part: str = ""
    """The part's name, which its files carry, where the model has several."""
    plugin: "Backend | None" = None
    """The backend's declaration, unless it is built in."""
    name: str = STEM
    """What the artifact is called where it is deployed among others."""
    narrowing: tuple[Narrowing, ...] = ()
    """The steps that left their work to the converter, in order. `model` is as wide as it was before them."""
    threads: int | None = None
    """For a session that is timed. None leaves it to the runtime."""

    @property
    def converted_to(self) -> Literal["", "fp16", "int8"]:
        """The narrowest type that the backend brings in, beyond those of `model`."""
        steps, fp16 = {each.step for each in self.narrowing}, self.declaration.fp16
        if steps - {"to_fp16"}:
            return "int8"
        return "fp16" if steps or (self.options.get(fp16) if isinstance(fp16, str) else fp16) else ""

    @property
    def declaration(self) -> "Backend":
        return self.plugin or built_in(self.backend)

    def file(self, name: str) -> str:
        """The path in the artifact of the file that the backend declares as `name`."""
        return file_name(name, self.part, self.declaration.files)

    def hashes(self, folder: Path) -> dict[str, str]:
        """The path and sha256 of each declared file, once a converter has written them into `folder`."""
        return {name: hash_file(folder / name) for name in map(self.file, self.declaration.files)}

    def write_model(self, folder: Path, name: str = MODEL_FILE) -> dict[str, str]:
        """Write the complete ONNX model into `folder`, as the file `name`. Returns each file's path and sha256."""
        path = folder / self.file(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        if self.original and not self.external_data:
            files = {path.name: copy_hashing(self.original, path)}
        else:
            files = write_model(self.model, self.skeleton.parent, path, self.external_data)
        return {path.with_name(file).relative_to(folder).as_posix(): sha256 for file, sha256 in files.items()}


@dataclass(frozen=True, slots=True)
class Comparison:
    """How a runtime's outputs compare with the source's."""

    max_abs_error: float | None
    """None if no output was judged."""
    outputs: list[dict[str, Any]]
    """The row of checks.json for each output that was judged."""
    not_compared: list[str]
    """The outputs that differ and cannot be judged."""


@dataclass(frozen=True, slots=True)
class NodeCounts:
    """How much of the main graph a compiler took, where it was shown the graph in parts."""

    total: int
    parsed: int
    built: int


@dataclass(slots=True)
class LoadResult:
    """What came of trying an artifact in its real runtime."""

    verdict: Verdict
    """The most that was done."""
    runtime: str = ""
    """Its name and version, if it was reached."""
    comparison: Comparison | None = None
    nodes: NodeCounts | None = None
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    optimized: "LoadResult | None" = None
    """The result for the optimized copy that ships beside the model. Its warnings and notes are among those above."""
    fp32: "LoadResult | None" = None
    """The result with FP32 weights, where FP16 weights left an output unjudged."""
    objections: "list[Case]" = field(default_factory=list)
    """What the runtime showed that the verdict must weigh, since an accuracy gate may yet accept it."""

    def record(self) -> dict[str, Any]:
        """As it stands in checks.json."""
        record = self._figures() | {"warnings": self.warnings, "notes": self.notes}
        if self.optimized:
            record["optimized"] = self.optimized._figures()
        if self.fp32:
            record["fp32"] = self.fp32.record()
        return record

    def _figures(self) -> dict[str, Any]:
        figures: dict[str, Any] = {"verdict": self.verdict}
        if self.runtime:
            figures["runtime"] = self.runtime
        if self.comparison:
            figures |= {key: value for key, value in asdict(self.comparison).items() if value is not None}
        if self.nodes:
            figures |= {"nodes": self.nodes.total, "nodes_parsed": self.nodes.parsed, "nodes_built": self.nodes.built}
        return figures


@dataclass(frozen=True, eq=False)
class Backend:
    """Declare a backend: a function `(model, folder, *, options...)` that writes `files` into `folder`.

    `model` is the path of a complete ONNX file. `operators`, `opsets` (the lowest and the highest) and `static_shapes`
    say what the backend takes. `run(folder, inputs)` gives the outputs by name, and is compared with the source, more
    loosely if `fp16` is true or names an option that is set. `deploy` is a few lines for artifact.json.

    `libraries` shape the files, and `runtime_libraries` the run, so their versions are in the keys. Each is the name
    of a Python distribution, "program:NAME" or "npm:NAME". Those that a plug-in imports need not be listed.
    `optional_files` and `optional_libraries` list, by an option's name, what comes on top where that is set.

    The built-in backends annotate `model` as a `TargetModel`, which leaves the weights where they are, and use the
    keywords from `onnx_file` on.
    """

    function: Any = None
    """The function that was decorated. It is no argument of `@backend`."""
    _: KW_ONLY
    files: Sequence[str] = ()
    name: str = ""
    operators: Collection[str] | None = None
    opsets: tuple[int, int | None] | None = None
    static_shapes: bool = False
    run: Callable[..., Mapping[str, Any]] | None = None
    fp16: bool | str = False
    deploy: str | Callable[[TargetModel], str] = ""
    libraries: Sequence[str] = ()
    runtime_libraries: Sequence[str] = ()
    optional_files: Mapping[str, Sequence[str]] = field(default_factory=dict)
    optional_libraries: Mapping[str, Sequence[str]] = field(default_factory=dict)
    onnx_file: str = ""
    """The shipped file that is the ONNX model, if there is one."""
    precision: Precision = field(default_factory=Precision)
    """What the steps that narrow write for it, and which of them `function` gets as the target's `narrowing`."""
    rules: Callable[[TargetModel, Review], None] | None = None
    """Takes the place of the rules that follow from the fields above."""
    rule_names: Sequence[str] = ("opset", "static-shape", "operator")
    """Those that `allow` may name."""
    open: Callable[[TargetModel, Path], Opening] | None = None
    """A session of the files in the folder."""
    timed: bool = False
    """Whether that session takes the time that the deployed files take. An emulator's does not."""
    load: "Callable[[TargetModel, Path, Trial | None], LoadResult] | None" = None
    """Takes the place of running the trial in that session and comparing the results."""
    describe: Callable[[TargetModel, Path], dict[str, Any]] | None = None
    """Further keys for artifact.json."""
    sizes: Callable[[TargetModel], list[dict[str, list[int]]]] | None = None
    """The shapes of the inputs that the target's options promise."""
    check_paths: Callable[[TargetModel, Collection[str]], None] | None = None
    """Raises if the runtime would misread an artifact that holds these files."""

    def __post_init__(self) -> None:
        if not self.files or (self.function and not self.name):
            raise BuildError("a backend must list the files that it writes", fix='write @backend(files=["model.chip"])')
        optional_files = self.optional_files or {}
        lists = {key: getattr(self, key) for key in ("files", "libraries", "rule_names", "runtime_libraries")}
        for keyword, names in {**lists, "operators": self.operators or (), **optional_files}.items():
            if (
                isinstance(names, str)
                or not isinstance(names, Collection)
                or not all(isinstance(n, str) for n in names)
            ):
                raise BuildError(f"{keyword} of @backend is {names!r}", fix="give a list of strings")
        for file in chain(self.files, *optional_files.values()):
            require_payload_name(file)
        if self.opsets is not None and not _is_range(self.opsets):
            fix = "give the lowest and the highest, as in (11, 17)"
            raise BuildError(f"opsets of @backend is {self.opsets!r}", fix=fix)
        if self.run is not None and not callable(self.run):
            raise BuildError(f"run of @backend is {self.run!r}", fix="give a function of the folder and the inputs")

    def __call__(self, function: Function) -> Function:
        name = self.name or function.__name__
        if not _NAME.fullmatch(name):
            raise BuildError(
                f'a backend cannot be called "{name}"', fix='use small letters, digits, "_" and "-" in its name'
            )
        function.__dict__["zoomake_backend"] = replace(
            self,
            function=function,
            name=name,
            files=tuple(self.files),
            operators=None if self.operators is None else frozenset(self.operators),
            libraries=tuple(self.libraries),
            runtime_libraries=tuple(self.runtime_libraries),
            optional_files=self.optional_files or {},
            optional_libraries=self.optional_libraries or {},
        )
        return function


backend = Backend


@cache
def built_in(name: str) -> Backend:
    return backends_in(vars(importlib.import_module(BUILT_IN[name])))[name]


def backends_in(namespace: Mapping[str, object]) -> dict[str, Backend]:
    """The backends among a module's variables, by name."""
    found = (getattr(candidate, "zoomake_backend", None) for candidate in namespace.values())
    return {each.name: each for each in found if isinstance(each, Backend)}


def require_payload_name(file: str) -> None:
    if leaves_folder(file) or plain_name(file) != file or file.casefold() in _OUR_DOCUMENTS:
        raise BuildError(
            f'a backend cannot write a file "{file}"',
            fix=f"give a path inside the artifact's folder, with forward slashes, but {' or '.join(_OUR_DOCUMENTS)}",
        )


def _is_range(opsets: object) -> bool:
    match opsets:
        case [int(), None]:
            return True
        case [int(lowest), int(highest)]:
            return lowest <= highest
    return False
