"""Running a model in OpenCV's DNN module."""

from pathlib import Path
from typing import Any

import numpy as np

from pipeline.api import Tensors
from pipeline.runtimes.refusal import refusal
from pipeline.runtimes.session import Feed, Model


class OpenCvModel(Model):
    def __init__(self, path: Path, outputs: list[str], threads: int | None = None) -> None:
        import cv2

        cv2.setNumThreads(threads or -1)  # for the whole process; -1 is its default
        self.name, self._path, self._outputs = f"OpenCV {cv2.__version__}", path, outputs
        what = f"{self.name} cannot load the model"
        try:
            self._net = cv2.dnn.readNetFromONNX(str(path))
            if self._net.empty():
                self._net.setInput(np.zeros(1, np.float32))  # from 5.1 on, a failed load is silent until now
                raise refusal(what, "the network is empty", path, lacks_operator=True)
        except cv2.error as error:
            raise refusal(what, error, path, lacks_operator=True) from None

    def run(self, feed: Feed) -> Tensors:
        import cv2

        try:
            for name, array in feed.items():
                self._net.setInput(_blob(array), name)
            results = zip(self._outputs, self._net.forward(self._outputs), strict=True)
            return {name: np.array(result) for name, result in results}  # the next run writes into the same memory
        except (cv2.error, TypeError, ValueError) as error:
            raise refusal(f"{self.name} cannot run the model", error, self._path, loaded=True) from None


def _blob(value: Any) -> Any:
    import cv2

    array = np.asarray(value)
    if cv2.__version__.startswith("4."):
        array = array.astype(np.float32)  # all that it computes in
    # Before 4.11, a plain array of rank 3 is taken for an image whose last axis is its channels.
    return cv2.Mat(np.ascontiguousarray(array), wrap_channels=False) if array.ndim == 3 else array
