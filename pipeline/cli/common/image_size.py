"""The size of image that a model was published for. An export leaves that open, and may run at no other."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx

from pipeline.data.image_processor import image_settings
from pipeline.graph.interface import fed_inputs, shape_of
from pipeline.manifest.data_kinds import PREPROCESSOR, ImageFolder
from pipeline.manifest.load import step_parts
from pipeline.manifest.model import StepEntry


def published_dims(graph: onnx.GraphProto, side_files: Mapping[str, Path]) -> dict[str, int]:
    """The sizes of its image's free axes, by their names."""
    shape = next((shape_of(value) for value in fed_inputs(graph) if value.name == "pixel_values"), None)
    if not shape or len(shape) != 4 or PREPROCESSOR not in side_files:
        return {}
    size = image_settings(ImageFolder("", "", side_files={PREPROCESSOR: str(side_files[PREPROCESSOR])})).published_size
    return {axis: length for axis, length in zip(shape[2:], size or (), strict=False) if isinstance(axis, str)}


def with_dims(steps: Sequence[StepEntry], dims: Mapping[str, int]) -> list[StepEntry]:
    """A cure's steps, with these sizes in the place of its guesses."""
    changed = list(steps)
    for position, (name, given) in enumerate(map(step_parts, steps)):
        if name == "set_input_shapes" and "dims" in given:
            sizes = {axis: dims.get(axis, guess) for axis, guess in given["dims"].items()}
            changed[position] = {"use": name, **given, "dims": sizes}
    return changed
