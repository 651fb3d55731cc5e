"""Running a .tflite file in LiteRT's interpreter, on the CPU."""

from collections.abc import Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from pipeline.runtimes.refusal import refusal

Tensors = dict[str, tuple[str, list[int]]]
"""By name, each one's element type and its shape, with -1 for a dynamic axis."""


def interface(path: Path) -> tuple[Tensors, Tensors]:
    """The inputs and the outputs of the model's signature."""
    runner = _load(path)
    inputs, outputs = (
        {name: (each["dtype"].__name__, each["shape_signature"].tolist()) for name, each in details.items()}
        for details in (runner.get_input_details(), runner.get_output_details())
    )
    return inputs, outputs


def run(path: Path, feeds: Sequence[Mapping[str, Any]]) -> tuple[str, list[dict[str, Any]]]:
    """LiteRT's version, and the outputs for each feed. All names are those of the signature."""
    runner = _load(path)
    try:
        return _version(), [runner(**feed) for feed in feeds]
    except (RuntimeError, ValueError) as error:
        raise refusal(f"LiteRT {_version()} cannot run the model", error, path, loaded=True) from None


def _load(path: Path) -> Any:
    from ai_edge_litert.interpreter import Interpreter

    try:
        return Interpreter(model_path=str(path)).get_signature_runner()
    except (RuntimeError, ValueError) as error:
        raise refusal(f"LiteRT {_version()} cannot load the model", error, path, lacks_operator=True) from None


def _version() -> str:
    return version("ai-edge-litert")
