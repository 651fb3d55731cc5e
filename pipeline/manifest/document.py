"""Reading `models.toml` into checked tables."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tomli

from pipeline.errors import BuildError
from pipeline.manifest import schema
from pipeline.manifest.expansion import Origin, expand
from pipeline.manifest.formats import require_decoded
from pipeline.manifest.places import Keys, Place, line_of, place
from pipeline.manifest.validation import MAX_DEPTH, TOO_DEEP, TOO_LARGE, Mismatch, Schema, conform
from pipeline.store.text import read_text
from pipeline.util.paths import MANIFEST_FILE

MAX_BYTES = 16 << 20


_EXPANDS = re.compile("extends|matrix|parts|files")
_NAMESAKE = re.compile(r"models?\.toml(\.txt)?", re.IGNORECASE)
_SLIPS = (
    (r"^\s*```", "remove the code fence (```) from around the manifest"),
    (r"^(<{7}|={7}|>{7})", "resolve the merge conflict"),
    ("[\u201c\u201d\u2018\u2019]", 'replace the curly quotes with straight ones (")'),
    ("[\u00a0\u200b\u2009\u202f\u3000\ufeff]", "replace the no-break or invisible space with a plain one"),
    (r"\\", "write paths with forward slashes, or in 'single quotes'"),
    (r"=\s*(True|False|TRUE|FALSE)\b", "write true and false in lower case"),
    (r"^\s*\[[^\]\"']*([^\x00-\x7f]|\w \w)", 'put a name with spaces or accents in quotes: [models."my model"]'),
)
"""What a line that is no TOML may hold, and the cure."""
# The parser's time grows with the square of a key's length.
_LONG_KEY = re.compile(
    rf"""^[ \t\[]*(?:(?:[\w-]++|"[^"\n]*+"|'[^'\n]*+')[ \t]*+\.[ \t]*+){{{MAX_DEPTH}}}""", re.MULTILINE
)


class Document(dict[str, Any]):
    """The manifest's tables, with its templates and matrices expanded."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.origins: dict[str, Origin] = {}
        """For each model that was expanded."""

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        """Point an error in an expanded model at what the user wrote."""
        try:
            yield
        except BuildError as error:
            keys = error.where.keys if isinstance(error.where, Place) else ()
            if len(keys) > 1 and keys[0] == "models" and (origin := self.origins.get(str(keys[1]))):
                written, use = origin.trace(keys)
                error.where = place(written, use, line_of(self.text, written))
            raise

    @contextlib.contextmanager
    def with_lines(self) -> Iterator[None]:
        """Add its line to an error whose place is one that the user wrote."""
        try:
            yield
        except BuildError as error:
            where = error.where
            if isinstance(where, Place):
                error.where = place(where.keys, where.use, line_of(self.text, where.keys))
            raise


def read_document(root: Path) -> Document:
    """The manifest in `root`, checked in all but its steps, sources and backends."""
    require_decoded(str(root.absolute()), f"the name of the folder {root.absolute()}", "folder")
    if not (root / MANIFEST_FILE).is_file():
        namesakes = sorted(path.name for path in root.iterdir() if _NAMESAKE.fullmatch(path.name) and path.is_file())
        above = next((folder for folder in root.absolute().parents if os.path.isfile(folder / MANIFEST_FILE)), None)
        fix = (f"go to the zoo in {above}, or " if above else "") + "run `zoomake init` to make one"
        fix = f'rename "{namesakes[0]}" to it' if namesakes else fix
        raise BuildError(f"there is no {MANIFEST_FILE} in this folder", fix=fix)
    return parse_document(read_text(root / MANIFEST_FILE, MANIFEST_FILE, MAX_BYTES))


def parse_document(text: str) -> Document:
    tables = _parse_toml(text)
    _refuse_later_format(tables.get("zoo"))
    _refuse_dotted_names(tables.get("models"))
    document = Document(text)
    if "templates" in tables or _EXPANDS.search(text):
        with document.with_lines():
            tables, document.origins = expand(tables)
    with document.tracing():
        document.update(checked(tables, schema.MANIFEST, []))
    return document


def checked(value: Any, expected: Schema, keys: Keys) -> Any:
    """The conformed `value`, which stands at `keys` in the manifest."""
    try:
        return conform(value, expected)
    except Mismatch as mismatch:
        raise mismatch.error.at(place([*keys, *mismatch.keys])) from None


def _parse_toml(text: str) -> dict[str, Any]:
    too_deep = BuildError(TOO_DEEP, where=MANIFEST_FILE, fix="flatten them")
    if _LONG_KEY.search(text):
        raise too_deep
    try:
        return tomli.loads(text)
    except tomli.TOMLDecodeError as error:
        line = error.doc.split("\n")[error.lineno - 1]
        fixes = (fix for pattern, fix in _SLIPS if re.search(pattern, line))
        raise BuildError(
            f"{MANIFEST_FILE} is not valid TOML: {error.msg}",
            where=f"{MANIFEST_FILE}, line {error.lineno}, column {error.colno}",
            fix=next(fixes, "correct the TOML syntax there"),
        ) from None
    except RecursionError:
        raise too_deep from None
    except ValueError:  # Python converts no more than some thousands of digits
        raise BuildError(TOO_LARGE, where=MANIFEST_FILE, fix="give a smaller one") from None


def _refuse_later_format(zoo: object) -> None:
    """Before any other complaint, since a later format may have other keys."""
    version = zoo.get("format") if isinstance(zoo, dict) else None
    if isinstance(version, int) and version > schema.FORMAT:
        raise BuildError(
            f"the manifest has a later format than {schema.FORMAT}, which is what this zoomake reads",
            where=place(["zoo", "format"]),
            fix="upgrade zoomake",
        )


def _refuse_dotted_names(models: object) -> None:
    """TOML reads [models.yolo-v8.1] as a table "1" inside a model "yolo-v8"."""
    for name, model in models.items() if isinstance(models, dict) else ():
        for key, inner in model.items() if isinstance(model, dict) else ():
            if (
                key not in schema.MODEL["properties"]
                and isinstance(inner, dict)
                and inner.keys() & {"source", "extends", "parts"}
            ):
                raise BuildError(
                    f'the name "{name}.{key}" has a dot, which TOML reads as a table inside a table',
                    where=place(["models", name]),
                    fix=f'put the name in quotes: [models."{name}.{key}"]',
                )
