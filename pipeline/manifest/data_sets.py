"""The manifest's `[data.NAME]` tables, and the values "data:NAME" that refer to them."""

import math
from collections.abc import Mapping
from typing import Any

from pipeline.errors import BuildError, unknown
from pipeline.manifest.image_folder import DATA_PREFIX, ImageFolder
from pipeline.manifest.places import place
from pipeline.manifest.validation import Schema, map_paths

DataSets = Mapping[str, ImageFolder]


def load_data_sets(document: Mapping[str, Any]) -> DataSets:
    return {name: _data_set(name, table) for name, table in document.get("data", {}).items()}


def with_data_sets(values: Any, schema: Schema, data: DataSets, where: str = "") -> Any:
    """Conformed values, with each "data:NAME" that stands for samples replaced by that data set."""

    def resolve(text: str) -> str | ImageFolder:
        if not text.startswith(DATA_PREFIX):
            return text
        if (name := text.removeprefix(DATA_PREFIX)) in data:
            return data[name]
        error = unknown("data set", name, data, where)
        error.fix = error.fix if data else f'declare it in models.toml: [data.{name}], with images = "FOLDER"'
        raise error

    return map_paths(values, schema, resolve, formats=["samples"]) if values else values


def _data_set(name: str, table: Mapping[str, Any]) -> ImageFolder:
    fields: dict[str, Any] = {key: tuple(value) if isinstance(value, list) else value for key, value in table.items()}
    for key in ("scale", "mean", "std"):
        if key in fields:
            numbers = fields[key] if isinstance(fields[key], tuple) else (fields[key],)
            if not all(map(math.isfinite, numbers)) or (key != "mean" and 0 in numbers):
                raise BuildError(
                    f"no image can be normalized with {key} = {table[key]}",
                    where=place(["data", name, key]),
                    fix="give finite numbers" if key == "mean" else "give finite numbers other than 0",
                )
            fields[key] = fields[key] if key == "scale" else numbers
    return ImageFolder(name, **fields)
