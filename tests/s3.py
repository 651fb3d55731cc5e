"""A real S3 server, SeaweedFS, on the loopback interface. Each pytest process that needs one starts its own."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import tempfile
import time
import uuid
from dataclasses import dataclass
from pathlib import Path

import pytest

WRITER = ("dummy-writer", "dummy-writer-secret")
READER = ("dummy-reader", "dummy-reader-secret")
UNLISTING = ("dummy-unlisting", "dummy-unlisting-secret")
"""May read and write, but not list."""
_BUCKET = "zoo"
_SERVICES = ("master", "volume", "filer", "s3")
_PORTS = [f"{service}.port{kind}" for service in _SERVICES for kind in ("", ".grpc")]
_STARTUP_SECONDS = 120


def aws_environment(endpoint, keys=WRITER):
    """Variables under which no library reads the user's own settings or looks for a metadata address."""
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ENDPOINT_URL_S3": endpoint,
        "AWS_ACCESS_KEY_ID": keys[0],
        "AWS_SECRET_ACCESS_KEY": keys[1],
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "BOTO_CONFIG": os.devnull,
        "FSSPEC_CONFIG_DIR": os.devnull,
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }


def use_endpoint(monkeypatch, endpoint, keys=WRITER):
    """Point this process, and those that it starts, at `endpoint` and nowhere else."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        monkeypatch.delenv(name)
    for name, value in aws_environment(endpoint, keys).items():
        monkeypatch.setenv(name, value)


@dataclass
class Prefix:
    """An empty place in a bucket. `files` is an s3fs client that may do anything."""

    endpoint: str
    path: str
    files: object

    @property
    def url(self):
        return f"s3://{self.path}"

    def names(self):
        return sorted(name.removeprefix(f"{self.path}/") for name in self.files.find(self.path))


@pytest.fixture(scope="session")
def s3_server():
    """The endpoint's address, and a client."""
    if not shutil.which("weed"):
        pytest.skip("no S3 server: SeaweedFS's `weed` is not on PATH (.ci/run installs it)")
    s3fs = pytest.importorskip("s3fs")
    # Not under pytest's own folder, whose path can be too long for a Unix socket.
    with tempfile.TemporaryDirectory() as folder, _seaweed(Path(folder)) as (process, endpoint):
        with pytest.MonkeyPatch.context() as patch:
            use_endpoint(patch, endpoint)
            once = {"retries": {"total_max_attempts": 1}}
            access = {"endpoint_url": endpoint, "key": WRITER[0], "secret": WRITER[1]}
            files = s3fs.S3FileSystem(use_listings_cache=False, skip_instance_cache=True, config_kwargs=once, **access)
            _await_writable(files, process, Path(folder, "log"))
        yield endpoint, files


@pytest.fixture
def s3(s3_server, monkeypatch):
    endpoint, files = s3_server
    use_endpoint(monkeypatch, endpoint)
    return Prefix(endpoint, f"{_BUCKET}/{uuid.uuid4().hex}", files)


@contextlib.contextmanager
def _seaweed(folder):
    identities = [
        {"name": key, "credentials": [{"accessKey": key, "secretKey": secret}], "actions": actions}
        for (key, secret), actions in (
            (WRITER, ["Admin", "Read", "List", "Write"]),
            (READER, ["Read", "List"]),
            (UNLISTING, ["Read", "Write"]),
        )
    ]
    (folder / "s3.json").write_text(json.dumps({"identities": identities}))
    ports = dict(zip(_PORTS, _free_ports(len(_PORTS)), strict=True))
    flags = ports | {
        "dir": folder,
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "master.telemetry": "false",
        "master.peers": "none",  # no election to wait for
        "master.volumeSizeLimitMB": 512,
        "volume.max": 32,
        "volume.minFreeSpace": 0,
        "filer.localSocket": folder / "filer.sock",
        "s3": "true",
        "s3.config": folder / "s3.json",
        "s3.localSocket": folder / "s3.sock",
        "s3.port.iceberg": 0,
    }
    command = ["weed", f"-logdir={folder}", "server", *(f"-{name}={value}" for name, value in flags.items())]
    environment = {"PATH": os.environ["PATH"], "HOME": str(folder), "AWS_EC2_METADATA_DISABLED": "true"}
    with open(folder / "log", "wb") as log:
        process = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log)
    try:
        yield process, f"http://127.0.0.1:{ports['s3.port']}"
    finally:
        process.kill()
        process.wait()
        for service in _SERVICES:  # no flag moves these
            Path(f"/tmp/seaweedfs-{service}-grpc-{ports[f'{service}.port.grpc']}.sock").unlink(missing_ok=True)


def _free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def _await_writable(files, process, log):
    deadline = time.monotonic() + _STARTUP_SECONDS
    while True:
        try:
            with contextlib.suppress(FileExistsError):
                files.mkdir(_BUCKET)
            # The first write makes a volume. SeaweedFS then holds back every other until it is 15 s old.
            for _ in range(2):
                files.pipe_file(f"{_BUCKET}/ready", bytes(100_000))
            return
        except Exception as error:
            if process.poll() is not None or time.monotonic() > deadline:
                pytest.fail(f"SeaweedFS did not start: {error}\n{log.read_text()[-3000:]}")
            time.sleep(0.2)
