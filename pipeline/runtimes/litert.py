"""Running a .tflite file in LiteRT's interpreter, on the CPU."""

from importlib.metadata import version
from pathlib import Path

from pipeline.api import Tensors
from pipeline.runtimes.refusal import refusal
from pipeline.runtimes.session import Feed, Model

Signature = dict[str, tuple[str, list[int]]]
"""By name, each tensor's element type and its shape, with -1 for a dynamic axis."""


class LiteRtModel(Model):
    """All names are those of the model's signature."""

    def __init__(self, path: Path, threads: int | None = None) -> None:
        from ai_edge_litert.interpreter import Interpreter

        self.name, self._path = f"LiteRT {version('ai-edge-litert')}", path
        try:
            self._runner = Interpreter(model_path=str(path), num_threads=threads).get_signature_runner()
        except (RuntimeError, ValueError) as error:
            raise refusal(f"{self.name} cannot load the model", error, path, lacks_operator=True) from None

    def run(self, feed: Feed) -> Tensors:
        try:
            return dict(self._runner(**feed))
        except (RuntimeError, ValueError) as error:
            raise refusal(f"{self.name} cannot run the model", error, self._path, loaded=True) from None

    def interface(self) -> tuple[Signature, Signature]:
        """The inputs and the outputs."""
        inputs, outputs = (
            {name: (each["dtype"].__name__, each["shape_signature"].tolist()) for name, each in details.items()}
            for details in (self._runner.get_input_details(), self._runner.get_output_details())
        )
        return inputs, outputs
