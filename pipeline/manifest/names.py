"""Names of models, targets and tags become folders and task names, on any system."""

import os
import re
import unicodedata
from collections.abc import Collection, Iterable

from pipeline.errors import BuildError
from pipeline.manifest.formats import inner_name, require_encodable
from pipeline.util.paths import INDEX_FILES, LAST_RUN

MAX_BYTES = 100
RESERVED_NAMES = [os.path.basename(path).casefold() for path in (*INDEX_FILES, LAST_RUN)]
"""A model's folders lie beside these files."""
_FORBIDDEN = re.compile(r'[/\\:*?"<>|=\x00-\x1f\x7f-\x9f\u2028\u2029]|^[-. ]|[. ]$')
_UNLISTABLE = re.compile(r"[\\:\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")
_DEVICES = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\.|$)", re.IGNORECASE)


def check_names(kind: str, names: Iterable[str], where: str, reserved: Collection[str] = ()) -> None:
    seen: dict[str, str] = {}
    for name in names:
        folded = unicodedata.normalize("NFC", name).casefold()
        problem = "is taken by one of zoomake's own files" if folded in reserved else _problem(name)
        if problem:
            raise BuildError(
                f"the {kind} name {name[:MAX_BYTES]!r} is unsafe as a folder: it {problem}",
                where=where,
                fix=f'choose a name of letters, digits, "_", "-" and ".", such as "{safe_name(name)}"',
            )
        require_encodable(name, where)
        if seen.setdefault(folded, name) != name:
            raise BuildError(
                f'the {kind} names "{seen[folded]}" and "{name}" would be one folder on macOS and Windows',
                where=where,
                fix="rename one of them",
            )


def check_file_name(name: str, where: str) -> str:
    """A side file's name in its plain form. It may have folders, and must be safe on any system."""
    try:
        plain = inner_name(name)
    except BuildError as error:
        raise error.at(where) from None
    for each in plain.split("/"):
        if problem := _problem(each.lstrip(".-") or each):
            raise BuildError(
                f"the file name {name[:MAX_BYTES]!r} is unsafe: it {problem}", where=where, fix="rename it"
            )
    require_encodable(plain, where)
    return plain


def require_listable(name: str, path: str) -> None:
    """Refuse the name of a found file, if the index and SHA256SUMS could not hold it. `path` is where it was found."""
    if found := _UNLISTABLE.search(name):
        problem = "is not valid UTF-8" if found[0] >= "\ud800" else f"has {found[0]!r}, which no release can list"
        raise BuildError(f"{path!r} cannot be shipped: its name {problem}", fix="rename or remove it")


def safe_name(text: str) -> str:
    """A name like `text` that is safe."""
    name = re.sub(r"[^\w-]+", "_", text).strip("_-").encode()[: MAX_BYTES - 6].decode(errors="ignore") or "model"
    return f"{name}_model" if _DEVICES.match(name) or name.casefold() in RESERVED_NAMES else name


def _problem(name: str) -> str:
    if not name:
        return "is empty"
    if found := _FORBIDDEN.search(name):
        return f"has {found.group()!r} where a folder or a task name cannot"
    if _DEVICES.match(name):
        return "is a device on Windows"
    return f"is longer than {MAX_BYTES} bytes" if len(name.encode()) > MAX_BYTES else ""
