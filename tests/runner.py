"""Running a step through the real runner, without doit."""

import shutil
import tempfile
from pathlib import Path

import onnx
import pytest

from pipeline.api import declaration
from pipeline.onnx_io.external import ingest
from pipeline.onnx_io.weights import weights_in
from pipeline.onnx_io.writer import write_model
from pipeline.store.digest import hash_file, keep_as_blob
from pipeline.work.edit import run_step, save_skeleton
from pipeline.work.messages import FOLLOWING_BACKEND, StepSetting


def store_source(model, folder):
    """Put a model or a single-file path in `folder` as a build would. Returns the skeleton's path and its record."""
    incoming = folder / "incoming"
    if isinstance(model, onnx.ModelProto):
        incoming.write_bytes(model.SerializeToString())
    else:
        shutil.copyfile(model, incoming)
    blob = keep_as_blob(incoming, hash_file(incoming))
    skeleton, _ = ingest(blob, "model.onnx", lambda location: pytest.fail(f"unexpected external data {location}"))
    with weights_in(folder) as store:
        return folder / "source.onnx", save_skeleton(skeleton, store, folder / "source.onnx")


def apply_reporting(function, model, **parameters):
    """Run a step as a build does, lazy weights included. Returns the complete result and the step's report."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        source, saved = store_source(model, folder)
        step = declaration(function)
        setting = StepSetting() if step.name in FOLLOWING_BACKEND else None
        _, report = run_step(step, parameters, source, folder / "step.onnx", saved.flaws, setting)
        write_model(onnx.load(folder / "step.onnx", load_external_data=False), folder, folder / "result.onnx")
        return onnx.load(folder / "result.onnx"), report


def apply_step(function, model, **parameters):
    return apply_reporting(function, model, **parameters)[0]
