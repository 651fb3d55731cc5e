"""Running a .tflite file in LiteRT's interpreter, on the CPU."""

from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

import numpy as np

from pipeline.api import Tensors
from pipeline.runtimes.mapping import Interface
from pipeline.runtimes.refusal import refusal
from pipeline.runtimes.session import Feed, Model

Signature = dict[str, tuple[str, list[int]]]
"""By name, each tensor's element type and its shape, with -1 for a dynamic axis."""


class LiteRtModel(Model):
    """All names are those of the model's signature. It takes and gives floats, also where the file has codes."""

    def __init__(self, path: Path, threads: int | None = None) -> None:
        from ai_edge_litert.interpreter import Interpreter

        self.name, self._path = f"LiteRT {version('ai-edge-litert')}", path
        try:
            self._interpreter = Interpreter(model_path=str(path), num_threads=threads)
            self._runner = self._interpreter.get_signature_runner()
        except (RuntimeError, ValueError) as error:
            raise refusal(f"{self.name} cannot load the model", error, path, lacks_operator=True) from None
        self._takes, self._gives = (
            {name: each["quantization"] for name, each in details.items() if each["quantization"][0]}
            for details in (self._runner.get_input_details(), self._runner.get_output_details())
        )

    def run(self, feed: Feed) -> Tensors:
        codes = {
            name: np.clip(np.rint(feed[name] / scale) + zero, -128, 127).astype(np.int8)
            for name, (scale, zero) in self._takes.items()
            if feed[name].dtype.kind == "f"
        }
        try:
            results = dict(self._runner(**{**feed, **codes}))
            self._interpreter.reset_all_variables()  # a recurrent layer would begin the next run where this one ended
        except (RuntimeError, ValueError) as error:
            raise refusal(f"{self.name} cannot run the model", error, self._path, loaded=True) from None
        return results | {
            name: (results[name].astype(np.float32) - zero) * scale for name, (scale, zero) in self._gives.items()
        }

    def interface(self) -> tuple[Signature, Signature]:
        """The inputs and the outputs."""
        inputs, outputs = (
            {name: (each["dtype"].__name__, each["shape_signature"].tolist()) for name, each in details.items()}
            for details in (self._runner.get_input_details(), self._runner.get_output_details())
        )
        return inputs, outputs


class Probed(Model):
    """For calibration: it is fed as the ONNX model is, and gives the file's own tensors."""

    def __init__(self, path: Path, interface: Interface) -> None:
        self._model, self._interface = LiteRtModel(path), interface
        self.name = self._model.name

    def run(self, feed: Feed, outputs: Sequence[str] = ()) -> Tensors:
        return self._model.run(self._interface.to_runtime(feed))
