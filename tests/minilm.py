"""Where the tests find all-MiniLM-L6-v2."""

import os
from pathlib import Path

import pytest
import tomli

from pipeline.store.digest import blob_name
from tests.helpers import REPOSITORY


def minilm_path():
    """The file that ZOOMAKE_MINILM names, or else the download that a build of this repository left."""
    if named := os.environ.get("ZOOMAKE_MINILM"):
        return Path(named).resolve()
    manifest = tomli.loads((REPOSITORY / "models.toml").read_text())
    download = REPOSITORY / "build" / "minilm" / blob_name(manifest["models"]["minilm"]["source"]["sha256"])
    if not download.exists():
        pytest.skip("needs MiniLM: run ./doit first, or name the file in ZOOMAKE_MINILM")
    return download
