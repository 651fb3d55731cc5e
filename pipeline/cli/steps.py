"""List the built-in steps and the zoo's plug-in steps, or tell all about one."""

import argparse
import re
from collections.abc import Iterator, Sequence

from pipeline.cli.common.known_steps import known_steps
from pipeline.cli.common.options import add_plugin_option
from pipeline.cli.common.output import print_lines, report, section, table
from pipeline.engine.step_registry import StepInfo
from pipeline.errors import BuildError, unknown
from pipeline.manifest.validation import Schema
from pipeline.util.toml_text import toml_value

EXAMPLE = """
zoomake steps
zoomake steps set_outputs
"""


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
graph is always an error, and an unnamed node goes by its first output. A `path` is relative to the manifest, and its
content is a dependency. `backend` is the target's unless you name one.

`zoomake steps` sums each up in a line, and `zoomake steps --markdown` makes this page from their docstrings.
"""
_CODE_OR_MARKUP = re.compile(r"(`[^`]*`)|([*<])")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", metavar="NAME", help="a step")
    add_plugin_option(parser)
    parser.add_argument("--markdown", action="store_true", help="print a page of reference")


def run(arguments: argparse.Namespace) -> int:
    if arguments.json and arguments.markdown:
        raise BuildError("--markdown is not allowed with --json", fix="give one of them")
    known = known_steps(arguments.plugin)
    if arguments.name and arguments.name not in known:
        raise unknown("step", arguments.name, known)
    steps = [known[arguments.name]] if arguments.name else list(known.values())
    if arguments.markdown:
        print_lines(markdown(steps))
    else:
        report(arguments, {"steps": list(map(_record, steps))}, _page(steps[0]) if arguments.name else _listing(steps))
    return 0


def _record(step: StepInfo) -> dict[str, object]:
    return {
        "name": step.name,
        "plugin": step.plugin,
        "changes": step.changes,
        "help": step.help,
        "parameters": step.schema,
    }


def _listing(steps: list[StepInfo]) -> list[str]:
    rows = []
    for step in steps:
        rows.append([step.name, step.help.partition("\n")[0] + (f" ({step.plugin})" if step.plugin else "")])
        if parameters := step.schema["properties"]:
            rows.append(["", f"  takes {', '.join(parameters)}"])
    return [*table(rows), "", "`zoomake steps NAME` tells more."]


def _page(step: StepInfo) -> list[str]:
    heading = f"{step.name} ({step.plugin or 'built in'}); changes: {step.changes}"
    return [heading, "", *step.help.split("\n"), *section("parameters", parameter_rows(step))]


def parameter_rows(step: StepInfo) -> list[list[str]]:
    """Each parameter's name, type and default."""
    return [
        [
            name,
            _type_text(schema),
            toml_value(schema["default"]) if "default" in schema else _no_default_text(step, name),
        ]
        for name, schema in step.schema["properties"].items()
    ]


def markdown(steps: Sequence[StepInfo]) -> Iterator[str]:
    yield from _PREFACE.split("\n")
    yield ", ".join(f"[`{step.name}`](#{step.name})" for step in steps)
    for step in steps:
        yield from ["", f"## {step.name}", "", *map(_prose, step.help.split("\n"))]
        yield from ["", f"Changes: `{step.changes}`."] if "changes" not in step.schema["properties"] else []
        if rows := parameter_rows(step):
            yield from ["", "| Parameter | Type | Default |", "| --- | --- | --- |"]
        for name, kind, default in rows:
            yield _row([f"`{name}`", kind, default if default == _no_default_text(step, name) else f"`{default}`"])


def _no_default_text(step: StepInfo, parameter: str) -> str:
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
    words = {"path": "path", "samples": 'path or "data:NAME"'}
    return words.get(schema.get("format", ""), str(schema.get("type", "any value")))


def _inner_text(schema: Schema) -> str:
    return f"({_type_text(schema)})" if "anyOf" in schema or "enum" in schema else _type_text(schema)


def _prose(line: str) -> str:
    """Escape asterisks and angle brackets for Markdown, except in code."""
    return line if line.startswith("    ") else _CODE_OR_MARKUP.sub(lambda found: found[1] or f"\\{found[2]}", line)


def _row(cells: Sequence[str]) -> str:
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"
