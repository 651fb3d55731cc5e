"""Shipping a model to a backend in-process, as a build does."""

import json
import subprocess
import tempfile
from pathlib import Path

from pipeline.backends import runner
from pipeline.backends.base import TargetModel, built_in
from pipeline.checks.model_file import ModelFile
from pipeline.checks.tolerance import EXACT
from pipeline.checks.trial import Trial
from pipeline.onnx_io.reader import read_skeleton
from pipeline.plugins.backends import describe
from pipeline.runtimes.tools import find_npm_package
from tests.models import parse
from tests.oracle import run
from tests.runner import store_source

PROGRAMS = {"web": "node", "ncnn": "pnnx", "litert": "onnx2tf"}


def web_package():
    return find_npm_package("onnxruntime-web")


def with_input(name):
    """name, of shape [batch, 4] -> Relu -> y"""
    model = parse("g (float[batch, 4] x) => (float[batch, 4] y) { y = Relu(x) }")
    model.graph.input[0].name = model.graph.node[0].input[0] = name
    return model


def with_defaults(backend, options):
    schemas = describe(built_in(backend)).options["properties"]
    return {name: schema["default"] for name, schema in schemas.items() if "default" in schema} | options


def target_model(folder, model, backend, allow=(), external_data=None, **options):
    skeleton, _ = store_source(model, Path(tempfile.mkdtemp(dir=folder)))
    options = with_defaults(backend, options)
    return TargetModel(backend, read_skeleton(skeleton), skeleton, None, options, tuple(allow), external_data)


def review(model, backend, allow=(), external_data=None, **options):
    """The rules get no folder of weights, so reading one would fail."""
    options = with_defaults(backend, options)
    return runner.review(TargetModel(backend, model, Path("absent/m.onnx"), None, options, tuple(allow), external_data))


def broken(model, backend, **settings):
    return [(each.rule, each.operator, each.steps) for each in review(model, backend, **settings).broken]


def written(shipped):
    folder = Path(tempfile.mkdtemp(dir=shipped.skeleton.parent.parent))
    runner.write_artifact(shipped, folder)
    return folder


def loaded(shipped, trial=None):
    folder = written(shipped)
    result = runner.load(shipped, folder, trial).record()
    assert str(folder.parent) not in json.dumps(result, allow_nan=False)
    return result


def trial_of(model, *feeds, steps=EXACT, override=None, folder=None):
    """With a `folder` the model's file stays, so that the trial can run it."""
    results = [run(model, feed) for feed in feeds]
    with tempfile.NamedTemporaryFile(dir=folder, delete=not folder) as file:
        Path(file.name).write_bytes(model.SerializeToString())
        return Trial(ModelFile(Path(file.name), ".copy"), list(feeds), results, results, steps, override=override)


def arguments_of(script, program):
    """What `program` is given when a real shell runs `script` from another folder. It must find the model."""
    tools = Path(tempfile.mkdtemp(dir=script.parent.parent))
    (tools / program).write_text('#!/bin/sh\ntest -f model.onnx && printf "%s\\0" "$@"\n')
    (tools / program).chmod(0o755)
    environment = {"PATH": f"{tools}:/usr/bin:/bin"}
    done = subprocess.run(["sh", script], cwd=tools, env=environment, capture_output=True, check=True)
    return done.stdout.decode().split("\0")[:-1]
