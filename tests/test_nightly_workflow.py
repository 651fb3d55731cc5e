"""The nightly workflow: linted, and played on empty runners with its own shell steps."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import yaml

from tests.helpers import REPOSITORY, wait_until
from tests.keys import write_keys
from tests.small_zoos import BREAK_SECOND, PAIR, checkout, write_pair

WORKFLOW = REPOSITORY / ".github/workflows/nightly.yml"


@dataclass
class Night:
    failed: list
    summary: str
    upload: Path
    statuses: dict


def play(zoo, name, time_is_up=None, settings=None):
    """Run the job as GitHub would. Folders beside the zoo stand for its cache and its uploads.

    A step with a time limit is interrupted once the file `time_is_up` appears. `settings` has the repository's
    variables and secrets.
    """
    workflow, runner = yaml.safe_load(WORKFLOW.read_text()), checkout(zoo, name)
    saved, upload, summary = (zoo.root.with_name(place) for place in ("saved", f"{name}.upload", f"{name}.md"))
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    env = os.environ | workflow["env"] | {"PATH": path, "PYTHONPATH": str(REPOSITORY), "GITHUB_STEP_SUMMARY": summary}
    failed = []
    for step in workflow["jobs"]["build"]["steps"]:
        assert step.get("if") in (None, "${{ !cancelled() }}") and "continue-on-error" not in step
        if step.get("id") == "install" or (failed and "if" not in step):
            continue
        action, folder = step.get("uses", "").partition("@")[0], runner.root / step.get("with", {}).get("path", "")
        if "run" in step:
            own = {key: (settings or {}).get(value.strip("${ }"), "") for key, value in step.get("env", {}).items()}
            process = subprocess.Popen(["bash", "-eo", "pipefail", "-c", step["run"]], cwd=runner.root, env=env | own)
            if time_is_up and "timeout-minutes" in step:
                wait_until((runner.root / time_is_up).exists, process)
                process.send_signal(signal.SIGINT)
            if process.wait():
                failed.append(step["name"])
        elif action == "actions/cache/restore" and saved.exists():
            shutil.move(saved, folder)
        elif action in ("actions/cache/save", "actions/upload-artifact"):
            shutil.copytree(folder, saved if "cache" in action else upload)
    statuses = {row["name"]: row["status"] for row in runner.json("build/last-run.json")["tasks"]}
    return Night(failed, summary.read_text(), upload, statuses)


def test_actionlint_passes():
    if not shutil.which("actionlint"):
        pytest.skip("`actionlint` is not on PATH (.ci/run installs it)")
    linted = subprocess.run(["actionlint", WORKFLOW], capture_output=True, text=True)
    assert linted.returncode == 0, linted.stdout + linted.stderr


def test_no_action_runs_on_node_20():
    first_on_node_24 = {"checkout": 5, "setup-python": 6, "cache/restore": 5, "cache/save": 5, "upload-artifact": 6}
    used = re.findall(r"uses: actions/(\S+)@v(\d+)", WORKFLOW.read_text())
    assert {name for name, version in used if int(version) >= first_on_node_24[name]} == set(first_on_node_24)


@pytest.mark.slow
def test_a_night_that_runs_out_of_time_saves_its_cache(zoo):
    job = yaml.safe_load(WORKFLOW.read_text())["jobs"]["build"]
    assert sum(step.get("timeout-minutes", 0) for step in job["steps"]) <= job["timeout-minutes"] - 20
    endless = ["python", "-c", "import time; open('started', 'w'); time.sleep(60)", "{output}"]
    write_pair(zoo).manifest(f"{PAIR}[models.third]\nsource.command = {json.dumps(endless)}")
    assert play(zoo, "monday", time_is_up="started").failed == ["Build"]
    zoo.manifest(PAIR)
    assert set(play(zoo, "tuesday").statuses.values()) == {"restored"}


@pytest.mark.slow
def test_a_release_is_signed_with_a_secret(zoo, tmp_path):
    private, public = write_keys(tmp_path / "key")
    settings = {"vars.RELEASES": str(tmp_path / "release"), "secrets.SIGNING_KEY": private.read_text()}
    assert play(write_pair(zoo), "monday", settings=settings).failed == []
    assert "signed with" in zoo.zoomake("pull", tmp_path / "release", "first:onnx", "served", "--key", public).stdout


@pytest.mark.slow
def test_one_broken_model_fails_the_job_and_costs_no_other(zoo):
    first = play(write_pair(zoo), "monday")
    assert first.failed == [] and "2 added" in first.summary
    zoo.edit(*BREAK_SECOND)
    zoo.edit("models.toml", '"absent" }]', '"absent" }]\n[models.third]\nsource = { path = "second.onnx" }')
    second = play(zoo, "tuesday")
    assert second.failed == ["Build"]
    assert "1 failed, 1 added; 1 unchanged." in second.summary
    assert "**second/onnx**" in second.summary and '"absent"' in second.summary
    index = json.loads((second.upload / "index.json").read_text())
    assert [entry["model"] for entry in index["artifacts"]] == ["first", "third"]
    assert subprocess.run(["sha256sum", "-c", "SHA256SUMS"], cwd=second.upload).returncode == 0
    assert second.statuses["step:first:1-rename"] == "restored"
    assert "ran" not in play(zoo, "wednesday").statuses.values()  # the failed night saved its cache too
