"""Prints the median milliseconds of a model in a plain loop: plain_loop.py RUNTIME FOLDER SECONDS."""

import json
import statistics
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

runtime, folder, seconds = sys.argv[1], Path(sys.argv[2]), float(sys.argv[3])


def filled(shape: Any, dtype: Any) -> Any:
    return np.random.default_rng(0).random(shape).astype(dtype) if "float" in str(dtype) else np.ones(shape, dtype)


inputs = json.loads((folder / "artifact.json").read_text())["inputs"]
feed = {each["name"]: filled(each["shape"], each["type"]) for each in inputs}
if runtime == "onnxruntime":
    import onnxruntime

    run = partial(onnxruntime.InferenceSession(folder / "model.onnx").run, None, feed)
elif runtime == "openvino":
    import openvino

    run = partial(openvino.Core().compile_model(folder / "model.xml", "CPU", {"INFERENCE_PRECISION_HINT": "f32"}), feed)
else:
    from ai_edge_litert.interpreter import Interpreter

    runner = Interpreter(model_path=str(folder / "model.tflite")).get_signature_runner()
    run = partial(runner, **{name: filled(it["shape"], it["dtype"]) for name, it in runner.get_input_details().items()})

for _ in range(3):
    run()
times: list[float] = []
while sum(times) < seconds:
    started = time.perf_counter()
    run()
    times.append(time.perf_counter() - started)
print(statistics.median(times) * 1000)
