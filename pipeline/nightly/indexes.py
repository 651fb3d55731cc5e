"""Reading an `index.json` from a file, a folder or a URL. It may come from anywhere, so its shape is checked."""

import json
import os
import re
from dataclasses import dataclass, field
from typing import Any

from pipeline.engine.results import FILE_NAME
from pipeline.errors import BuildError
from pipeline.report.index import FORMAT, INDEX
from pipeline.store.digest import SHA256
from pipeline.store.storage import local_folder, open_storage, shown

Entry = dict[str, Any]

INDEX_NAME = os.path.basename(INDEX)
MAX_BYTES = 256 << 20

_URL_OF_A_FILE = re.compile(r"(.*)/([^/?]+\.json)(\?.*)?", re.DOTALL)
_VALUE = {"name": str, "type": str}
# A pattern is a text that must be there. Whatever else is absent counts as empty.
_SHAPE = {
    "artifacts": [
        {
            "model": FILE_NAME,
            "target": FILE_NAME,
            "backend": str,
            "stale": bool,
            "stale_reason": str,
            "verdicts": dict,
            "files": {FILE_NAME: SHA256},
            "license": str,
            "source": dict,
            "steps": [{"use": str, "parameters": dict, "sha256": str}],
            "options": dict,
            "libraries": dict,
            "inputs": [_VALUE],
            "outputs": [_VALUE],
            "opsets": dict,
            "operators": dict,
            "bytes": int,
        }
    ],
    "failures": [{"model": str, "target": str, "task": str, "reason": str}],
}


@dataclass(frozen=True, slots=True)
class Index:
    artifacts: dict[str, Entry] = field(default_factory=dict)
    """By "model/target", as are the failures."""
    failures: dict[str, Entry] = field(default_factory=dict)


def read_index(location: str) -> Index:
    """`location` is the file, or the folder or prefix that holds it."""
    if index := find_index(location):
        return index
    fix = "run `doit` first" if location == INDEX else f"name an {INDEX_NAME}, or the place that holds one"
    raise BuildError(f"there is no index at {shown(location)}", fix=fix)


def find_index(location: str) -> Index | None:
    if path := local_folder(location):
        try:
            with open(path / INDEX_NAME if path.is_dir() else path, "rb") as file:  # it may be a pipe
                return parse_index(file.read(MAX_BYTES + 1), location)
        except FileNotFoundError:
            return None
    url = _URL_OF_A_FILE.fullmatch(location)
    place, name = (url[1] + (url[3] or ""), url[2]) if url else (location, INDEX_NAME)
    data = open_storage(place).read(name, MAX_BYTES + 1)
    return None if data is None else parse_index(data, location)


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
        document = _shaped(document, _SHAPE, "")
    except (ValueError, RecursionError) as error:
        raise BuildError(
            f"this is no index of zoomake's: {error}",
            where=shown(location),
            fix=f"name the {INDEX_NAME} that `doit` or `zoomake publish` wrote",
        ) from None
    return Index(*({name_of(entry): entry for entry in document[key]} for key in ("artifacts", "failures")))


def name_of(entry: Entry) -> str:
    return f"{entry['model']}/{entry['target']}"


def _shaped(value: Any, shape: Any, at: str) -> Any:
    """The value, with what it lacks filled in."""
    if isinstance(shape, re.Pattern):
        if isinstance(value, str) and shape.fullmatch(value):
            return value
        raise ValueError(f"{at} is malformed")
    kind: Any = shape if isinstance(shape, type) else type(shape)
    value = kind() if value is None else value
    if not isinstance(value, kind) or (kind is int and not 0 <= value < 1 << 63):
        raise ValueError(f"{at} is malformed")
    if isinstance(shape, list):
        return [_shaped(item, shape[0], f"{at}[{number}]") for number, item in enumerate(value)]
    if not isinstance(shape, dict):
        return value
    if FILE_NAME in shape:
        return {_shaped(name, FILE_NAME, at): _shaped(item, shape[FILE_NAME], at) for name, item in value.items()}
    return value | {key: _shaped(value.get(key), inner, f"{at}.{key}".lstrip(".")) for key, inner in shape.items()}
