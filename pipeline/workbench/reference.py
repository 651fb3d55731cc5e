"""The steps' signatures and docstrings, as text to read."""

import re
from collections.abc import Iterator, Sequence

from pipeline.engine.step_registry import StepInfo
from pipeline.manifest.conform import Schema
from pipeline.util.toml_text import toml_value

_PREFACE = """\
# Steps

A step is one edit of a model. In `steps`, give its name, or a table with `use` and its parameters:

```toml
# ...
[models.detector.targets.onnxruntime]
steps = ["fold_constants", { use = "set_outputs", outputs = ["boxes", "scores"], prune = true }]
```

*Changes* tells the equivalence check how far a step may move the results: `nothing`, `rounding`, `precision` or
`results`. A step that takes `optional` fails when it matches nothing, unless that is true. A name that is not in the
graph is always an error. A `path` is relative to the manifest, and its content is a dependency.

This page is made from the steps' signatures and docstrings, by `zoomake steps --markdown > docs/steps.md`.
"""
_CODE_OR_MARKUP = re.compile(r"(`[^`]*`)|([*<])")


def parameter_rows(step: StepInfo) -> list[list[str]]:
    """Each parameter's name, type and default."""
    return [
        [name, _type_text(schema), toml_value(schema["default"]) if "default" in schema else _lack(step, name)]
        for name, schema in step.schema["properties"].items()
    ]


def markdown(steps: Sequence[StepInfo]) -> Iterator[str]:
    yield from _PREFACE.split("\n")
    yield from ["| Step | Does |", "| --- | --- |"]
    for step in steps:
        yield _row([f"[`{step.name}`](#{step.name})", _prose(step.help.partition("\n")[0])])
    for step in steps:
        yield from ["", f"## {step.name}", "", *map(_prose, step.help.split("\n"))]
        yield from ["", f"Changes: `{step.changes}`."] if "changes" not in step.schema["properties"] else []
        if rows := parameter_rows(step):
            yield from ["", "| Parameter | Type | Default |", "| --- | --- | --- |"]
        for name, kind, default in rows:
            yield _row([f"`{name}`", kind, default if default == _lack(step, name) else f"`{default}`"])


def _lack(step: StepInfo, parameter: str) -> str:
    return "required" if parameter in step.schema["required"] else "none"


def _type_text(schema: Schema) -> str:
    if "enum" in schema:
        return " or ".join(map(toml_value, schema["enum"]))
    if "anyOf" in schema:
        return " or ".join(map(_type_text, schema["anyOf"]))
    if "prefixItems" in schema:
        return f"[{', '.join(map(_type_text, schema['prefixItems']))}]"
    if schema.get("type") == "array":
        return f"list of {_inner_text(schema['items'])}"
    if schema.get("type") == "object":
        return f"table of {_inner_text(schema['additionalProperties'])}"
    return "path" if schema.get("format") == "path" else str(schema.get("type", "any value"))


def _inner_text(schema: Schema) -> str:
    return f"({_type_text(schema)})" if "anyOf" in schema or "enum" in schema else _type_text(schema)


def _prose(line: str) -> str:
    """Outside code, an asterisk or an angle bracket stands for itself."""
    return line if line.startswith("    ") else _CODE_OR_MARKUP.sub(lambda found: found[1] or f"\\{found[2]}", line)


def _row(cells: Sequence[str]) -> str:
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"
