"""A real Triton server on the loopback interface, and models whose declared outputs would mislead it."""

import shutil
import socket
import subprocess
import time
from contextlib import contextmanager, suppress

import numpy as np
import pytest
import requests

from tests.models import parse

MISLEADING = {
    "vague": "(float[n, 8] x) => (float[n, width] y) { y = Relu(x) }",
    "stale": "(float[n, 8] x) => (float[n, 5] y) { y = Relu(x) }",
    "contrib": "(float[n, 8] x) => (float[n, width] y) { y = com.microsoft.Gelu(x) }",
    "view": """(float[n, 8] x) => (float[n, a, b] y) <int64[2] k = {2, 4}> {
        s = Shape<end = 1>(x)  c = Concat<axis = 0>(s, k)  y = Reshape(x, c) }""",
}
_START_SECONDS = 300


def misleading(name):
    return parse(f"g {MISLEADING[name]}", domains=["com.microsoft"])


def deploy(lines, folder, repository):
    """Run the deploy lines, up to the server's own."""
    *commands, server = lines.replace("/models", str(repository)).splitlines()
    subprocess.run(["sh", "-ec", "\n".join(commands)], cwd=folder, check=True)
    assert server == f"tritonserver --model-repository={repository}"


class Triton:
    def __init__(self, port):
        self.url = f"http://127.0.0.1:{port}/v2"
        self.http = requests.Session()
        self.http.trust_env = False

    def get(self, path):
        return self.http.get(f"{self.url}/{path}", timeout=60)

    def infer(self, model, x):
        """The outputs by name, for a model with the one input "x"."""
        tensor = {"name": "x", "datatype": "FP32", "shape": x.shape, "data": x.ravel().tolist()}
        answer = self.http.post(f"{self.url}/models/{model}/infer", json={"inputs": [tensor]}, timeout=60).json()
        if "error" in answer:
            raise ValueError(answer["error"])
        return {each["name"]: np.reshape(each["data"], each["shape"]) for each in answer["outputs"]}


@contextmanager
def serving(repository, log):
    """With its default options, the server stops if any model fails to load."""
    if not (program := shutil.which("tritonserver")):
        pytest.skip("tritonserver is not on PATH; .ci/install-triton installs it")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = ["--http-address=127.0.0.1", f"--http-port={port}", "--allow-grpc=false", "--allow-metrics=false"]
    with log.open("wb") as output:
        process = subprocess.Popen(
            [program, f"--model-repository={repository}", *options], stdout=output, stderr=output
        )
    triton, deadline = Triton(port), time.monotonic() + _START_SECONDS
    try:
        while process.poll() is None and time.monotonic() < deadline:
            with suppress(requests.ConnectionError):
                if triton.get("health/ready").ok:
                    break
            time.sleep(0.2)
        else:
            pytest.fail(f"Triton did not start:\n{log.read_text()}")
        yield triton
    finally:
        triton.http.close()
        process.terminate()
        process.wait()
