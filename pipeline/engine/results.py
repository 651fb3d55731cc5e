"""What a job's result must look like before one from the shared cache is used. Names in it become paths."""

import re
from collections.abc import Callable

from pipeline.jobs.orders import Result
from pipeline.plan import Kind
from pipeline.store.digest import BLOB_NAME, SHA256

Test = Callable[[object], bool]

FILE_NAME = re.compile(r"(?!\.\.?\Z)[^/\\:\x00-\x1f]+")


def misfit(kind: Kind, result: Result) -> str:
    """The first field that is missing or malformed, if any is."""
    return next((name for name, test in _FIELDS[kind].items() if not test(result.get(name, _ABSENT))), "")


def _text(pattern: re.Pattern[str]) -> Test:
    return lambda value: isinstance(value, str) and bool(pattern.fullmatch(value))


def _list_of(test: Test) -> Test:
    return lambda value: isinstance(value, list) and all(map(test, value))


def _is(kind: type) -> Test:
    return lambda value: isinstance(value, kind)


def _is_files(value: object) -> bool:
    return isinstance(value, dict) and all(_text(FILE_NAME)(name) and _is_hash(value[name]) for name in value)


def _is_verdict(value: object) -> bool:
    return isinstance(value, dict) and isinstance(value.get("verdict"), str)


_ABSENT = object()
_is_hash, _is_blob = _text(SHA256), _text(BLOB_NAME)
_SKELETON: dict[str, Test] = {
    "sha256": _is_hash,
    "blobs": _list_of(_is_blob),
    "flaws": _is(dict),
    "operators": _is(dict),
    "warnings": _is(list),
}
_FIELDS: dict[Kind, dict[str, Test]] = {
    "fetch": _SKELETON
    | {
        "model_sha256": _is_hash,
        "original": lambda value: value == "" or _is_blob(value),
        "samples": _list_of(_list_of(_is_blob)),
    },
    "step": _SKELETON
    | {
        "original": lambda value: value is _ABSENT,
        "changed": lambda value: value is not _ABSENT,
        "declined": _is(list),
        "renamed": _is(dict),
        "facts": _is(dict),
    },
    "check": {
        "equivalence": _is_verdict,
        "backend": _is_verdict,
        "checked": lambda value: value is None or _is_files(value),
    },
    "emit": {"payload": _is_files, "documents": _is_files},
}
