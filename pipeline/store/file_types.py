"""Recognising archives, and the files that commonly arrive in a model's place, by their first bytes."""

import re
from collections.abc import Iterable
from pathlib import Path

from pipeline.store.files import first_bytes

_HEAD_BYTES = 2048
_ZIP = rb"PK\x03\x04|PK\x05\x06"
_PLAIN_TAR = rb"(?s)[^\x08].{256}ustar"  # a model starts with that byte, and no file name does
_ARCHIVE_FORMATS = {"zip": _ZIP, "gzip": rb"\x1f\x8b", "bzip2": rb"BZh\d", "xz": rb"\xfd7zXZ", "tar": _PLAIN_TAR}
_UNPACK = "unpack it, or give its `url` and name the model inside with `member`"
_PLACEHOLDERS = (
    (rb"\Z", "it is empty", "download or export it again"),
    (
        rb"(\xef\xbb\xbf)?version https://git-lfs",
        "it is a Git LFS pointer",
        "run `git lfs pull`, or use the address of the file itself",
    ),
    (
        rb"(?is)(\xef\xbb\xbf)?\s*(?><\?xml.*?>\s*)?(?><!--.*?-->\s*)*<(!doctype html|html|head|body)",
        "it is an HTML page",
        'use the address that downloads the file ("raw" or "resolve", not "blob"), and log in if the site asks',
    ),
)
_OTHER_FORMATS = (
    (_ZIP, "it is a zip archive or a PyTorch checkpoint", _UNPACK),
    *((pattern, "it is a compressed file or a tar archive", _UNPACK) for pattern in _ARCHIVE_FORMATS.values()),
    (rb"(?s).{4}TFL3", "it is a TFLite model", "convert it to ONNX with a `command` source"),
    (rb"(\xef\xbb\xbf)?(\s|#.*+)*+<\s*ir_version", "it is ONNX text", 'give it the suffix ".onnxtxt"'),
)


def archive_format(path: Path) -> str:
    """One of "zip", "gzip", "bzip2", "xz" and "tar", or nothing for a file that is no archive."""
    head = first_bytes(path, _HEAD_BYTES)
    return next((name for name, pattern in _ARCHIVE_FORMATS.items() if re.match(pattern, head)), "")


def describe_placeholder(path: Path) -> tuple[str, str] | None:
    """What the file is and how to fix it, if it is empty, a Git LFS pointer or an HTML page. Otherwise None."""
    return _recognise(path, _PLACEHOLDERS)


def describe_wrong_format(path: Path) -> tuple[str, str] | None:
    """Like `describe_placeholder`, but also for archives and other formats where a binary ONNX model is due."""
    return _recognise(path, (*_PLACEHOLDERS, *_OTHER_FORMATS))


def _recognise(path: Path, kinds: Iterable[tuple[bytes, str, str]]) -> tuple[str, str] | None:
    head = first_bytes(path, _HEAD_BYTES)
    return next(((what, fix) for pattern, what, fix in kinds if re.match(pattern, head)), None)
