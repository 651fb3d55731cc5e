"""`pipeline.apply`: one step on one file, from Python."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pipeline.errors import BuildError, from_os_error
from pipeline.workbench.lookup import find
from pipeline.workbench.one_step import Applied, apply_step
from pipeline.workbench.typed import from_python, verify_settings

File = str | os.PathLike[str]


def apply(
    step: str | Callable[..., Any],
    source: File,
    destination: File,
    parameters: Mapping[str, Any] | None = None,
    *,
    verify: bool | Mapping[str, Any] = True,
    external_data: bool | None = None,
    plugins: File | Sequence[File] = (),
    **keywords: Any,
) -> Applied:
    """Run `step` on the model file `source`, check the result, and write it to `destination`.

        pipeline.apply("rename", "in.onnx", "out.onnx", names={"x": "image"})

    `step` is a name or a function with `@step`. Its parameters are keywords, or the dict `parameters`. `verify` and
    `external_data` are as in the manifest, and `plugins` lists the files in which to look for the name.

    Any mistake, and a result that fails the check, raises `BuildError` and leaves `destination` as it was.
    """
    files = _file("source", source), _file("destination", destination)
    plugin_files = [plugins] if isinstance(plugins, str | os.PathLike) else plugins
    try:
        found = find(step, [str(_file("plug-in", plugin)) for plugin in plugin_files])
        given = from_python({**_table("parameters", parameters or {}), **keywords}, found.schema)
        settings = None if verify is False else verify_settings({} if verify is True else _table("verify", verify))
        return apply_step(found, *files, given, settings, external_data)
    except OSError as error:
        raise from_os_error(error) from None


def _file(role: str, given: object) -> Path:
    if not isinstance(given, str | os.PathLike):
        raise BuildError(
            f"the {role} must be a file's path, not {type(given).__name__}",
            fix='call it as pipeline.apply(step, "in.onnx", "out.onnx", name=value)',
        )
    return Path(given)


def _table(role: str, given: object) -> Mapping[str, Any]:
    if not isinstance(given, Mapping):
        raise BuildError(f"{role} must be a dict, not {type(given).__name__}", fix="give the values by name")
    return given
