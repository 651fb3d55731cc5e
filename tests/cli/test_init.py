"""`zoomake init`, from the checkout and from a package that is installed elsewhere."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from pipeline.cli import main
from tests.cli.commands import reported, snapshot
from tests.helpers import REPOSITORY

EXTRAS = ("cv2", "opencv", "openvino", "tensorrt", "onnxslim", "fsspec", "s3fs", "dask", "distributed")
NEEDS_EXTRAS = """
[models.extra]
source = { path = "samples/detector.onnxtxt" }
targets.openvino = {}
targets.onnx.steps = ["slim"]
"""


@pytest.mark.parametrize("name", ["pipeline.py", "pipeline/__init__.py"])
def test_it_names_a_module_that_hides_the_package(tmp_path, monkeypatch, capsys, name):
    monkeypatch.chdir(tmp_path)
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).touch()
    assert main(["init"]) == 0
    assert f"{name} hides zoomake's package" in capsys.readouterr().err


def test_it_overwrites_nothing(zoo):
    zoo.write("dodo.py", "def task_mine(): ...\n")
    zoo.write(".gitignore", "mine\n")
    zoo.write("samples/ssd.onnxtxt", "mine")
    before = snapshot(zoo.root)
    run = zoo.zoomake("init")
    after = snapshot(zoo.root)
    assert all(after[path] == before[path] for path in before if path.is_file())
    assert "from pipeline.tasks import *" in run.stderr
    assert reported(zoo, "init")["created"] == []
    assert snapshot(zoo.root) == after


def test_a_manifest_of_ones_own_gets_a_dodo_and_no_samples(zoo):
    (zoo.root / "dodo.py").unlink()
    zoo.manifest("# mine\n")
    assert reported(zoo, "init")["created"] == ["dodo.py", ".gitignore"]
    assert (zoo.root / "models.toml").read_text() == "# mine\n"


def call(*command, cwd, check=True):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment["ZOOMAKE_OFFLINE"] = "1"
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)
    assert "Traceback" not in done.stderr and (done.returncode == 0) == check, done.stdout + done.stderr
    return done.stdout + done.stderr


def environment_without_extras(folder):
    """A new environment that borrows the running one's libraries, but neither the extras nor zoomake."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if not entry.name.lower().startswith((*EXTRAS, "zoomake", "pipeline")) and entry.suffix != ".pth":
            (packages / entry.name).symlink_to(entry)
    return folder / "bin"


@pytest.mark.skipif(sys.platform == "win32" or not shutil.which("git"), reason="needs links and git")
@pytest.mark.parametrize("origin", ["wheel", "git"])
@pytest.mark.slow
def test_installed_with_no_extras_the_samples_build_offline(tmp_path, origin):
    clone, zoo = tmp_path / "clone", tmp_path / "zoo"
    shutil.copytree(REPOSITORY / "pipeline", clone / "pipeline", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(REPOSITORY / name, clone)
    if origin == "wheel":
        call(sys.executable, "-m", "build", "--wheel", "--no-isolation", cwd=clone)
        (package,) = clone.glob("dist/*.whl")
    else:
        git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=false"]
        for words in (["init"], ["add", "."], ["commit", "-m", "all"]):
            call(*git, *words, cwd=clone)
        package = f"git+{clone.as_uri()}"
    programs = environment_without_extras(tmp_path / "venv")
    python = programs / "python"
    pip = next(Path(venv.__file__).parent.parent.glob("ensurepip/_bundled/pip-*.whl"), None)
    installer = [python, pip / "pip"] if pip else [python, "-m", "pip"]
    call(*installer, "install", "--no-index", "--no-deps", "--no-build-isolation", package, cwd=tmp_path)
    shutil.rmtree(clone)
    zoo.mkdir()
    assert str(tmp_path / "venv") in call(python, "-c", "import pipeline; print(pipeline.__file__)", cwd=zoo)

    call(programs / "zoomake", "init", cwd=zoo)
    call(python, "-m", "doit", cwd=zoo)
    checks = [json.loads(path.read_text()) for path in zoo.glob("dist/*/*/checks.json")]
    assert len(checks) == 6
    assert {each["equivalence"]["verdict"] for each in checks} == {"identical", "close"}
    assert '\\"opencv\\" extra' in (zoo / "dist/speech/opencv/checks.json").read_text()
    assert "slim" in call(programs / "zoomake", "steps", cwd=zoo)

    with open(zoo / "models.toml", "a") as manifest:
        manifest.write(NEEDS_EXTRAS)
    output = call(python, "-m", "doit", "--continue", cwd=zoo, check=False)
    assert 'needs the "openvino" extra' in output
    assert 'needs the "slim" extra' in output
