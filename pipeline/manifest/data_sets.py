"""The manifest's `[data.NAME]` tables, and the values "data:NAME" that refer to them."""

import math
import os
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from pipeline.errors import BuildError, unknown
from pipeline.manifest.data_kinds import CONFIG, DATA_PREFIX, GENERATION_CONFIG, KINDS, PREPROCESSOR, TOKENIZER, DataSet
from pipeline.manifest.places import Keys, place
from pipeline.manifest.validation import Schema, map_paths

DataSets = Mapping[str, DataSet]


def load_data_sets(document: Mapping[str, Any]) -> DataSets:
    return {name: _data_set(name, table) for name, table in document.get("data", {}).items()}


def with_data_sets(values: Any, schema: Schema, data: DataSets, keys: Keys | None = None) -> Any:
    """Conformed values, with each "data:NAME" that stands for samples replaced by that data set."""

    def resolve(text: str) -> str | DataSet:
        if not text.startswith(DATA_PREFIX):
            return text
        if (name := text.removeprefix(DATA_PREFIX)) in data:
            return data[name]
        error = unknown("data set", name, data, "" if keys is None else place(keys))
        error.fix = (
            error.fix if data else f'declare it in models.toml: [data.{name}], with images, text or audio = "PATH"'
        )
        raise error

    return map_paths(values, schema, resolve, formats=["samples"]) if values else values


def _data_set(name: str, table: Mapping[str, Any]) -> DataSet:
    kinds = [kind for key, kind in KINDS.items() if key in table]
    if len(kinds) != 1:
        raise BuildError(
            "a data set needs one of images, text and audio",
            where=place(["data", name]),
            fix='such as images = "photos"',
        )
    (kind,) = kinds
    values: dict[str, Any] = {key: tuple(value) if isinstance(value, list) else value for key, value in table.items()}
    path = values.pop(kind.kind)
    for key in sorted(values.keys() - {each.name for each in fields(kind)}):
        raise BuildError(f"a data set of {kind.kind} has no {key}", where=place(["data", name, key]), fix="remove it")
    for key in ("scale", "mean", "std"):
        if key in values:
            numbers = values[key] if isinstance(values[key], tuple) else (values[key],)
            if not all(map(math.isfinite, numbers)) or (key != "mean" and 0 in numbers):
                raise BuildError(
                    f"no image can be normalized with {key} = {table[key]}",
                    where=place(["data", name, key]),
                    fix="give finite numbers" if key == "mean" else "give finite numbers other than 0",
                )
            values[key] = values[key] if key == "scale" else numbers
    fraction = values.get("crop_fraction", 1)
    if not 0 < fraction <= 1 or (fraction != 1 and values.get("fit") != "crop"):
        raise BuildError(
            f"crop_fraction = {fraction} cannot be used",
            where=place(["data", name, "crop_fraction"]),
            fix='give a number above 0 and up to 1, with fit = "crop"',
        )
    return kind(name, path, given=tuple(sorted(values)), side_files=_named_files(values), **values)


def _named_files(values: Mapping[str, Any]) -> dict[str, str]:
    """The files that `tokenizer` and `preprocessor` name, and the model's settings if those lie beside them."""
    named = {TOKENIZER: values.get("tokenizer"), PREPROCESSOR: values.get("preprocessor")}
    found = {usual: f"{path}/{usual}" if os.path.isdir(path) else path for usual, path in named.items() if path}
    for folder in [os.path.dirname(path) for path in found.values()]:
        beside = {usual: os.path.join(folder, usual) for usual in (CONFIG, GENERATION_CONFIG)}
        found = {usual: path for usual, path in beside.items() if os.path.isfile(path)} | found
    return found
