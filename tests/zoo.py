"""A zoo in a temporary folder, built by the real doit."""

import json
import os
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

import onnx

from tests.helpers import python_path

DODO = "from pipeline.tasks import *\n"


@dataclass
class Run:
    returncode: int
    stdout: str
    stderr: str
    tasks: dict
    """The rows of last-run.json by name."""

    @property
    def output(self):
        return self.stdout + self.stderr

    def with_status(self, status, kind=None):
        return [name for name, row in self.tasks.items() if row["status"] == status and kind in (None, row["kind"])]

    @property
    def did_nothing(self):
        return bool(self.tasks) and len(self.with_status("fresh")) == len(self.tasks)

    @property
    def imported(self):
        """The modules that any process imported, in a run with PYTHONPROFILEIMPORTTIME."""
        return {line.rpartition("|")[2].strip() for line in self.stderr.splitlines()}


class Zoo:
    servers = None
    """The `forking.Servers` that builds are forked from. Without them each build is a new interpreter."""

    def __init__(self, root):
        self.root = Path(root)
        self.write("dodo.py", DODO)

    def write(self, name, content):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else textwrap.dedent(content).encode())
        return path

    def manifest(self, text):
        return self.write("models.toml", text)

    def save(self, name, model):
        return self.write(name, model.SerializeToString())

    def edit(self, name, old, new):
        text = (self.root / name).read_text()
        assert old in text
        self.write(name, text.replace(old, new).encode())

    def json(self, name):
        return json.loads((self.root / name).read_bytes())

    def model(self, name):
        return onnx.load(self.root / name)

    def sums(self):
        return (self.root / "dist/SHA256SUMS").read_text()

    def start(self, *arguments, env=None, module="doit", fork=False, **options):
        """A new interpreter, unless `fork` is set and nothing in `env` or `options` calls for one."""
        environment = os.environ | (env or {})
        environment["PYTHONPATH"] = python_path((env or {}).get("PYTHONPATH"))
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        command = [sys.executable, "-m", module, *map(str, arguments)]
        fork = fork and not options and "ZOOMAKE_TIMEOUT" not in environment
        launch = self.servers.fork if fork and self.servers and self.servers.can_fork(environment) else subprocess.Popen
        return launch(command, cwd=self.root, env=environment, **pipes | options)

    def finish(self, process, check=True):
        """With `check` the run must succeed, and with `check=False` it may fail. It never shows a traceback."""
        try:
            stdout, stderr = process.communicate(timeout=600)
        finally:
            process.kill()
        assert "Traceback" not in stdout + stderr, stdout + stderr
        assert process.returncode == 0 or not check, stdout + stderr
        rows = self.json("build/last-run.json")["tasks"] if (self.root / "build/last-run.json").exists() else []
        return Run(process.returncode, stdout, stderr, {row["name"]: row for row in rows})

    def doit(self, *arguments, check=True, **options):
        return self.finish(self.start(*arguments, fork=True, **options), check)

    def zoomake(self, *arguments, check=True, **options):
        return self.finish(self.start(*arguments, module="pipeline.cli", fork=True, **options), check)

    def fails(self, *arguments, **options):
        run = self.doit(*arguments, check=False, **options)
        assert run.returncode != 0, run.output
        return run
