"""Print a JSON Schema of models.toml, for completion and checks in an editor.

It covers the backends' options and the steps' parameters, those of the zoo's plug-ins too.
"""

import argparse
import re
from collections.abc import Mapping, Sequence
from typing import Any

from pipeline.backends.registry import BackendInfo
from pipeline.cli.common.known_steps import known_backends, known_steps
from pipeline.cli.common.options import add_plugin_option
from pipeline.cli.common.output import print_json
from pipeline.engine.step_registry import StepInfo
from pipeline.manifest import schema
from pipeline.manifest.validation import Schema

EXAMPLE = """
zoomake schema > models.schema.json
"""

_PLACEHOLDER = {"type": "string", "pattern": r"^\{[^{}]+\}$"}
_PATTERNS = {"sha256": r"^\s*((sha256:)?[0-9a-fA-F]{64})?\s*$", "uri": r"^\s*([hH][tT][tT][pP][sS]?://|\{env:)"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_plugin_option(parser)


def run(arguments: argparse.Namespace) -> int:
    with known_backends(arguments.plugin) as backends:
        print_json(editor_schema(list(known_steps(arguments.plugin).values()), backends))
    return 0


def editor_schema(steps: Sequence[StepInfo], backends: Mapping[str, BackendInfo]) -> Schema:
    """One JSON Schema of the whole manifest, put together from the schemas that a build validates it against."""
    step_list = {"items": _reference("step")}
    targets = {
        "properties": {name: _named_target(backend) for name, backend in backends.items()},
        "additionalProperties": {"allOf": [_reference("target")], "required": ["backend"]},
    }
    sources = [*schema.SOURCES.values(), *schema.CHECKPOINTS.values()]
    source = {"properties": {}, "oneOf": sources}
    files = {"additionalProperties": {"anyOf": [{"type": "string"}, schema.MEMBER, *sources]}}
    parts = {"additionalProperties": _refined(schema.PART, source=source, steps=step_list)}
    target_parts = {"additionalProperties": _refined(schema.TARGET_PART, steps=step_list)}
    target = _refined(schema.TARGET, files=files, parts=target_parts, steps=step_list, backend={"enum": list(backends)})
    model = _refined(schema.MODEL, source=source, steps=step_list, targets=targets, parts=parts, files=files)
    definitions: dict[str, Schema] = {
        "model": {**model, "anyOf": [{"required": ["source"]}, {"required": ["parts"]}]},
        "target": {**target, "allOf": [_when("backend", name, _options(each)) for name, each in backends.items()]},
        "step": {"if": {"type": "string"}, "then": _step_name(steps), "else": _step_table(steps)},
    }
    # A table that others complete may lack any key, and one with a matrix may have "{axis}" for any value.
    definitions |= {f"open-{name}": _opened(each) for name, each in definitions.items()}
    definitions["target"] = _either("matrix", _reference("open-target"), definitions["target"])
    definitions["model"] = _either("extends", _reference("open-model"), definitions["model"])
    whole: Schema = _standard(
        {
            "$schema": "https://json-schema.org/draft/2020-12/schema",
            "title": "A zoomake manifest",
            **_refined(
                schema.MANIFEST,
                models={"additionalProperties": _reference("model")},
                templates={"additionalProperties": _reference("open-model")},
            ),
            "$defs": definitions,
        }
    )
    return whole


def _named_target(backend: BackendInfo) -> Schema:
    return {
        "description": backend.summary,
        "allOf": [_reference("target")],
        "if": {"not": {"required": ["backend"]}},
        "then": _either("matrix", _opened(_options(backend)), _options(backend)),
    }


def _options(backend: BackendInfo) -> Schema:
    return {"properties": {"options": backend.options}}


def _step_name(steps: Sequence[StepInfo]) -> Schema:
    return {"anyOf": [{"const": step.name, "description": step.help} for step in steps if not step.schema["required"]]}


def _step_table(steps: Sequence[StepInfo]) -> Schema:
    return {
        "type": "object",
        "required": ["use"],
        "properties": {"use": {"enum": [step.name for step in steps]}},
        "allOf": [_when("use", step.name, _refined(step.schema, use={"description": step.help})) for step in steps],
    }


def _when(key: str, value: str, then: Schema) -> Schema:
    return {"if": {"properties": {key: {"const": value}}, "required": [key]}, "then": then}


def _either(key: str, present: Schema, absent: Schema) -> Schema:
    return {"if": {"type": "object", "required": [key]}, "then": present, "else": absent}


def _opened(part: Any) -> Any:
    """The schema with no key required, and with a matrix's placeholder allowed in the place of any value."""
    if not isinstance(part, Mapping):
        return list(map(_opened, part)) if isinstance(part, list) else part
    result: dict[str, Any] = {}
    for key, value in part.items():
        if key == "properties":
            result[key] = {name: _or_placeholder(inner) for name, inner in value.items()}
        elif key in ("items", "additionalProperties"):
            result[key] = _or_placeholder(value)
        elif key == "prefixItems":
            result[key] = list(map(_or_placeholder, value))
        elif key in ("allOf", "anyOf", "oneOf", "then", "else"):
            result["anyOf" if key == "oneOf" else key] = _opened(value)
        elif key != "required":
            result[key] = re.sub("/(?!open-)(?=[a-z]+$)", "/open-", value) if key == "$ref" else value
    return result


def _or_placeholder(value: Any) -> Any:
    if not isinstance(value, Mapping):
        return value
    described = {"description": value["description"]} if "description" in value else {}
    return described | {"if": _PLACEHOLDER, "else": _opened(value)}


def _refined(table: Schema, **keys: Schema) -> Schema:
    """A table's schema, with further constraints on the given keys."""
    known = table["properties"]
    return {**table, "properties": known | {key: {**known.get(key, {}), **more} for key, more in keys.items()}}


def _reference(name: str) -> Schema:
    return {"$ref": f"#/$defs/{name}"}


def _standard(part: Any) -> Any:
    """Replace zoomake's own string formats, which no editor knows, with a pattern or with nothing."""
    if isinstance(part, list):
        return list(map(_standard, part))
    if not isinstance(part, Mapping):
        return part
    result = {key: value if key in ("default", "enum") else _standard(value) for key, value in part.items()}
    if result.get("type") == "string" and (form := result.pop("format", "")) in _PATTERNS:
        result["pattern"] = _PATTERNS[form]
    return result
