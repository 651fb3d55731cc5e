import shutil

import pytest

from tests.backends.shipping import PROGRAMS, web_package


@pytest.fixture
def require(monkeypatch):
    def require(*backends):
        for backend in backends:
            if not shutil.which(PROGRAMS[backend]):
                pytest.skip(f"needs {PROGRAMS[backend]} on PATH: see .ci/install-converters")
            if backend == "web" and not web_package():
                pytest.skip("needs onnxruntime-web on NODE_PATH: see .ci/install-converters")
            if backend == "web":
                monkeypatch.setenv("NODE_PATH", str(web_package().parent))

    return require
