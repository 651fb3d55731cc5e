import os

import pytest

from tests.server import Server


@pytest.fixture(autouse=True)
def quick_and_local(monkeypatch):
    for variable in list(os.environ):
        if variable.lower().endswith("_proxy") or variable.startswith(("HF_", "ZOOMAKE_DOWNLOAD_", "ZOOMAKE_MAX_")):
            monkeypatch.delenv(variable)
    monkeypatch.setenv("ZOOMAKE_DOWNLOAD_BACKOFF", "0")
    monkeypatch.setenv("HF_TOKEN_PATH", os.devnull)
    monkeypatch.setenv("NETRC", os.devnull)


@pytest.fixture
def other():
    """A second origin."""
    with Server() as running:
        yield running
