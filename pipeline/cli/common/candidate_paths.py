"""The paths that a manifest may name. A command's arguments can name files too, so every text in it counts."""

import os
from collections.abc import Iterator
from pathlib import Path

from pipeline.manifest.document import read_document
from pipeline.manifest.formats import possible_paths


def candidate_paths() -> set[str]:
    """Each is normalised and has forward slashes. Most are no paths at all."""
    texts = {text for whole in _texts(read_document(Path())) for text in possible_paths(whole)}
    return {os.path.normpath(text.strip().replace("\\", "/")).replace(os.sep, "/") for text in texts}


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)
