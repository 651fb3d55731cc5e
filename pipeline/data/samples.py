"""Opening a data set of any kind for a model's inputs."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import onnx

from pipeline.data.audio import AudioStream
from pipeline.data.folder import evenly_spread
from pipeline.data.images import ImageStream
from pipeline.data.npz import NpzStream
from pipeline.data.parts import PartStream, Pipeline
from pipeline.data.stream import Inputs, SampleStream, Shape
from pipeline.data.text import TextStream
from pipeline.errors import BuildError
from pipeline.graph.interface import fed_inputs, shape_of
from pipeline.manifest.data_kinds import AudioFolder, DataSet, ImageFolder, Samples, TextFile
from pipeline.onnx_io.weights import Array


def read_samples(
    source: Samples | str,
    inputs: Sequence[onnx.ValueInfoProto] | onnx.ModelProto,
    *,
    shapes: Mapping[str, Shape | None] | None = None,
    fixed: Mapping[str, Array] | None = None,
    batch: int = 1,
) -> SampleStream:
    """The samples of `source`, in the shapes and types of `inputs`, or of a model's inputs.

    `shapes` overrides declared shapes. `fixed` gives the values of inputs that the data set need not hold. A feed has
    up to `batch` samples where the batch is free. Where it is fixed, the last feed is filled up with repeats.
    """
    values = fed_inputs(inputs.graph) if isinstance(inputs, onnx.ModelProto) else inputs
    declared = {value.name: value for value in values}
    sized = {name: (shapes or {}).get(name, shape_of(value)) for name, value in declared.items()}
    wanted = Inputs(declared, sized, fixed or {}, batch)
    if not isinstance(source, DataSet):
        return NpzStream(Path(source), wanted)
    if source.part:
        pipeline = Pipeline.read(source.parts)
        if (entry := pipeline.entry_for(source.part)) != source.part:
            raw = read_samples(replace(source, part=""), list(pipeline.signatures[entry].inputs.values()), fixed=fixed)
            return PartStream(source, pipeline, raw, wanted)
    if isinstance(source, ImageFolder):
        return ImageStream(source, wanted)
    if isinstance(source, TextFile):
        return TextStream(source, wanted)
    assert isinstance(source, AudioFolder)
    return AudioStream(source, wanted)


def calibration_samples(source: Samples | None, limit: int | None, model: onnx.ModelProto) -> SampleStream | None:
    """The feeds that the parameters `calibration` and `calibration_limit` stand for."""
    if limit is not None and (source is None or limit < 1):
        raise BuildError(f"calibration_limit is {limit}", fix="give 1 or more, and a calibration; or leave it out")
    if source is None:
        return None
    stream = read_samples(source, model)
    return stream if limit is None else stream.only(evenly_spread(len(stream), limit))
