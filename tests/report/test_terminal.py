"""What a build prints, on a real terminal and off one."""

import contextlib
import os
import pty
import termios

import numpy as np
import pytest

from tests.helpers import sha256
from tests.models import dense_model, parse, with_weights
from tests.real_models import SAMPLES
from tests.server import Server

MANIFEST = """
[models.m]
source = { path = "m.onnx" }
targets.onnxruntime.steps = [{ use = "rename", names = { y = "z" } }]
"""


@pytest.fixture(autouse=True)
def declared(zoo):
    zoo.save("m.onnx", dense_model())
    zoo.manifest(MANIFEST)


def on_a_terminal(zoo, **env):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 100))
    process = zoo.start(stdout=theirs, stderr=theirs, env={"TERM": "xterm", "NO_COLOR": ""} | env)
    os.close(theirs)
    shown = b""
    with open(ours, "rb", buffering=0) as screen, contextlib.suppress(OSError):  # Linux ends it with an error
        while chunk := screen.read(4096):
            shown += chunk
    process.wait()
    return shown.decode()


@pytest.mark.slow
def test_each_task_gets_an_aligned_line_and_the_artifacts_a_table(zoo):
    run = zoo.doit()
    tasks, table = (part.splitlines() for part in run.stdout.split("\n\n"))
    assert [line.split()[:2] for line in tasks] == [["ran", name] for name in run.tasks]
    assert len({line.index("not built before") for line in tasks}) == 1
    assert table[1].split() == ["dist/m/onnxruntime", "4.2", "kB", "identical", "proof", "ran"]
    assert not run.stderr and "\x1b" not in run.stdout
    assert zoo.doit().output == "nothing to do: 1 artifact is up to date\n"


@pytest.mark.slow
def test_a_terminal_gets_colour_unless_no_color_is_set(zoo):
    assert "\x1b[32mran" in on_a_terminal(zoo)
    zoo.edit("models.toml", '"z"', '"other"')
    plain = on_a_terminal(zoo, NO_COLOR="1")
    assert "ran" in plain and "\x1b" not in plain


def test_a_name_cannot_steer_the_terminal(zoo):
    zoo.edit("models.toml", "y =", '"\\u001b[2J" =')
    shown = on_a_terminal(zoo, NO_COLOR="1")
    assert "\\x1b[2J" in shown and "\x1b" not in shown


@pytest.mark.slow
def test_a_terminal_gets_bars_for_downloads_and_conversions(zoo):
    model = parse("g (float16[1, 32] x) => (float16[1, n] y) { y = MatMul(x, big) }")
    with_weights(model, big=np.ones((32, 1 << 21), np.float16))
    data = model.SerializeToString()
    with Server() as server:
        source = f'url = "{server.serve("/big.onnx", data)}", sha256 = "{sha256(data)}"'
        zoo.manifest(f'[models.m]\nsource = {{ {source} }}\nsteps = ["to_fp32", "to_fp16"]\nverify = false')
        shown = on_a_terminal(zoo)
    for label in ("big.onnx", "to_fp16", "to_fp32", "model.onnx"):
        assert f"{label}:   0%|" in shown


def test_what_was_not_checked_is_said(zoo):
    zoo.write("ssd.onnxtxt", (SAMPLES / "ssd.onnxtxt").read_bytes())
    zoo.manifest("""
        [models.ssd]
        source = { path = "ssd.onnxtxt" }
        targets.onnx.steps = [{ use = "append_nms", kind = "efficient_trt" }]
        [models.m]
        source = { path = "m.onnx" }
        steps = [{ use = "command", run = ["cp", "{input}", "{output}"], changes = "results" }]
    """)
    tasks, table = zoo.doit().stdout.split("\n\n")
    assert "warning: check:m:onnx: unverified: step 1 (command) declares that it changes the results" in tasks
    assert "EfficientNMS_TRT" in table and "was not run" in table
