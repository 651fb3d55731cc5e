"""The action that stores a source's files as blobs, without reading any of them as the model to build."""

import contextlib
import posixpath
from pathlib import Path

from pipeline.errors import BuildError
from pipeline.onnx_io.external import external_locations
from pipeline.sources.base import Destination, Source, member_name
from pipeline.sources.member import models_among
from pipeline.store.files import remove
from pipeline.work.messages import UnpackResult


def unpack(source: Source, destination: Destination, whole: bool) -> UnpackResult:
    destination.folder.mkdir(parents=True, exist_ok=True)
    try:
        blobs = {"": source.obtain_file(destination)} if whole else source.obtain_members(destination)
    finally:
        remove(destination.scratch)
    weights = {}
    for name in models_among(blobs):
        with contextlib.suppress(BuildError):  # a damaged model is reported by the part that uses it, if any does
            weights[name] = weight_files(blobs[name], name)
    files = {name: blobs[name].stem for name in sorted(blobs)}
    return UnpackResult(files=files, weights=weights, executable=sorted(destination.executable))


def weight_files(model: Path, member: str) -> list[str]:
    """The members that hold the weights of `member`, whose bytes are in the file `model`."""
    home = posixpath.dirname(member)
    return [member_name(posixpath.join(home, location)) for location in external_locations(model, member)]
