"""Environments, installed by the real installer from a channel of one small package on the loopback interface."""

import io
import json
import os
import resource
import subprocess
import sys
import tarfile
import time
from dataclasses import replace
from functools import partial

import pytest

from pipeline.errors import BuildError
from pipeline.runtimes import programs, tools
from pipeline.runtimes.environment import LOG, Environment
from pipeline.runtimes.installer import install
from pipeline.runtimes.session import Session
from pipeline.util.process import ChildDied, ChildTimedOut
from tests.cli.commands import refusal
from tests.helpers import sha256
from tests.server import Reply

TOOL = Environment("tool", ("chip",), conda=("tool ==1.0",), programs=("tool",), variables={"TOOL_REPORTS": "no"})
PACKAGE = "/conda-forge/noarch/tool-1.0-0.tar.bz2"
INSTALLS = f"from pipeline.runtimes.installer import *; print(install({TOOL!r}))"
pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="its programs are shell scripts")


def package():
    """It has a program, a Python with no libraries, and 100 kB of padding."""
    files = {
        "bin/tool": b"#!/bin/sh\necho converted\n",
        "bin/python": f'#!/bin/sh\nexec "{sys.executable}" -S "$@"\n'.encode(),
        "share/padding": bytes(100_000),
    }
    paths = [
        {"_path": name, "path_type": "hardlink", "sha256": sha256(data), "size_in_bytes": len(data)}
        for name, data in files.items()
    ]
    index = {"name": "tool", "version": "1.0", "build": "0", "build_number": 0, "depends": [], "subdir": "noarch"}
    files["info/index.json"] = json.dumps(index).encode()
    files["info/paths.json"] = json.dumps({"paths": paths, "paths_version": 1}).encode()
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:bz2") as archive:
        for name, data in files.items():
            entry = tarfile.TarInfo(name)
            entry.size, entry.mode = len(data), 0o755
            archive.addfile(entry, io.BytesIO(data))
    return packed.getvalue(), index | {"sha256": sha256(packed.getvalue()), "size": packed.tell()}


@pytest.fixture
def channel(server, tmp_path, monkeypatch):
    data, record = package()
    server.serve("/conda-forge/noarch/repodata.json", json.dumps({"packages": {PACKAGE[20:]: record}}).encode())
    server.serve(PACKAGE, data)
    monkeypatch.setenv("CONDA_CHANNEL_ALIAS", server.address)
    monkeypatch.setenv("ZOOMAKE_TOOLS", str(tmp_path / "my tools"))
    monkeypatch.setitem(tools.ENVIRONMENTS, "tool", TOOL)
    return server


def installing(**options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-c", INSTALLS], **pipes, **options)


def test_a_program_is_found_once_it_is_installed_and_before_one_on_path(channel, tmp_path, monkeypatch):
    other = tmp_path / "tool"
    other.touch(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    assert (tools.find_program("tool"), tools.environment_version("tool")) == (other, "")
    with pytest.raises(BuildError, match="run `zoomake install chip`"):
        TOOL.require()
    assert [install(TOOL), install(TOOL), install(TOOL, force=True)] == [True, False, True]
    assert programs.run(tools.find_program("tool"), [], tmp_path) == (0, ["| converted"])
    assert tools.program_version("tool", None) == tools.environment_version("tool") == TOOL.version
    assert not replace(TOOL, pip="more==1").is_installed


def test_a_folder_that_was_moved_is_not_installed(channel, tmp_path, monkeypatch):
    install(TOOL)
    monkeypatch.setenv("ZOOMAKE_TOOLS", str(TOOL.folder.parent.rename(tmp_path / "elsewhere")))
    assert TOOL.folder.is_dir() and not TOOL.is_installed


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"conda": ("tool ==2.0",)}, "tool ==2.0"),
        ({"pip": "more==1"}, "pip exited with status 1"),
        ({"imports": ("numpy",)}, "`import numpy` exited with status 1"),
        ({"programs": ("other",)}, "has no other"),
    ],
)
def test_a_failure_at_any_stage_leaves_nothing(channel, change, cause):
    broken = replace(TOOL, **change)
    with pytest.raises(BuildError, match=cause):
        install(broken)
    assert not broken.folder.exists()


