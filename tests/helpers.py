"""Small models, the real step runner, and onnxruntime as the oracle."""

import os
import shutil
import tempfile
from pathlib import Path

import onnx
import onnxruntime as ort
import pytest

from pipeline.declare import declaration
from pipeline.graph.ingest import ingest
from pipeline.graph.weights import weights_in
from pipeline.graph.writer import write_model
from pipeline.runner.edit import run_step, save_skeleton
from pipeline.store.digest import blob_name, hash_file

REPOSITORY = Path(__file__).parent.parent


def parse(graph, opset=17, ir=10):
    return onnx.parser.parse_model(f'<ir_version: {ir}, opset_import: ["" : {opset}]>\n{graph}')


def run(model, feeds):
    """Outputs by name, with the optimizer off: the tests are of our rewrites, not of onnxruntime's."""
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    session = ort.InferenceSession(model.SerializeToString() if isinstance(model, onnx.ModelProto) else model, options)
    return dict(zip((output.name for output in session.get_outputs()), session.run(None, feeds), strict=True))


def corpus(name):
    """A file of the folder of real exports that ZOOMAKE_CORPUS names."""
    path = Path(os.environ.get("ZOOMAKE_CORPUS", "")) / name
    if "ZOOMAKE_CORPUS" not in os.environ or not path.exists():
        pytest.skip(f"needs {name} in the folder that ZOOMAKE_CORPUS names")
    return path.resolve()


def store_source(model, folder):
    """Put a model or a single-file path in `folder` as a build would. Returns the skeleton's path and its record."""
    incoming = folder / "incoming"
    if isinstance(model, onnx.ModelProto):
        incoming.write_bytes(model.SerializeToString())
    else:
        shutil.copyfile(model, incoming)
    blob = incoming.rename(folder / blob_name(hash_file(incoming)))
    skeleton, _ = ingest(blob, "model.onnx", lambda location: pytest.fail(f"unexpected external data {location}"))
    with weights_in(folder) as store:
        return folder / "source.onnx", save_skeleton(skeleton, store, folder / "source.onnx")


def apply_reporting(function, model, **parameters):
    """Run a step as a build does, lazy weights included. Returns the complete result and the step's report."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        source, saved = store_source(model, folder)
        _, report = run_step(declaration(function), parameters, source, folder / "step.onnx", saved.flaws)
        write_model(onnx.load(folder / "step.onnx", load_external_data=False), folder, folder / "result.onnx")
        return onnx.load(folder / "result.onnx"), report


def apply_step(function, model, **parameters):
    return apply_reporting(function, model, **parameters)[0]
