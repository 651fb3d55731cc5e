"""Paths, hashes and addresses as people type them, each brought to one form.

A text that may be an address is never repeated in an error, since it may hold a password.
"""

import os
import re
import sys
import unicodedata
from collections.abc import Callable

from pipeline.errors import BuildError
from pipeline.manifest.data_kinds import DATA_PREFIX
from pipeline.sources.variables import REFERENCE
from pipeline.store.digest import SHA256
from pipeline.store.files import leaves_folder, plain_name
from pipeline.util.text import quoted

DECODING_METRICS = ("perplexity", "wer")
"""They run a model token by token. Lower is better."""
METRICS_ACROSS_PARTS = ("map", "miou", *DECODING_METRICS)
METRICS = ("top1", "cosine", "boxes", *METRICS_ACROSS_PARTS)
_CONTROL = re.compile(r"[\x00-\x1f]")
_LONGEST_SHOWN = 80


def shown(text: str) -> str:
    """How an error repeats a text of the manifest."""
    return quoted([hide_address(text)[:_LONGEST_SHOWN]])


def hide_address(text: str) -> str:
    before, mark, _ = text.partition("://")
    return f"{before}://..." if mark else text


def require_encodable(name: str, where: str = "") -> None:
    """Refuse a name that this locale cannot hand to the file system."""
    try:
        os.fsencode(name)
    except UnicodeEncodeError:
        raise BuildError(
            f"{shown(name)} cannot name a file here, since the locale's encoding is {sys.getfilesystemencoding()}",
            where=where,
            fix="set PYTHONUTF8=1, or use a UTF-8 locale",
        ) from None


def require_decoded(text: str, subject: str, rename: str) -> None:
    """Python marks bytes that it cannot decode with surrogates, which neither onnx nor a manifest takes."""
    if re.search("[\ud800-\udfff]", text):
        raise BuildError(
            f"{subject} is not in the locale's encoding, {sys.getfilesystemencoding()}",
            fix=f"set PYTHONUTF8=1, or rename the {rename}",
        )


def possible_paths(argument: str) -> list[str]:
    """What may name a file in a command's argument: all of it, or the value of an `--option=value`."""
    return list(filter(None, [argument, argument.partition("=")[2]]))


def inner_name(text: str) -> str:
    """The name of a file in an archive, in a repository, or beside a download."""
    name = _file_name(text, "give only the file's name")
    if leaves_folder(name):
        raise BuildError(f"{shown(text)} leaves its folder", fix='give a relative name without ".."')
    return plain_name(name)


def _path(text: str) -> str:
    name = _file_name(text, "name a local file; to download a model, write source = { url = ..., sha256 = ... }")
    path = re.sub(r"^(\./+)+(?=.)", "", os.path.expanduser(name))
    if path.isascii():
        return path
    require_encodable(path)
    # An accent is one character as keyboards type it, and two in the names that macOS gives to files.
    spellings = (path, unicodedata.normalize("NFC", path), unicodedata.normalize("NFD", path))
    return next(filter(os.path.exists, spellings), path)


def _samples(text: str) -> str:
    name = text.strip()
    return DATA_PREFIX + name.removeprefix(DATA_PREFIX).strip() if name.startswith(DATA_PREFIX) else _path(text)


def _metric(text: str) -> str:
    if (name := text.strip().lower()) in METRICS:
        return name
    file, _, function = (part.strip() for part in text.rpartition(":"))
    if not file.endswith(".py") or not function.isidentifier():
        raise BuildError(
            f"unknown metric {shown(text)}", fix=f'use {quoted(METRICS)}, or your own function as "metrics.py:name"'
        )
    return f"{_path(file)}:{function}"


def _file_name(text: str, instead_of_address: str) -> str:
    if "://" in text:
        raise BuildError("expected a path, found an address", fix=instead_of_address)
    name = text.strip(" \u00a0")
    if not name:
        raise BuildError("the path is empty", fix="name a file, or remove the entry")
    if _CONTROL.search(name):
        raise BuildError(
            f"{text[:_LONGEST_SHOWN]!r} holds a control character",
            fix="write paths with forward slashes: in double quotes, \\n and \\t are escapes",
        )
    return name.replace("\\", "/")


def _hash(text: str) -> str:
    sha256 = text.strip().lower().removeprefix("sha256:").strip()
    if sha256 and not SHA256.fullmatch(sha256):
        raise BuildError(
            f"{shown(text)} is no sha256, which has 64 hexadecimal digits",
            fix="leave it empty, and the download prints the real one",
        )
    return sha256


def _url(text: str) -> str:
    if REFERENCE.match(text.strip()):  # the variable holds the scheme too
        return text.strip()
    scheme, _, rest = text.strip().partition("://")
    if scheme.lower() not in ("http", "https") or not re.match(r"[^/?#\s]", rest) or _CONTROL.search(rest):
        raise BuildError(
            "this is no http:// or https:// address", fix="give the whole address, or `path` for a local file"
        )
    return f"{scheme.lower()}://{rest}"


FORMATS: dict[str, Callable[[str], str]] = {
    "path": _path,
    "samples": _samples,
    "metric": _metric,
    "inner-name": inner_name,
    "sha256": _hash,
    "uri": _url,
    "trimmed": str.strip,
    "backend": lambda name: name.strip().lower(),
}
"""By the `format` that a schema gives to a string."""
