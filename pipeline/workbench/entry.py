"""A model's entry in the manifest, as text."""

import re
from collections.abc import Mapping, Sequence

from pipeline.manifest.model import StepEntry
from pipeline.manifest.names import safe_name
from pipeline.util.toml_text import toml_key, toml_value

_SUFFIXES = re.compile(r"(\.(onnx|onnxtxt|zip|tar|tgz|gz|bz2|xz))+$", re.IGNORECASE)


def name_for(file_name: str) -> str:
    return safe_name(_SUFFIXES.sub("", file_name))


def entry_text(name: str, source: Mapping[str, object], licence: str, steps: Mapping[str, Sequence[StepEntry]]) -> str:
    """`steps` are those of each backend's target."""
    targets = [target_text(name, backend, own, {}) for backend, own in steps.items()]
    return "\n".join([_table_text(["models", name], {"source": source, "license": licence}), *targets])


def target_text(model: str, backend: str, steps: Sequence[StepEntry], options: Mapping[str, object]) -> str:
    return _table_text(["models", model, "targets", backend], {"steps": steps, "options": options})


def _table_text(path: Sequence[str], keys: Mapping[str, object]) -> str:
    header = ".".join(map(toml_key, path))
    return f"[{header}]\n" + "".join(f"{key} = {toml_value(value)}\n" for key, value in keys.items() if value)
