"""The manual's examples, run as a reader would: top to bottom, in a zoo from `zoomake init`."""

import os
import re
import subprocess
import sys

import pytest
import tomli
import tomlkit

from tests.helpers import REPOSITORY
from tests.pages import PAGES, blocks_of

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def shell(zoo, script, environment):
    """Returns the environment as the script left it."""
    done = subprocess.run(
        ["bash", "-ec", f"{{\n{script}}} >&2; env -0"], cwd=zoo.root, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0 and "Traceback" not in done.stderr, script + done.stderr
    return dict(entry.split("=", 1) for entry in done.stdout.split("\0") if entry)


def try_manifest(zoo, block):
    """Build it if its sources are at hand. Any other must at least be accepted."""
    document = tomli.loads(block.text)
    for model in document["models"].values() if block.is_fragment else ():
        model.setdefault("source", {"path": "elsewhere.onnx"})
    before = (zoo.root / "models.toml").read_bytes()
    zoo.manifest(tomlkit.dumps(document) if block.is_fragment else block.text)
    if all((zoo.root / model.get("source", {}).get("path", "")).is_file() for model in document["models"].values()):
        assert zoo.doit().with_status("ran", "emit")
    else:
        assert all(f"build:{name}" in zoo.doit("list").stdout for name in document["models"])
        zoo.manifest(before)


@each_page
@pytest.mark.slow
def test_the_examples_work(zoo, page):
    zoo.zoomake("init")
    programs = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]
    environment = os.environ | {"PATH": programs, "ZOOMAKE_OFFLINE": "1"}
    for block in blocks_of(page):
        assert block.language in ("sh", "bash", "toml", "python", "text")
        if block.language == "toml":
            try_manifest(zoo, block)
        elif block.file_name:
            compile(block.text, block.file_name, "exec")
            zoo.write(block.file_name, block.text)
        elif block.language == "python":
            shell(zoo, f"python {zoo.write('example.py', block.text).name}\n", environment)
        elif block.language == "sh":  # a bash block needs an outside host, a clone or other machines
            environment = shell(zoo, block.text, environment)


@each_page
def test_the_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (file or page.name)
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]


def test_every_variable_is_documented():
    def variables(files):
        return {name for file in files for name in re.findall(r"\b(?:ZOOMAKE|HF)_[A-Z_]+", file.read_text())}

    assert variables((REPOSITORY / "pipeline").rglob("*.py")) - variables(PAGES) == {"ZOOMAKE_HELD_LOCK"}
