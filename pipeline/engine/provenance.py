"""A manifest's values as artifact.json records them: strict JSON, with no path of this machine."""

import datetime
import math
from collections.abc import Mapping
from typing import Any

from pipeline.manifest.validation import Schema, map_paths
from pipeline.util.paths import portable


def public_values(values: Mapping[str, Any], schema: Schema) -> dict[str, Any]:
    """A step's parameters or a backend's options."""
    tidied = map_paths(values, schema, portable) if values else {}
    return {name: _strict_json(tidied[name]) for name in sorted(tidied)}


def _strict_json(value: object) -> object:
    if isinstance(value, str | int):
        return value
    if isinstance(value, dict):
        return {key: _strict_json(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_strict_json(item) for item in value]
    is_date = isinstance(value, datetime.date | datetime.time)
    return str(value) if is_date or (isinstance(value, float) and not math.isfinite(value)) else value
