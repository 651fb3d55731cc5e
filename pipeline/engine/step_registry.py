"""The steps that a zoo can use. Their schemas are kept by their code's hash, so no library is imported to read them."""

import json
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from pipeline.api import Changes
from pipeline.engine.code import Code, built_in_names
from pipeline.engine.keys import Inputs, key_of
from pipeline.engine.own_code import STEP_CODE
from pipeline.engine.workers import Workers
from pipeline.errors import BuildError, nearest
from pipeline.manifest.places import place
from pipeline.manifest.schema import COMMAND_STEP
from pipeline.manifest.validation import PATH_FORMATS, Schema
from pipeline.store.journal import Journal
from pipeline.util.process import ChildDied
from pipeline.util.text import quoted
from pipeline.work import read_built_in_steps, read_plugin_steps

_TABLE = "steps"
_COMMAND_HELP = """Run an existing script as a step.

`run` is its argument list, and no shell is involved. `{input}` stands for a complete model, weights included, and
`{output}` for the file to write. Any argument that names a file is a dependency, as are the local modules that a Python
script imports; `deps` lists other files and folders that it reads. `changes` tells the checks what to expect.
`cuts` declares that the script cuts the model, or drops or reorders inputs or outputs."""


@dataclass(frozen=True, slots=True)
class StepInfo:
    name: str
    plugin: str
    """The user's file that defines the step. Empty for a built-in one."""
    schema: Schema
    changes: Changes
    help: str
    path_schema: Schema
    """`schema` if a parameter can name a file, and else empty, which spares searching the values for one."""


def require_plugin(path: str, where: str = "") -> str:
    if not os.path.isfile(path) or not path.endswith(".py"):
        close = nearest(path, (name for name in os.listdir() if name.endswith(".py")))
        fix = f"did you mean {quoted(close[:1])}?" if close else "name a .py file, relative to this folder"
        raise BuildError(f'there is no plug-in file "{path}"', where=where, fix=fix)
    return path


@contextmanager
def importing(home: str, where: str) -> Iterator[None]:
    """Around a worker's call that imports a module or a plug-in, which is to blame for any failure."""
    try:
        yield
    except ChildDied as ending:
        raise BuildError(f"the process importing {home} {ending}", where=where, fix="correct it") from None
    except BuildError as error:
        raise error.at(where) from None


def plugin_steps(plugins: Sequence[str], describe: Callable[[str], dict[str, Any]]) -> dict[str, tuple[str, Any]]:
    """Each step of the plug-ins, with the first that has it and its description. A name may mean only one step."""
    taken = {"command", *built_in_names()}
    steps: dict[str, tuple[str, Any]] = {}
    for plugin in plugins:
        for name, found in describe(plugin).items():
            owner, first = steps.setdefault(name, (plugin, found))
            if name in taken or first["home"] != found["home"]:
                rivals = f"{'zoomake' if name in taken else owner} and {plugin}"
                raise BuildError(f'the step "{name}" is defined by both {rivals}', where=plugin, fix="rename yours")
    return steps


class StepRegistry:
    def __init__(self, journal: Journal, code: Code, workers: Workers) -> None:
        self._journal = journal
        self._code = code
        self._workers = workers

    def describe(self, used: Collection[str], plugins: Sequence[str]) -> dict[str, StepInfo]:
        """`command`, the built-in steps among `used`, and every step of the plug-ins."""
        steps = {"command": StepInfo("command", "", COMMAND_STEP, "nothing", _COMMAND_HELP, COMMAND_STEP)}
        keys = {name: self._key(self._code.of_built_in(name)) for name in built_in_names() if name in used}
        plugins = list(dict.fromkeys(plugins))
        if unread := [name for name, key in keys.items() if self._recall(name, key) is None]:
            for name, found in self._workers.call(read_built_in_steps, unread).items():
                self._journal.put(_TABLE, name, [keys[name], found])
        steps |= {name: _info(name, "", self._recall(name, key)) for name, key in keys.items()}
        self._refuse_rival_modules(plugins)
        return steps | {name: _info(name, *found) for name, found in plugin_steps(plugins, self._steps_of).items()}

    def _steps_of(self, plugin: str) -> dict[str, Any]:
        where = place(["zoo", "plugins"])
        require_plugin(plugin, where)
        key = self._key(self._code.of_file(plugin))
        steps: dict[str, Any] | None = self._recall(plugin, key)
        if steps is None:
            with importing(plugin, where):
                steps = self._workers.call(read_plugin_steps, plugin)
            self._journal.put(_TABLE, plugin, [key, steps])
        return steps or {}

    def _refuse_rival_modules(self, plugins: Sequence[str]) -> None:
        """All plug-ins share a process, in which a name can mean only one module."""
        files: dict[str, str] = {}
        for plugin in plugins if len(plugins) > 1 else ():
            for file, name in self._code.imports_of(plugin).files.items():
                if name and not os.path.samefile(files.setdefault(name, file), file):
                    raise BuildError(
                        f'the plug-ins import both {files[name]} and {file} as "{name}"',
                        where=place(["zoo", "plugins"]),
                        fix="rename one of the two modules",
                    )

    def _key(self, code: Inputs) -> str:
        return key_of(self._code.of_own(STEP_CODE).parts | code.parts)

    def _recall(self, name: str, key: str) -> Any:
        known_key, found = self._journal.tables[_TABLE].get(name, ("", None))
        return found if known_key == key else None


def _info(name: str, plugin: str, found: dict[str, Any]) -> StepInfo:
    schema = found["schema"]
    path_schema = schema if any(f'"format": "{form}"' in json.dumps(schema) for form in PATH_FORMATS) else {}
    return StepInfo(name, plugin, schema, found["changes"], found["help"], path_schema)
