"""Importing steps: the built-in ones, and those in the user's files."""

import importlib
import importlib.machinery
import importlib.util
import inspect
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import chdir, contextmanager
from functools import cache
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from pipeline.api import Step, declaration
from pipeline.errors import BuildError, unknown
from pipeline.plugins.import_paths import import_folders, is_installed, module_name
from pipeline.plugins.signature import parameter_schema

BUILT_IN = "pipeline.steps"


def find_step(name: str, plugin: str) -> Step:
    """The step of the file `plugin`, or the built-in one if that is empty."""
    if plugin:
        return _steps_of(plugin)[name]
    step = declaration(getattr(importlib.import_module(f"{BUILT_IN}.{name}"), name))
    assert step
    return step


def find_function(file: str, name: str, role: str) -> Callable[..., Any]:
    """A function in a file of the user's, such as a metric. What it raises becomes an error that names their line."""
    members = vars(load_plugin(file))
    if not callable(function := members.get(name)):
        raise unknown(f"function in {file}", name, (each for each in members if inspect.isfunction(members[each])))

    def call(*arguments: object) -> object:
        with user_code(f"the {role} {file}:{name}"), chdir("."):
            return function(*arguments)

    return call


def describe_built_in(names: Sequence[str]) -> dict[str, dict[str, Any]]:
    return {name: _describe(find_step(name, "")) for name in names}


def describe_plugin(plugin: str) -> dict[str, dict[str, Any]]:
    try:
        return {name: _describe(step) for name, step in _steps_of(plugin).items()}
    except BuildError as error:
        raise error.at(plugin) from None


@contextmanager
def user_code(what: str) -> Iterator[None]:
    """Turn an exception from the user's own code into an error that names their line."""
    try:
        yield
    except (BuildError, KeyboardInterrupt):
        raise
    except BaseException as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if _is_users(frame.filename)]
        places = [f"at {os.path.relpath(frame.filename)}, line {frame.lineno}: {frame.line}" for frame in frames[-3:]]
        if isinstance(error, OSError) and not frames:
            raise
        missing = isinstance(error, ModuleNotFoundError)
        raise BuildError(
            f"{what} raised {type(error).__name__}: {error}",
            details=places,
            fix="install that package where zoomake is installed" if missing else "correct the plug-in's code",
        ) from None


@contextmanager
def users_step(name: str, part: str = "") -> Iterator[None]:
    """The same around a step, which may also change the current folder."""
    with user_code(f'{part}step "{name}"'), chdir("."):
        yield


def _is_users(file: str) -> bool:
    ours = Path(__file__).parent.parent
    return not file.startswith("<") and not is_installed(file) and not Path(file).is_relative_to(ours)


def _describe(step: Step) -> dict[str, Any]:
    return {
        "schema": parameter_schema(step),
        "changes": step.changes,
        "help": inspect.getdoc(step.function) or "",
        "home": step.function.__module__,
    }


@cache
def load_plugin(plugin: str) -> ModuleType:
    with user_code(f"the plug-in {plugin}"):
        return _import(plugin)


@cache
def _steps_of(plugin: str) -> dict[str, Step]:
    steps = filter(None, map(declaration, vars(load_plugin(plugin)).values()))
    return {step.name: step for step in steps if not step.function.__module__.startswith(f"{BUILT_IN}.")}


def _import(plugin: str) -> ModuleType:
    if not any(isinstance(finder, _FreshSource) for finder in sys.meta_path):
        sys.meta_path.insert(sys.meta_path.index(importlib.machinery.PathFinder), _FreshSource())
    sys.path[:0] = [folder for folder in map(os.path.abspath, import_folders(plugin)) if folder not in sys.path]
    name, path = module_name(plugin), os.path.abspath(plugin)
    if "." in name or _origin(name) == path:
        return importlib.import_module(name)
    name = f"zoomake_plugin_{len(sys.modules)}"  # its own name means another module
    spec = importlib.util.spec_from_file_location(name, path, loader=_SourceOnly(name, path))
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _origin(name: str) -> str | None:
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return None
    return spec.origin if spec else None


class _SourceOnly(importlib.machinery.SourceFileLoader):
    """Python trusts bytecode while its source keeps the same size and second, which an edit can."""

    def get_code(self, fullname: str) -> CodeType:
        return self.source_to_code(self.get_data(self.path), self.path)


class _FreshSource:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(name, path, target)
        if spec and spec.origin and spec.origin.endswith(".py") and _is_users(spec.origin):
            spec.loader = _SourceOnly(name, spec.origin)
        return spec
