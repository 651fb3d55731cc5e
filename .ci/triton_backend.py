"""A Python backend for Triton that stands in for its ONNX Runtime backend, and refuses the configs that it refuses."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import triton_python_backend_utils as triton


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        config = json.loads(arguments["model_config"])
        self.session = onnxruntime.InferenceSession(Path(triton.get_model_dir(), "model.onnx"))
        self.is_batched = config["max_batch_size"] > 0
        self.compare(config["input"], self.session.get_inputs())
        self.compare(config["output"], self.session.get_outputs())

    def compare(self, entries: list[dict[str, Any]], values: list[Any]) -> None:
        batch = [-1] if self.is_batched else []
        configured = {each["name"]: batch + each.get("reshape", {}).get("shape", each["dims"]) for each in entries}
        actual = {each.name: [size if isinstance(size, int) else -1 for size in each.shape] or [1] for each in values}
        if configured != actual:
            raise ValueError(f"the config has the shapes {configured}, and the session {actual}")

    def execute(self, requests: list[Any]) -> list[Any]:
        """Triton hands over several requests at once only where it batches. They are run as one."""
        feeds = [{tensor.name(): tensor.as_numpy() for tensor in request.inputs()} for request in requests]
        if self.is_batched:
            joined = {name: np.concatenate([feed[name] for feed in feeds]) for name in feeds[0]}
            ends = np.cumsum([len(next(iter(feed.values()))) for feed in feeds])[:-1]
            answers = list(zip(*(np.split(array, ends) for array in self.session.run(None, joined)), strict=True))
        else:
            scalars = {value.name for value in self.session.get_inputs() if not value.shape}
            feed = {name: array.reshape(()) if name in scalars else array for name, array in feeds[0].items()}
            answers = [tuple(map(np.atleast_1d, self.session.run(None, feed)))]
        names = [value.name for value in self.session.get_outputs()]
        return [triton.InferenceResponse(list(map(triton.Tensor, names, arrays))) for arrays in answers]
