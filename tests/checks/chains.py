"""Building a chain of step files as a build would, and checking it."""

import itertools
import json
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from pipeline import step
from pipeline.api import declaration
from pipeline.checks.chain import Chain
from pipeline.checks.equivalence import check_equivalence
from pipeline.errors import BuildError
from pipeline.manifest.model import Verify
from pipeline.onnx_io.reader import read_skeleton
from pipeline.onnx_io.writer import write_model
from pipeline.plugins.references import StepReference, stage_of
from pipeline.steps.set_metadata import set_metadata
from pipeline.work.edit import run_step
from pipeline.work.step import result_of
from tests.models import parse
from tests.runner import store_source

PASSED_GATE = SimpleNamespace(settles=True)
HARMLESS = set_metadata, {"values": {"owner": "tests"}}
PICKY = parse("g (float[n] x) => (float[7, 11] y) <int64[2] sizes = {7, 11}> { y = Reshape(x, sizes) }")


def build(folder, model, *steps, **verify):
    """A step is a function, or a function and its parameters. Returns the chain and the emitted file."""
    folder = Path(tempfile.mkdtemp(dir=folder))
    source, saved = store_source(model, folder)
    sha256, is_flawed, last, stages = saved.sha256, bool(saved.flaws), source, []
    for number, entry in enumerate(steps, 1):
        function, parameters = entry if isinstance(entry, tuple) else (entry, {})
        declared, path = declaration(function), folder / f"{number}.onnx"
        saved, report = run_step(declared, parameters, last, path, saved.flaws)
        label = f"step {number} ({declared.name})"
        reference = StepReference(declared.name, "", parameters, declared)
        stage = stage_of(label, path, declared.changes, result_of(saved, report, declared), reference)
        stages.append(replace(stage, is_built_in=function.__module__.startswith("pipeline.")))
        last = path
    artifact = folder / "dist" / "model.onnx"
    artifact.parent.mkdir()
    write_model(read_skeleton(last), folder, artifact)
    saved_input = folder / "failed" / "input.npz"
    return Chain(source, sha256, tuple(stages), Verify(**verify), (), saved_input, is_flawed=is_flawed), artifact


def check(folder, model, *steps, seed=0, proof=False, **verify):
    chain, artifact = build(folder, model, *steps, **verify)
    return record_of(replace(chain, seed=seed), artifact, proof=proof)


def failure(folder, model, *steps, **verify):
    with pytest.raises(BuildError) as caught:
        check(folder, model, *steps, **verify)
    return caught.value


def record_of(chain, artifact, proof=False):
    """The record, which must be portable JSON. No scratch file may stay. Without `proof`, even a plain edit is run."""
    try:
        with ExitStack() as patches:
            for module in () if proof else ("equivalence", "sections"):
                patches.enter_context(mock.patch(f"pipeline.checks.{module}.prove", return_value=None))
            equivalence = check_equivalence(chain, artifact, needs_trial=False)
            record = equivalence.record(equivalence.verdict(allow_unverified=True))
    finally:
        assert not list(chain.source.parent.glob(".*"))
    assert str(chain.source.parent) not in json.dumps(record, allow_nan=False)
    return record


def edit(function, changes="nothing", **options):
    """A step made of a function that edits a ModelProto, a lambda too."""

    def planted(model: onnx.ModelProto):
        return function(model)

    return step(changes=changes, **options)(planted)


def evidence(folder):
    [path] = folder.glob("*/failed/input.npz")
    return path


def nodes(model, op_type):
    return [node for node in model.graph.node if node.op_type == op_type]


def change_weight(model, name, change):
    tensor = next(tensor for tensor in model.graph.initializer if tensor.name == name)
    values = numpy_helper.to_array(tensor)
    tensor.CopyFrom(numpy_helper.from_array(np.asarray(change(values.copy()), values.dtype), name))


def scale(name, factor=1.02, changes="nothing"):
    return edit(lambda model: change_weight(model, name, lambda values: values * factor), changes)


def replaced_by(other, changes="nothing", report=None):
    """A step that writes the model `other`, as a user's script might."""
    return edit(lambda model: model.CopyFrom(other) or report, changes, cleanup=False)


def set_attribute(node, name, value):
    kept = [attribute for attribute in node.attribute if attribute.name != name]
    node.ClearField("attribute")
    node.attribute.extend(itertools.chain(kept, [onnx.helper.make_attribute(name, value)]))
