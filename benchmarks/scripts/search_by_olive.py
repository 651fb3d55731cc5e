"""Olive's own search for the fastest quantized model that keeps a cosine. This runs in Olive's environment."""

import shutil
import sys
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from olive.data.registry import Registry
from olive.workflows import run

SOURCE, BOUND, SECONDS = sys.argv[1], float(sys.argv[2]), int(sys.argv[3])
FEEDS = list(np.load("seen.npy", allow_pickle=True))


def results_of(path: str) -> list[Any]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(path, options)
    return [np.ravel(session.run(None, feed)[0]).astype(np.float64) for feed in FEEDS]


EXPECTED = results_of(SOURCE)


def cosine(model: Any, device: Any, execution_providers: Any) -> float:
    pairs = zip(results_of(model.model_path), EXPECTED, strict=True)
    return float(np.mean([a @ b / np.linalg.norm(a) / np.linalg.norm(b) for a, b in pairs]))


def dataset(**_: Any) -> list[Any]:
    return [({name: array[0] for name, array in feed.items()}, 0) for feed in FEEDS]


def main() -> None:
    Registry.register_dataset("seen")(dataset)
    goal = {"type": "threshold", "value": BOUND}
    accuracy = {
        "name": "accuracy",
        "type": "custom",
        "sub_types": [{"name": "cosine", "priority": 1, "higher_is_better": True, "goal": goal}],
        "user_config": {"evaluate_func": cosine},
    }
    latency = {
        "name": "latency",
        "type": "latency",
        "data_config": "seen",
        "sub_types": [{"name": "avg", "priority": 2, "metric_config": {"warmup_num": 2, "repeat_test_num": 10}}],
        "user_config": {"inference_settings": {"onnx": {"session_options": {"intra_op_num_threads": 1}}}},
    }
    workflow = {
        "input_model": {"type": "ONNXModel", "model_path": SOURCE},
        "data_configs": [{"name": "seen", "load_dataset_config": {"type": "seen"}}],
        "evaluators": {"both": {"metrics": [accuracy, latency]}},
        "evaluator": "both",
        "passes": {"quantize": {"type": "OnnxQuantization", "data_config": "seen"}},
        "search_strategy": {"execution_order": "joint", "sampler": "tpe", "seed": 0, "max_time": SECONDS},
        "output_dir": "output",
        "cache_dir": "cache",
    }
    found = run(workflow)
    models = [each for each in found.get_output_models() if each.from_pass()] if found.has_output_model() else []
    passing = [each for each in models if each.metrics_value["accuracy-cosine"]["value"] >= BOUND]
    if best := min(passing, key=lambda each: each.metrics_value["latency-avg"]["value"], default=None):
        shutil.copyfile(best.model_path, "model.onnx")
        Path("steps.txt").write_text("`OnnxQuantization`")


if __name__ == "__main__":
    main()
