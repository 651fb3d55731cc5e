"""Programs behind a version manager. The managers here are stand-ins with the real ones' layouts."""

import os
import shutil
import subprocess

import pytest

from pipeline.engine.code import version_of
from pipeline.util.installed import find_program


def script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


@pytest.fixture
def shims(tmp_path, monkeypatch):
    (tmp_path / "shims").mkdir()
    monkeypatch.setenv("PATH", os.pathsep.join([str(tmp_path / "shims"), str(tmp_path / "bin"), os.environ["PATH"]]))
    monkeypatch.chdir(tmp_path)
    return tmp_path / "shims"


@pytest.mark.parametrize("manager", ["pyenv", "asdf", "mise", "volta"])
def test_the_program_and_its_key_are_those_that_the_manager_chooses_here(tmp_path, shims, manager):
    root = "$PYENV_ROOT" if manager == "pyenv" else tmp_path
    own = script(tmp_path / "bin" / manager, f'test "$1" = which && echo "{root}/versions/$(cat .version)/bin/$2"')
    if manager == "pyenv":
        script(shims / "tool", f'export PYENV_ROOT="{tmp_path}"\nexec "{own}" exec "$program" "$@"')
    elif manager == "asdf":
        script(shims / "tool", 'exec asdf exec "tool" "$@"')
    else:
        (shims / "tool").symlink_to(own if manager == "mise" else script(own.with_name("volta-shim"), "exit 1"))
    keys = set()
    for version in "12":
        real = script(tmp_path / "versions" / version / "bin/tool", f"echo {version}")
        (tmp_path / ".version").write_text(version)
        assert find_program("tool") == real
        keys.add(version_of("program:tool"))
    assert len(keys) == 2
    (tmp_path / ".version").write_text("absent")
    assert find_program("tool") == shims / "tool"


def test_a_file_that_serves_many_commands_is_started_under_the_name_of_its_link(tmp_path, shims):
    (shims / "tool").symlink_to(script(tmp_path / "dispatcher", 'basename "$0"'))
    assert subprocess.check_output([find_program("tool")]) == b"tool\n"


@pytest.mark.skipif(not shutil.which("node"), reason="needs node on PATH")
def test_node_has_its_own_key_behind_any_wrapper(shims, monkeypatch):
    monkeypatch.setenv("ZOOMAKE_TOOLS", str(shims / "no tools"))
    real, key = find_program("node"), version_of("program:node")
    script(shims / "node", f'exec "{real}" "$@"')
    assert version_of("program:node") == key
