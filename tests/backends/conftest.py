import pytest

from pipeline.runtimes.tools import find_program
from tests.backends.shipping import PROGRAMS, web_package


@pytest.fixture
def require(monkeypatch):
    def require(*backends):
        for backend in backends:
            if not find_program(PROGRAMS[backend]):
                pytest.skip(f"needs `zoomake install {backend}`")
            if backend == "web" and not web_package():
                pytest.skip("needs `zoomake install web`")
            if backend == "web":
                monkeypatch.setenv("NODE_PATH", str(web_package().parent))

    return require
