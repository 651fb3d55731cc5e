"""Reading an `index.json` from a file, a folder or a URL."""

import os
import re
from urllib.parse import unquote

from pipeline.artifact.index import MAX_BYTES, Index, parse_index
from pipeline.errors import BuildError
from pipeline.store.storage import is_web, local_folder, open_storage, shown
from pipeline.util.paths import INDEX

INDEX_NAME = os.path.basename(INDEX)

_URL_OF_A_FILE = re.compile(r"([^?]*)/([^/?]+\.json)(\?.*)?", re.DOTALL)


def read_index(location: str) -> Index:
    """Read the index at `location`: the file itself, or the folder or URL prefix that holds it."""
    return parse_index(index_bytes(location), shown(location))


def index_bytes(location: str) -> bytes:
    if (data := _find_bytes(location)) is not None:
        return data
    fix = "run `doit` first" if location == INDEX else f"name an {INDEX_NAME}, or the place that holds one"
    raise BuildError(f"there is no index at {shown(location)}", fix=fix)


def find_index(location: str) -> Index | None:
    """Like `read_index`, but None if there is no index."""
    data = _find_bytes(location)
    return None if data is None else parse_index(data, shown(location))


def _find_bytes(location: str) -> bytes | None:
    if path := local_folder(location):
        try:
            with open(path / INDEX_NAME if path.is_dir() else path, "rb") as file:  # it may be a pipe
                return file.read(MAX_BYTES + 1)
        except FileNotFoundError:
            return None
    url = _URL_OF_A_FILE.fullmatch(location)
    name = INDEX_NAME if not url else unquote(url[2]) if is_web(location) else url[2]
    return open_storage(place_of(location)).read(name, MAX_BYTES + 1)


def place_of(location: str) -> str:
    """The folder or URL prefix from which the paths in the index at `location` start."""
    if path := local_folder(location):
        return str(path if path.is_dir() else path.parent)
    url = _URL_OF_A_FILE.fullmatch(location)
    return url[1] + (url[3] or "") if url else location
