"""Recognising the files that commonly arrive in a model's place."""

import re
from pathlib import Path

_UNPACK = "unpack it, or give its `url` and name the model inside with `member`"
_KNOWN = (
    (rb"\Z", "it is empty", "download or export it again"),
    (
        rb"(\xef\xbb\xbf)?version https://git-lfs",
        "it is a Git LFS pointer",
        "run `git lfs pull`, or use the address of the file itself",
    ),
    (
        rb"(?is)(\xef\xbb\xbf)?\s*(<\?xml.*?>\s*)?(<!--.*?-->\s*)*<(!doctype html|html|head|body)",
        "it is an HTML page",
        'use the address that downloads the file ("raw" or "resolve", not "blob"), and log in if the site asks',
    ),
    (rb"PK\x03\x04", "it is a zip archive or a PyTorch checkpoint", _UNPACK),
    (rb"(?s)\x1f\x8b|BZh\d|\xfd7zXZ|.{257}ustar", "it is a compressed file or a tar archive", _UNPACK),
    (rb"(?s).{4}TFL3", "it is a TFLite model", "convert it to ONNX with a `command` source"),
    (rb"\s*<\s*ir_version", "it is ONNX text", 'give it the suffix ".onnxtxt"'),
)


def describe_impostor(path: Path) -> tuple[str, str] | None:
    """What the file is and what to do about it, if its first bytes tell."""
    with open(path, "rb") as file:
        head = file.read(2048)
    return next(((what, fix) for pattern, what, fix in _KNOWN if re.match(pattern, head)), None)