@pytest.mark.slow
def test_a_full_disk_leaves_nothing(channel):
    process = installing(preexec_fn=partial(resource.setrlimit, resource.RLIMIT_FSIZE, (50_000, 50_000)))
    assert "could not be installed" in process.communicate()[1] and not TOOL.folder.exists()
    assert install(TOOL) and (TOOL.folder / "share/padding").stat().st_size == 100_000


def test_a_killed_install_counts_as_none_and_its_remains_go(channel):
    channel.serve(PACKAGE, Reply(package()[0], stall=10), package()[0])
    with installing() as process:
        while not channel.seen(PACKAGE) and process.poll() is None:
            time.sleep(0.01)
        process.kill()
        process.communicate()  # the installer holds the pipes, so this shows that it ended too
    TOOL.folder.mkdir(exist_ok=True)
    (TOOL.folder / "half").touch()
    assert not TOOL.is_installed
    assert install(TOOL) and not (TOOL.folder / "half").exists()


def test_of_two_at_once_one_does_the_work(channel):
    assert sorted(process.communicate()[0] for process in [installing(), installing()]) == ["False\n", "True\n"]
    assert TOOL.is_installed


@pytest.mark.slow
def test_a_function_runs_apart_from_our_libraries_and_with_no_telemetry(channel, tmp_path, monkeypatch):
    install(TOOL)
    monkeypatch.setenv("DO_NOT_TRACK", "0")
    call = partial(TOOL.call, folder=tmp_path)
    assert call(os.getcwd) == str(tmp_path)
    assert [call(os.getenv, name) for name in ("DO_NOT_TRACK", "TOOL_REPORTS", "PYTHONPATH")] == ["1", "no", None]
    assert call(eval, "__import__('importlib.util').util.find_spec('numpy')") is None
    assert call(os.write, 2, b"said") == 4 and (tmp_path / LOG).read_text() == "said"
    with pytest.raises(ChildDied, match="status 3"):
        call(os._exit, 3)
    with pytest.raises(ChildTimedOut):
        call(time.sleep, 600, timeout=0.5)


def test_a_session_keeps_its_model_in_the_environment(channel):
    install(TOOL)
    model = "type('M', (), {'name': __import__('os').getenv('TOOL_REPORTS'), 'close': int})"
    with Session(partial(eval, model), TOOL.runtime()) as session:
        session.call(setattr, "runs", 2)
        assert (session.name, session.call(getattr, "runs")) == ("no", 2)


def test_every_package_is_pinned():
    for environment in tools.ENVIRONMENTS.values():
        assert all("==" in each for each in environment.pip.split()) and all("@" in each for each in environment.npm)


def test_the_command_knows_its_names_and_heeds_offline(zoo, tmp_path):
    variables = {"ZOOMAKE_TOOLS": str(tmp_path / "tools"), "ZOOMAKE_OFFLINE": "1"}
    assert 'did you mean "ncnn"' in refusal(zoo, "install", "export", "nccn", env=variables)
    assert "ZOOMAKE_OFFLINE forbids" in refusal(zoo, "install", "LiteRT", env=variables)
    assert "needs no environment" in zoo.zoomake("install", "onnxruntime", env=variables).stdout
    assert not (tmp_path / "tools").exists()


def test_a_licence_is_named_before_anything_is_installed(channel, monkeypatch, capfd):
    from pipeline.cli import install as command
    from pipeline.cli import main

    monkeypatch.setitem(tools.ENVIRONMENTS, "tool", replace(TOOL, licence="for its maker's chips only"))
    monkeypatch.setattr(command, "_NAMES", ["chip"])
    assert main(["install", "chip"]) == 0
    said = capfd.readouterr().err
    assert said.index("for its maker's chips only") < said.index("installing") and TOOL.is_installed
