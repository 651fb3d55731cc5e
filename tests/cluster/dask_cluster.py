"""A real Dask scheduler and worker processes on the loopback interface, each in a folder of its own."""

import json
import os
import subprocess
import sys

from distributed import Client

from tests.helpers import python_path, wait_until


class DaskCluster:
    def __init__(self, folder):
        self._folder = folder
        self.processes = {}
        self._start("scheduler", "scheduler", "--port", "0", "--scheduler-file", "address.json", "--no-dashboard")
        self.address = self._read_address(folder / "scheduler/address.json")

    def add_workers(self, *names, path=""):
        for name in names:
            options = ["--name", name, "--nthreads", "1", "--no-nanny", "--no-dashboard", "--local-directory", "."]
            self._start(name, "worker", self.address, *options, path=path)
        self.wait_for_workers()

    def wait_for_workers(self):
        with Client(self.address, set_as_default=False) as client:
            wait_until(lambda: len(client.nthreads()) == len(self.processes) - 1)

    def kill(self, name):
        process = self.processes.pop(name)
        process.kill()
        process.wait()

    def close(self):
        for name in list(self.processes):
            self.kill(name)

    def _start(self, name, *arguments, path=""):
        home = self._folder / name
        home.mkdir(exist_ok=True)
        loopback = ["--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0"]
        command = [sys.executable, "-m", "dask", *arguments, *loopback]
        environment = os.environ | {"PYTHONPATH": python_path(path), "WORKER_NAME": name}
        if name == "second":
            environment["ZOOMAKE_CACHE"] = "off"  # a worker must deliver to the build's cache all the same
        with open(home / "log", "wb") as log:
            self.processes[name] = subprocess.Popen(command, cwd=home, env=environment, stdout=log, stderr=log)

    def _read_address(self, file):
        wait_until(lambda: file.exists() and file.read_text().endswith("}"), self.processes["scheduler"])
        return json.loads(file.read_text())["address"]
