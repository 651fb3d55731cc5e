"""Importing backends, and calling a plug-in's functions in a child process, since a converter can crash or hang."""

import importlib
import inspect
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import chdir, contextmanager
from dataclasses import asdict, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from pipeline import runtimes
from pipeline.api import Tensors
from pipeline.backends import loading
from pipeline.backends.base import Backend, TargetModel, backends_in, built_in, require_payload_name
from pipeline.backends.registry import BUILT_IN, MODEL_FILE, STEM, BackendInfo, with_optional
from pipeline.errors import BuildError, Declined, unknown
from pipeline.plugins.signature import converted, keyword_schema
from pipeline.plugins.steps import load_plugin, user_code
from pipeline.runtimes.refusal import Refused
from pipeline.runtimes.session import Feed, Model, Session
from pipeline.store.digest import hash_file
from pipeline.store.files import files_below
from pipeline.util.text import quoted


def find_backend(name: str, plugin: str) -> Backend:
    """The backend of the file `plugin`, or the built-in one if that is empty, in the form that `runner` calls."""
    return _adapted(name, plugin) if plugin else built_in(name)


def declared_in(backend: str, plugins: Sequence[str]) -> tuple[str, Backend]:
    """The plug-in that declares the backend, if one does, and the declaration."""
    if backend in BUILT_IN:
        return "", built_in(backend)
    theirs = {name: (file, each) for file in plugins for name, each in backends_in(vars(load_plugin(file))).items()}
    if backend not in theirs:
        raise unknown("backend", backend, [*BUILT_IN, *theirs])
    return theirs[backend]


def describe_backends(home: str, plugin: str) -> list[dict[str, Any]]:
    """The fields of a `BackendInfo` for each backend of the file `plugin`, or else of zoomake's module `home`."""
    try:
        found = _backends_of(plugin) if plugin else backends_in(vars(importlib.import_module(home)))
        return [asdict(describe(each, plugin)) for each in found.values()]
    except BuildError as error:
        raise error.at(plugin) from None


def describe(declared: Backend, plugin: str = "") -> BackendInfo:
    subject = f'backend "{declared.name}"'
    _require_two_arguments(declared.function, subject, "model, folder")
    options = keyword_schema(declared.function, subject, skip=2) | {"title": f"{declared.name} option"}
    if declared.run:
        _require_two_arguments(declared.run, f"run of {subject}", "folder, inputs")
    named = [*declared.optional_files, *declared.optional_libraries, *_run_options(declared)]
    for option in [*named, declared.fp16] if isinstance(declared.fp16, str) else named:
        if option not in options["properties"]:
            raise BuildError(f'{subject} has no option "{option}"', fix="make it a keyword parameter of its function")
    return BackendInfo(
        name=declared.name,
        plugin=plugin,
        home=declared.function.__module__,
        summary=" ".join((inspect.getdoc(declared.function) or "").partition("\n\n")[0].split()),
        options=options,
        operators=None if declared.operators is None else sorted(declared.operators),
        opsets=declared.opsets,
        own_files=declared.files,
        optional_files=declared.optional_files,
        libraries=declared.libraries,
        optional_libraries=declared.optional_libraries,
        runtime_libraries=declared.runtime_libraries,
        form=declared.precision.form,
        converter_steps=declared.precision.converter,
    )


def _require_two_arguments(function: Callable[..., Any], subject: str, names: str) -> None:
    try:
        inspect.signature(function).bind_partial(None, None)
    except TypeError:
        raise BuildError(f"{subject} does not take two arguments", fix=f"begin its parameters with {names}") from None


def _run_options(declared: Backend) -> list[str]:
    """The options that `run` takes too."""
    parameters = list(inspect.signature(declared.run).parameters.values())[2:] if declared.run else []
    return [parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY]


@cache
def _backends_of(plugin: str) -> dict[str, Backend]:
    found = backends_in(vars(load_plugin(plugin)))
    return {name: each for name, each in found.items() if not each.function.__module__.startswith("pipeline.")}


@cache
def _adapted(name: str, plugin: str) -> Backend:
    declared = _backends_of(plugin)[name]
    keys = ("deploy", "rules", "open", "load", "describe", "sizes", "check_paths")
    given = {key: getattr(declared, key) for key in keys}
    hooks: dict[str, Any] = {
        key: _guarded(hook, f'{key} of backend "{name}"') for key, hook in given.items() if callable(hook)
    }
    if declared.run:
        hooks["open"] = partial(_open, plugin)
    first = next(iter(inspect.signature(declared.function).parameters.values()))
    takes_target = first.annotation in (TargetModel, TargetModel.__name__)
    return replace(declared, function=partial(_write_target if takes_target else _write, plugin), **hooks)


