"""Running a model in ncnn, on the CPU."""

import os
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

from pipeline.api import Tensors
from pipeline.runtimes.refusal import refusal
from pipeline.runtimes.session import Feed, Model

NO_BATCH = 233
"""What ncnn takes for a batch axis where a tensor has none."""


class NcnnModel(Model):
    """All names are those of its blobs."""

    def __init__(
        self,
        param: Path,
        weights: Path,
        batch_axes: Mapping[str, int],
        outputs: Sequence[str],
        threads: int | None = None,
    ) -> None:
        import ncnn

        self.name = f"ncnn {ncnn.__version__}"
        self._param, self._batch_axes, self._outputs = param, batch_axes, outputs
        self._net = net = ncnn.Net()
        net.opt.num_threads = threads or net.opt.num_threads
        # A CPU that has FP16 would otherwise compute in that type.
        net.opt.use_fp16_packed = net.opt.use_fp16_storage = net.opt.use_fp16_arithmetic = False
        self._attempt("load", lambda: net.load_param(str(param)) or net.load_model(str(weights)))

    def run(self, feed: Feed) -> Tensors:
        results: Tensors = {}
        self._attempt("run", lambda: self._forward(feed, results))
        return results

    def timer(self, feed: Feed) -> Callable[[], float]:
        self.run(feed)  # a failure is told here, so that the timed runs need not capture stderr

        def run() -> float:
            started = time.perf_counter()
            self._forward(feed, {})
            return time.perf_counter() - started

        return run

    def _forward(self, feed: Feed, results: Tensors) -> int:
        import ncnn

        with self._net.create_extractor() as extractor:
            for blob, array in feed.items():
                dense = np.ascontiguousarray(array)  # a Mat only points to it
                if status := extractor.input(blob, ncnn.Mat(dense, batch_index=self._batch_axes[blob]).clone()):
                    return int(status)
            for blob in self._outputs:
                status, mat = extractor.extract(blob)
                if status:
                    return int(status)
                results[blob] = np.array(mat.numpy(batch_index=self._batch_axes[blob]))
        return 0

    def _attempt(self, verb: str, action: Callable[[], int]) -> None:
        status, said = _with_stderr(action)
        if status:
            what, loaded = f"{self.name} cannot {verb} the model", verb == "run"
            raise refusal(
                what, said or f"its status is {status}", self._param, loaded=loaded, lacks_operator=not loaded
            )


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
