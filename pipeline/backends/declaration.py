"""How a backend is declared, whether it is built in or a plug-in's."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from pipeline.errors import BuildError
from pipeline.store.files import leaves_folder, plain_name

if TYPE_CHECKING:
    from pipeline.backends.base import Feeds, LoadResult, Results, TargetModel
    from pipeline.backends.findings import Review
    from pipeline.checks.trial import Trial

Function = TypeVar("Function", bound=Callable[..., Any])

DECLARED_RULES = ("opset", "static-shape", "operator")
_NAME = re.compile(r"[a-z0-9_][a-z0-9_-]*")
_OUR_DOCUMENTS = ("artifact.json", "checks.json")


@dataclass(frozen=True, eq=False)
class Backend:
    """What `@backend` recorded. It describes the fields."""

    function: Callable[..., Any]
    name: str
    files: tuple[str, ...]
    operators: frozenset[str] | None
    opsets: tuple[int, int | None] | None
    static_shapes: bool
    run: Callable[..., Mapping[str, Any]] | None
    fp16: bool | str
    deploy: "str | Callable[[TargetModel], str]"
    libraries: tuple[str, ...]
    runtime_libraries: tuple[str, ...]
    optional_files: Mapping[str, Sequence[str]]
    optional_libraries: Mapping[str, Sequence[str]]
    onnx_file: str
    rules: "Callable[[TargetModel, Review], None] | None"
    rule_names: tuple[str, ...]
    run_feeds: "Callable[[TargetModel, Path, Feeds], Results] | None"
    load: "Callable[[TargetModel, Path, Trial | None], LoadResult] | None"
    describe: "Callable[[TargetModel, Path], dict[str, Any]] | None"
    sizes: "Callable[[TargetModel], list[dict[str, list[int]]]] | None"
    check_paths: "Callable[[TargetModel, Collection[str]], None] | None"


def backend(
    function: object = None,
    /,
    *,
    files: Sequence[str] = (),
    name: str = "",
    operators: Collection[str] | None = None,
    opsets: tuple[int, int | None] | None = None,
    static_shapes: bool = False,
    run: Callable[..., Mapping[str, Any]] | None = None,
    fp16: bool | str = False,
    deploy: "str | Callable[[TargetModel], str]" = "",
    libraries: Sequence[str] = (),
    runtime_libraries: Sequence[str] = (),
    optional_files: Mapping[str, Sequence[str]] | None = None,
    optional_libraries: Mapping[str, Sequence[str]] | None = None,
    onnx_file: str = "",
    rules: "Callable[[TargetModel, Review], None] | None" = None,
    rule_names: Sequence[str] = DECLARED_RULES,
    run_feeds: "Callable[[TargetModel, Path, Feeds], Results] | None" = None,
    load: "Callable[[TargetModel, Path, Trial | None], LoadResult] | None" = None,
    describe: "Callable[[TargetModel, Path], dict[str, Any]] | None" = None,
    sizes: "Callable[[TargetModel], list[dict[str, list[int]]]] | None" = None,
    check_paths: "Callable[[TargetModel, Collection[str]], None] | None" = None,
) -> Callable[[Function], Function]:
    """Declare a backend: a function `(model, folder, *, options...)` that writes `files` into `folder`.

    `model` is the path of a complete ONNX file. `operators`, `opsets` (the lowest and the highest) and `static_shapes`
    say what the backend takes. `run(folder, inputs)` gives the outputs by name, and is compared with the source, more
    loosely if `fp16` is true or names an option that is set. `deploy` is a few lines for artifact.json.

    `libraries` shape the files, and `runtime_libraries` the run, so their versions are in the keys. Each is the name
    of a Python distribution, "program:NAME" or "npm:NAME". Those that a plug-in imports need not be listed.
    `optional_files` and `optional_libraries` list, by an option's name, what comes on top where that is set.

    The built-in backends annotate `model` as a `TargetModel`, which leaves the weights where they are, and use the
    keywords from `onnx_file` on. `runner` documents those.
    """
    if function is not None or not files:
        raise BuildError("a backend must list the files that it writes", fix='write @backend(files=["model.chip"])')
    optional_files = optional_files or {}
    lists = {"files": files, "operators": operators or (), "libraries": libraries, "rule_names": rule_names}
    for keyword, names in (lists | {"runtime_libraries": runtime_libraries, **optional_files}).items():
        if isinstance(names, str) or not isinstance(names, Collection) or not all(isinstance(n, str) for n in names):
            raise BuildError(f"{keyword} of @backend is {names!r}", fix="give a list of strings")
    for file in (*files, *(file for more in optional_files.values() for file in more)):
        require_payload_name(file)
    if opsets is not None and not _is_range(opsets):
        raise BuildError(f"opsets of @backend is {opsets!r}", fix="give the lowest and the highest, as in (11, 17)")
    if run is not None and not callable(run):
        raise BuildError(f"run of @backend is {run!r}", fix="give a function of the folder and the inputs")

    def mark(marked: Function) -> Function:
        if not _NAME.fullmatch(own_name := name or marked.__name__):
            raise BuildError(
                f'a backend cannot be called "{own_name}"', fix='use small letters, digits, "_" and "-" in its name'
            )
        marked.__dict__["zoomake_backend"] = Backend(
            marked,
            own_name,
            tuple(files),
            None if operators is None else frozenset(operators),
            opsets,
            static_shapes,
            run,
            fp16,
            deploy,
            tuple(libraries),
            tuple(runtime_libraries),
            optional_files,
            optional_libraries or {},
            onnx_file,
            rules,
            tuple(rule_names),
            run_feeds,
            load,
            describe,
            sizes,
            check_paths,
        )
        return marked

    return mark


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
