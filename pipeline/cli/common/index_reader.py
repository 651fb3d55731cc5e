"""Reading an `index.json` from a file, a folder or a URL. It may come from anywhere, so its shape is checked."""

import json
import os
import re
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

from pipeline.artifact.records import ACCURACY_RECORD
from pipeline.errors import BuildError
from pipeline.report.index import FORMAT
from pipeline.store.json_spec import ANY_TEXT, FILE_NAME, FILES, is_valid, validate
from pipeline.store.storage import is_web, local_folder, open_storage, shown
from pipeline.util.paths import INDEX

Entry = dict[str, Any]

INDEX_NAME = os.path.basename(INDEX)
MAX_BYTES = 256 << 20
CHECKS_HASH = "checks_sha256"
"""The key under which a release gives the hash of checks.json. That file has measured numbers, so `files` lacks it."""

_URL_OF_A_FILE = re.compile(r"([^?]*)/([^/?]+\.json)(\?.*)?", re.DOTALL)
_VALUE = {"name": str, "type": str}
_MODEL = {
    "verdicts": dict,
    "source": dict,
    "steps": [{"use": str, "parameters": dict, "sha256": str}],
    "options": dict,
    "inputs": [_VALUE],
    "outputs": [_VALUE],
    "opsets": dict,
    "operators": dict,
}
# The fields given as patterns are required. Any other that is absent is read as empty.
_SPEC = {
    "artifacts": [
        {
            "model": FILE_NAME,
            "target": FILE_NAME,
            "backend": str,
            "stale": bool,
            "stale_reason": str,
            "files": FILES,
            CHECKS_HASH: str,
            "license": str,
            "libraries": dict,
            "side_files": dict,
            **_MODEL,
            "parts": {ANY_TEXT: _MODEL},
            "bytes": int,
        }
    ],
    "failures": [{"model": str, "target": str, "task": str, "reason": str}],
    "unbuilt": [{"model": str, "target": str}],
}


@dataclass(frozen=True, slots=True)
class Index:
    """The entries of an `index.json`, by "model/target"."""

    artifacts: dict[str, Entry] = field(default_factory=dict)
    failures: dict[str, Entry] = field(default_factory=dict)
    unbuilt: dict[str, Entry] = field(default_factory=dict)


def read_index(location: str) -> Index:
    """Read the index at `location`: the file itself, or the folder or URL prefix that holds it."""
    if index := find_index(location):
        return index
    fix = "run `doit` first" if location == INDEX else f"name an {INDEX_NAME}, or the place that holds one"
    raise BuildError(f"there is no index at {shown(location)}", fix=fix)


def find_index(location: str) -> Index | None:
    """Like `read_index`, but None if there is no index."""
    if path := local_folder(location):
        try:
            with open(path / INDEX_NAME if path.is_dir() else path, "rb") as file:  # it may be a pipe
                return parse_index(file.read(MAX_BYTES + 1), location)
        except FileNotFoundError:
            return None
    url = _URL_OF_A_FILE.fullmatch(location)
    name = INDEX_NAME if not url else unquote(url[2]) if is_web(location) else url[2]
    data = open_storage(place_of(location)).read(name, MAX_BYTES + 1)
    return None if data is None else parse_index(data, location)


def place_of(location: str) -> str:
    """The folder or URL prefix from which the paths in the index at `location` start."""
    if path := local_folder(location):
        return str(path if path.is_dir() else path.parent)
    url = _URL_OF_A_FILE.fullmatch(location)
    return url[1] + (url[3] or "") if url else location


def parse_index(data: bytes, location: str) -> Index:
    try:
        if len(data) > MAX_BYTES:
            raise ValueError(f"it is larger than the limit of {MAX_BYTES >> 20} MiB")
        document = json.loads(data, parse_constant=str)
        if not isinstance(document, dict) or "artifacts" not in document:
            raise ValueError('it has no "artifacts"')
        if (found := document.get("format")) != FORMAT:
            if isinstance(found, int) and found > FORMAT:
                what = f"the index has format {found}, which a later zoomake wrote"
                raise BuildError(what, where=shown(location), fix="upgrade zoomake")
            raise ValueError(f'its "format" is not {FORMAT}')
        document = validate(document, _SPEC, fill=True)
    except (ValueError, RecursionError) as error:
        raise BuildError(
            f"this is no index of zoomake's: {error}",
            where=shown(location),
            fix=f"name the {INDEX_NAME} that `doit` or `zoomake publish` wrote",
        ) from None
    return Index(*({name_of(entry): entry for entry in document[key]} for key in ("artifacts", "failures", "unbuilt")))


def accuracy_of(entry: Entry) -> Entry | None:
    """An entry's measured accuracy, if it has one."""
    return entry["accuracy"] if is_valid(entry.get("accuracy"), ACCURACY_RECORD) else None


def name_of(entry: Entry) -> str:
    return f"{entry['model']}/{entry['target']}"
