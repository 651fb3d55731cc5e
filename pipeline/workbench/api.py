"""`pipeline.apply`: one step on one file, from Python."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from pipeline.errors import BuildError, from_os_error
from pipeline.workbench.lookup import find
from pipeline.workbench.one_step import Applied, apply_step
from pipeline.workbench.typed import from_python, verify_settings

File = str | os.PathLike[str]

_INPUT_WORDS = ("input_path", "source", "src", "input")
_OUTPUT_WORDS = ("output_path", "destination", "dst", "out", "output")


def apply(
    step: str | Callable[..., Any] | Mapping[str, Any] | None = None,
    source: File | None = None,
    destination: File | None = None,
    parameters: Mapping[str, Any] | None = None,
    /,
    **keywords: Any,
) -> Applied:
    """Run `step` on the model file `source`, check the result, and write it to `destination`.

        pipeline.apply("rename", "in.onnx", "out.onnx", names={"x": "image"})

    `step` is a name, a function with `@step`, or a manifest's table with `use`. Its parameters are keywords, or one
    dict. The files may also be given as `input=` and `output=`. Unless the step has parameters of these names,
    `verify` is False or a dict as in the manifest, `external_data=True` keeps the weights in `<destination>.data`, and
    `plugins` lists the files in which to look for the name.

    Any mistake, and a result that fails the check, raises `BuildError` and leaves `destination` as it was.
    """
    chosen = keywords.pop("step", None) if step is None else step
    if isinstance(chosen, Mapping):
        keywords = {**chosen, **keywords}
        chosen = keywords.pop("use", None)
    source_path = _file("input", source, keywords, _INPUT_WORDS)
    destination_path = _file("output", destination, keywords, _OUTPUT_WORDS)
    try:
        plugins = from_python({"files": keywords.get("plugins", ())}, {"properties": {"files": {"type": "array"}}})
        found = find(chosen, [str(file) for file in plugins.get("files", ())])
        schema = found.schema
        own = ("verify", "external_data", "plugins", "parameters", "params")
        options = {name: keywords.pop(name) for name in own if name in keywords and name not in schema["properties"]}
        table = _table("the parameters", parameters or options.get("parameters") or options.get("params") or {})
        asked = options.get("verify")
        verify = None if asked is False else verify_settings({} if asked in (None, True) else _table("verify", asked))
        given = from_python({**table, **keywords}, schema)
        return apply_step(found, source_path, destination_path, given, verify, options.get("external_data"))
    except OSError as error:
        raise from_os_error(error) from None


def _file(role: str, given: object, keywords: dict[str, Any], words: tuple[str, ...]) -> Path:
    if given is None:
        given = next((keywords.pop(word) for word in words if word in keywords), None)
    if not isinstance(given, str | bytes | os.PathLike) or "\0" in os.fsdecode(given):
        raise BuildError(
            f"the {role} must be a file's path, not {'left out' if given is None else type(given).__name__}",
            fix='call it as pipeline.apply(step, "in.onnx", "out.onnx", name=value)',
        )
    return Path(os.path.expanduser(os.fsdecode(given)))


def _table(role: str, given: object) -> Mapping[str, Any]:
    if not isinstance(given, Mapping):
        raise BuildError(f"{role} must be a dict, not {type(given).__name__}", fix="give the values by name")
    return given
