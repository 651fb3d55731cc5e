"""What the records of a build may say: strict JSON, with no secret and no folder of this machine."""

import datetime
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pipeline.manifest.model import Manifest
from pipeline.manifest.validation import Schema, map_paths
from pipeline.sources.redaction import (
    HIDDEN,
    Redactor,
    is_secret_name,
    map_texts,
    without_evident_secrets,
    without_folders,
)
from pipeline.util.paths import portable

_MESSAGES = ("changed", "declined", "warnings", "flaws", "equivalence", "backend", "accuracy")
"""The fields of a job's result that hold free text. The others hold names and hashes, which later jobs rely on."""
_LABELS = ("verdict", "method", "metric", "runtime")
"""Within those, words of our own that programs read."""


def public_result(result: Mapping[str, Any], redactor: Redactor) -> dict[str, Any]:
    """A job's result as the shared cache, artifact.json and checks.json may repeat it."""
    return {**result, **{name: map_texts(result[name], redactor.public, _LABELS) for name in result.keys() & _MESSAGES}}


def public_values(values: Mapping[str, Any], schema: Schema) -> dict[str, Any]:
    """A step's parameters or a backend's options."""
    tidied = map_paths(values, schema, portable) if values else {}
    return {name: _public_value(name, tidied[name]) for name in sorted(tidied)}


def _as_arguments(values: Mapping[str, Any]) -> Iterator[Sequence[str]]:
    """The texts among parameters or options, as a command line would give them."""
    for name, value in values.items():
        if isinstance(value, str):
            yield [f"--{name}", value]
        elif isinstance(value, list):
            yield [item for item in value if isinstance(item, str)]
        elif isinstance(value, dict):
            yield from _as_arguments(value)


def arguments_of(manifest: Manifest) -> Iterator[Sequence[str]]:
    """All in the manifest that may hold a secret."""
    for model in manifest.models:
        yield from (source.arguments() for _, source in model.declared_sources)
        for part in model.parts or [model]:
            steps = [*part.steps, *(step for target in part.targets for step in target.steps)]
            for values in [*(step.parameters for step in steps), *(target.options for target in part.targets)]:
                yield from _as_arguments(values)


def _public_value(name: str, value: object) -> object:
    if isinstance(value, str):
        if value and is_secret_name(name):
            return HIDDEN
        # Each run comes here for every text, and most are plain words.
        return value if value.isalnum() else without_folders(without_evident_secrets(value))
    if isinstance(value, dict):
        return {key: _public_value(str(key), item) for key, item in value.items()}
    if isinstance(value, list):
        return [_public_value(name, item) for item in value]
    is_date = isinstance(value, datetime.date | datetime.time)
    return str(value) if is_date or (isinstance(value, float) and not math.isfinite(value)) else value
