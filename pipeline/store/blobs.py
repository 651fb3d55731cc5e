"""Blobs: files that are named by the hash of their content."""

import re
from pathlib import Path

from pipeline.store.digest import SHA256

BLOB_SUFFIX = ".blob"
BLOB_NAME = re.compile(SHA256.pattern + re.escape(BLOB_SUFFIX))


def blob_name(sha256: str) -> str:
    """The name of a file that is stored by its content."""
    return sha256 + BLOB_SUFFIX


def keep_as_blob(path: Path, sha256: str, folder: Path | None = None) -> Path:
    """Name a file by its hash, in `folder` or else where it is."""
    return path.replace((folder or path.parent) / blob_name(sha256))