def _guarded(hook: Callable[..., Any], subject: str) -> Callable[..., Any]:
    def call(*arguments: Any) -> Any:
        with user_code(subject):
            return hook(*arguments)

    return call


def _write_target(plugin: str, target: TargetModel, folder: Path, /, **options: Any) -> dict[str, str]:
    function = _backends_of(plugin)[target.backend].function
    with user_code(f'backend "{target.backend}"'):
        function(target, folder, **converted(function, options))
    return _written(target, folder, map(target.file, _promised(target)))


def _write(plugin: str, target: TargetModel, folder: Path, /, **options: Any) -> dict[str, str]:
    """The function gets a copy of the model, which it may spoil, and writes under the names that it declared."""
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        given, own = Path(scratch, "model"), Path(scratch, "files")
        given.mkdir()
        own.mkdir()
        replace(target, part="").write_model(given)
        runtime = _runtime(target)
        with loading.death_as_refusal(runtime):
            runtimes.call_once(runtime, _convert, plugin, target.backend, given / MODEL_FILE, own, options)
        files = _written(target, own, _promised(target))
        for name in files:
            (folder / target.file(name)).parent.mkdir(parents=True, exist_ok=True)
            os.replace(own / name, folder / target.file(name))
    return {target.file(name): sha256 for name, sha256 in files.items()}


def _promised(target: TargetModel) -> tuple[str, ...]:
    return with_optional(target.declaration.files, target.declaration.optional_files, target.options)


def _written(target: TargetModel, folder: Path, promised: Iterable[str]) -> dict[str, str]:
    """Every file in the folder, with its hash."""
    if link := next((path for path in folder.rglob("*") if path.is_symlink()), None):
        raise BuildError(f'backend "{target.backend}" wrote "{link.name}" as a link', fix="let it write a copy")
    names = [Path(path).relative_to(folder).as_posix() for path in files_below(str(folder))]
    if missing := [name for name in promised if name not in names]:
        raise BuildError(
            f'backend "{target.backend}" did not write {quoted(missing)}',
            details=[f"it wrote {quoted(names) or 'nothing'}"],
            fix="let its function write every file of `files` into the folder that it is given",
        )
    for name in names:
        require_payload_name(name)
    return {name: hash_file(folder / name) for name in names}


@contextmanager
def _open(plugin: str, target: TargetModel, folder: Path) -> Iterator[Session["_RunAdapter"]]:
    """`run` gets a copy of the files under their declared names, so that what it leaves behind does not ship."""
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        for path in files_below(str(folder)):
            name = Path(path).relative_to(folder).as_posix()
            bare = name[len(target.part) + 1 :]
            for own in {name, bare, f"{STEM}.{bare}"}:
                if target.file(own) == name:
                    Path(scratch, own).parent.mkdir(parents=True, exist_ok=True)
                    shutil.copy(path, Path(scratch, own))
        load = partial(_RunAdapter, plugin, target.backend, Path(scratch), target.options)
        with loading.BackendSession(load, _runtime(target)) as session:
            yield session


def _runtime(target: TargetModel) -> str:
    """The name of the backend's own child process, in which what its code prints is shown."""
    name = f'backend "{target.backend}"'
    runtimes.child(name, quiet=False)
    return name


def _convert(plugin: str, name: str, model: Path, folder: Path, options: Mapping[str, Any]) -> None:
    function = _backends_of(plugin)[name].function
    with user_code(f'backend "{name}"'), chdir("."):
        try:
            function(model, folder, **converted(function, options))
        except Declined as reason:
            raise Refused(f'backend "{name}" declined the model: {reason}', fix="change it with a step") from None


class _RunAdapter(Model):
    """A plug-in's `run(folder, inputs)`, which loads the files itself."""

    def __init__(self, plugin: str, name: str, folder: Path, options: Mapping[str, Any]) -> None:
        declared = _backends_of(plugin)[name]
        assert declared.run
        values = converted(declared.function, options)
        self._run = partial(declared.run, folder, **{option: values.get(option) for option in _run_options(declared)})
        self.name, self._subject = f"{name}'s run", f'run of backend "{name}"'

    def run(self, feed: Feed) -> Tensors:
        with user_code(self._subject), chdir("."):
            try:
                outputs = self._run(dict(feed))
            except Declined as reason:
                raise Refused(f"{self._subject} declined the model", details=[str(reason)]) from None
            if not isinstance(outputs, Mapping):
                raise BuildError(
                    f"{self._subject} gave a {type(outputs).__name__}",
                    fix="return a dict with an array for each output's name",
                )
            return {key: _copied(value) for key, value in outputs.items()}


def _copied(value: Any) -> Any:
    is_sequence = isinstance(value, list) and all(isinstance(item, np.ndarray | dict) for item in value)
    return [item.copy() for item in value] if is_sequence else np.array(value)
