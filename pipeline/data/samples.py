"""Opening a data set of either kind for a model's inputs."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx

from pipeline.data.images import ImageStream
from pipeline.data.npz import NpzStream
from pipeline.data.stream import SampleStream
from pipeline.graph.interface import fed_inputs, shape_of
from pipeline.manifest.image_folder import ImageFolder, Samples
from pipeline.onnx_io.weights import Array


def read_samples(
    source: Samples | str,
    inputs: Sequence[onnx.ValueInfoProto] | onnx.ModelProto,
    *,
    shapes: Mapping[str, Sequence[int | str | None] | None] | None = None,
    fixed: Mapping[str, Array] | None = None,
    batch: int = 1,
) -> SampleStream:
    """The samples of `source`, in the shapes and types of `inputs`, or of a model's inputs.

    `shapes` overrides declared shapes. `fixed` gives the values of inputs that the data set need not hold. A feed has
    up to `batch` samples where the batch is free. Where it is fixed, the last feed is filled up with repeats.
    """
    values = fed_inputs(inputs.graph) if isinstance(inputs, onnx.ModelProto) else inputs
    wanted = {value.name: (shapes or {}).get(value.name, shape_of(value)) for value in values}
    if isinstance(source, ImageFolder):
        return ImageStream(source, values, wanted, fixed or {}, batch)
    return NpzStream(Path(source), values, wanted, fixed or {}, batch)
