"""The paths that a manifest may refer to, for `gc` to spare and for `reproduce` to mirror."""

import os
from collections.abc import Iterator
from pathlib import Path

from pipeline.manifest.document import read_document
from pipeline.manifest.formats import possible_paths


def candidate_paths() -> set[str]:
    """Every string of the manifest, read as a normalised path with forward slashes.

    Most are no paths at all. None can be ruled out, because a command's arguments may name files.
    """
    texts = {text for whole in _texts(read_document(Path())) for text in possible_paths(whole)}
    return {os.path.normpath(text.strip().replace("\\", "/")).replace(os.sep, "/") for text in texts}


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)
