"""Running a model in ncnn, on the CPU."""

import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.runtimes.refusal import refusal

NO_BATCH = 233
"""What ncnn takes for a batch axis where a tensor has none."""


def run(
    param: Path, weights: Path, feeds: Sequence[Mapping[str, Any]], batch_axes: Mapping[str, int], outputs: list[str]
) -> tuple[str, list[dict[str, Any]]]:
    """ncnn's version, and the outputs for each feed. All names are those of its blobs."""
    import ncnn

    name = f"ncnn {ncnn.__version__}"

    def attempt(verb: str, action: Callable[[], int]) -> None:
        status, said = _with_stderr(action)
        if status:
            words, loaded = said or f"its status is {status}", verb == "run"
            raise refusal(f"{name} cannot {verb} the model", words, param, loaded=loaded, lacks_operator=not loaded)

    def forward(feed: Mapping[str, Any], results: dict[str, Any]) -> int:
        with net.create_extractor() as extractor:
            for blob, array in feed.items():
                dense = np.ascontiguousarray(array)  # a Mat only points to it
                if status := extractor.input(blob, ncnn.Mat(dense, batch_index=batch_axes[blob]).clone()):
                    return int(status)
            for blob in outputs:
                status, mat = extractor.extract(blob)
                if status:
                    return int(status)
                results[blob] = np.array(mat.numpy(batch_index=batch_axes[blob]))
        return 0

    with ncnn.Net() as net:
        # A CPU that has FP16 would otherwise compute in that type.
        net.opt.use_fp16_packed = net.opt.use_fp16_storage = net.opt.use_fp16_arithmetic = False
        attempt("load", lambda: net.load_param(str(param)) or net.load_model(str(weights)))
        outcomes: list[dict[str, Any]] = []
        for each in feeds:
            outcomes.append({})
            attempt("run", lambda: forward(each, outcomes[-1]))  # noqa: B023
    return str(ncnn.__version__), outcomes


def _with_stderr(action: Callable[[], int]) -> tuple[int, str]:
    """ncnn returns a status, and tells the cause only on stderr."""
    with tempfile.TemporaryFile() as log:
        usual = os.dup(2)
        os.dup2(log.fileno(), 2)
        try:
            status = action()
        except (RuntimeError, TypeError, ValueError) as error:
            return -1, str(error)
        finally:
            os.dup2(usual, 2)
            os.close(usual)
        log.seek(0)
        return status, log.read().decode(errors="replace")
