import os

import pytest
from hypothesis import HealthCheck, settings

import pipeline  # noqa: F401 (switches telemetry off before any runtime loads)
from tests.s3 import s3, s3_server  # noqa: F401 (fixtures)
from tests.server import Server
from tests.zoo import Zoo

for variable in ("ZOOMAKE_CACHE", "ZOOMAKE_CLUSTER", "ZOOMAKE_OFFLINE", "ZOOMAKE_TIMEOUT"):
    os.environ.pop(variable, None)

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture
def zoo(tmp_path):
    return Zoo(tmp_path / "zoo")


@pytest.fixture
def server():
    with Server() as running:
        yield running


@pytest.fixture(params=["folder", "s3"])
def location(request, tmp_path):
    """An empty place of each kind."""
    return request.getfixturevalue("s3").url if request.param == "s3" else str(tmp_path / "place")
