"""Running a model in OpenCV's DNN module."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.runtimes.refusal import refusal


def run(path: Path, feeds: Sequence[Mapping[str, Any]], outputs: list[str]) -> tuple[str, list[dict[str, Any]]]:
    """OpenCV's version, and the outputs by name for each feed."""
    import cv2

    net = _load(path)
    results = []
    try:
        for feed in feeds:
            for name, array in feed.items():
                net.setInput(_blob(array), name)
            # The next run writes into the same memory.
            results.append({name: np.array(out) for name, out in zip(outputs, net.forward(outputs), strict=True)})
    except (cv2.error, TypeError, ValueError) as error:
        raise refusal(f"OpenCV {cv2.__version__} cannot run the model", error, path, loaded=True) from None
    return cv2.__version__, results


def _load(path: Path) -> Any:
    import cv2

    what = f"OpenCV {cv2.__version__} cannot load the model"
    try:
        net = cv2.dnn.readNetFromONNX(str(path))
        if net.empty():
            net.setInput(np.zeros(1, np.float32))  # from 5.1 on, a failed load is silent until now
            raise refusal(what, "the network is empty", path, lacks_operator=True)
    except cv2.error as error:
        raise refusal(what, error, path, lacks_operator=True) from None
    return net


def _blob(value: Any) -> Any:
    import cv2

    array = np.asarray(value)
    if cv2.__version__.startswith("4."):
        array = array.astype(np.float32)  # all that it computes in
    # Before 4.11, a plain array of rank 3 is taken for an image whose last axis is its channels.
    return cv2.Mat(np.ascontiguousarray(array), wrap_channels=False) if array.ndim == 3 else array
