import compileall
import os
import signal

import pytest
from hypothesis import HealthCheck, settings

import pipeline  # noqa: F401 (switches telemetry off before any runtime loads)
from tests.forking import Servers
from tests.helpers import REPOSITORY, python_path
from tests.s3 import s3, s3_server  # noqa: F401 (fixtures)
from tests.server import Server
from tests.zoo import Zoo

for variable in ("ZOOMAKE_CACHE", "ZOOMAKE_CLUSTER", "ZOOMAKE_OFFLINE", "ZOOMAKE_TIMEOUT"):
    os.environ.pop(variable, None)
os.environ.pop("HF_HUB_OFFLINE", None)
os.environ["HF_TOKEN_PATH"] = os.devnull  # or the tests would send the developer's own token
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"  # or botocore asks the network for credentials
os.environ["OPENBLAS_THREAD_TIMEOUT"] = "18"  # as a worker sets it, so that its children can be forked too
os.environ["PYTHONPATH"] = python_path(None)  # the environment may have another checkout installed
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it, and so would the builds
Zoo.servers = Servers()

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="run the slow tests too")


def pytest_configure(config):
    # Under PYTHONDONTWRITEBYTECODE, every process would compile the package anew.
    if not hasattr(config, "workerinput"):
        compileall.compile_dir(REPOSITORY / "pipeline", quiet=2)


@pytest.hookimpl(tryfirst=True)  # ahead of the selection by -m
def pytest_collection_modifyitems(config, items):
    for item in items:
        if "s3_server" in item.fixturenames:
            item.add_marker("slow")
    if not config.getoption("--all") and not config.getoption("markexpr"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


@pytest.fixture(autouse=True)
def _real_processes(request, monkeypatch):
    if request.node.get_closest_marker("real_processes"):
        monkeypatch.setattr(Zoo, "servers", None)


@pytest.fixture
def zoo(tmp_path):
    return Zoo(tmp_path / "zoo")


@pytest.fixture
def server():
    with Server() as running:
        yield running


@pytest.fixture(params=["folder", pytest.param("s3", marks=pytest.mark.slow)])
def location(request, tmp_path):
    """An empty place of each kind."""
    return request.getfixturevalue("s3").url if request.param == "s3" else str(tmp_path / "place")
