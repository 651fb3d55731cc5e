"""Olive's own search for the fastest quantized model that keeps a cosine. This runs in Olive's environment."""

import shutil
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from olive.data.registry import Registry
from olive.evaluator import metric_result, olive_evaluator, registry
from olive.workflows import run

SOURCE, BOUND, SECONDS = sys.argv[1], float(sys.argv[2]), int(sys.argv[3])
FEEDS = list(np.load("seen.npy", allow_pickle=True))


def results_of(path: str) -> tuple[list[Any], float]:
    """With the median CPU time, on one thread."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session, results, seconds = onnxruntime.InferenceSession(path, options), [], []
    for feed in FEEDS:
        started = time.process_time()
        results.append(np.ravel(session.run(None, feed)[0]).astype(np.float64))
        seconds.append(time.process_time() - started)
    return results, statistics.median(seconds)


EXPECTED, _ = results_of(SOURCE)


class Evaluator(olive_evaluator.OnnxEvaluator):  # type: ignore[misc]
    """Olive has no cosine, and its metrics of the type `custom` fail to serialize. This gives it as the accuracy."""

    def evaluate(self, model: Any, *_: Any, **__: Any) -> Any:
        results, seconds = results_of(model.model_path)
        pairs = zip(results, EXPECTED, strict=True)
        cosine = float(np.mean([a @ b / np.linalg.norm(a) / np.linalg.norm(b) for a, b in pairs]))
        figures = {
            "accuracy-accuracy_score": {"value": cosine, "priority": 1, "higher_is_better": True},
            "latency-avg": {"value": seconds * 1000, "priority": 2, "higher_is_better": False},
        }
        print(figures, flush=True)
        return metric_result.MetricResult.model_validate(figures)


def dataset(**_: Any) -> list[Any]:
    return [({name: array[0] for name, array in feed.items()}, 0) for feed in FEEDS]


def main() -> None:
    Registry.register_dataset("seen")(dataset)
    registry.Registry.register("cosine")(Evaluator)
    bounded = {"name": "accuracy_score", "priority": 1, "goal": {"type": "threshold", "value": BOUND}}
    metrics = [
        {"name": "accuracy", "type": "accuracy", "data_config": "seen", "sub_types": [bounded]},
        {"name": "latency", "type": "latency", "data_config": "seen", "sub_types": [{"name": "avg", "priority": 2}]},
    ]
    workflow = {
        "input_model": {"type": "ONNXModel", "model_path": SOURCE},
        "data_configs": [{"name": "seen", "load_dataset_config": {"type": "seen"}}],
        "evaluators": {"both": {"type": "cosine", "metrics": metrics}},
        "evaluator": "both",
        "passes": {"quantize": {"type": "OnnxQuantization", "data_config": "seen"}},
        "search_strategy": {"execution_order": "joint", "sampler": "tpe", "seed": 0, "max_time": SECONDS},
        "output_dir": "output",
        "cache_dir": "cache",
    }
    found = run(workflow)
    models = [each for each in found.get_output_models() if each.from_pass()] if found.has_output_model() else []
    passing = [each for each in models if each.metrics_value["accuracy-accuracy_score"]["value"] >= BOUND]
    if best := min(passing, key=lambda each: each.metrics_value["latency-avg"]["value"], default=None):
        shutil.copyfile(best.model_path, "model.onnx")
        Path("steps.txt").write_text("`OnnxQuantization`")


if __name__ == "__main__":
    main()
