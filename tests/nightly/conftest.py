import pytest

from tests.server import Server


@pytest.fixture
def origin():
    with Server() as server:
        yield server


@pytest.fixture(params=["folder", "s3"])
def location(request, tmp_path):
    """An empty place of each kind. The module must have `pytest_plugins = ["tests.s3"]`."""
    return request.getfixturevalue("s3").url if request.param == "s3" else str(tmp_path / "place")
