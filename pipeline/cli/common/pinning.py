"""Downloading a source in order to learn its hashes."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from pipeline.engine.addresses import record_checked
from pipeline.engine.zoo import Zoo
from pipeline.errors import BuildError
from pipeline.onnx_io.external import external_locations
from pipeline.sources.base import Destination, Source
from pipeline.sources.hub import HubSource
from pipeline.sources.url import UrlSource
from pipeline.store.digest import blob_name, keep_as_blob
from pipeline.util.paths import model_folder

Remote = TypeVar("Remote", bound=UrlSource | HubSource)


def pinned(source: Remote, folder: Path, downloaded: str = "") -> Remote:
    """The source with the hashes of what it serves now, external weights included. The files are left in `folder`.

    `downloaded` is the hash of the model's own file, if that is there already.
    """
    sha256, data = downloaded or source.download(folder), {}
    destination = Destination(folder, folder / "scratch", {sha256: sha256})
    obtained = replace(source, sha256=sha256, data={}).obtain(destination)
    for location in external_locations(obtained.model, obtained.name):
        with contextlib.suppress(BuildError):
            obtained.data_blob(location)
            continue  # it came in the model's archive
        data[location] = source.download(folder, location)
    return replace(source, sha256=sha256, data=data)


def keep_downloads(zoo: Zoo, sources: Sequence[Source], folder: Path, model: str) -> None:
    """Move the files to where the model's build looks for them, so that it need not download them again."""
    home = Path(model_folder(model))
    for pin in dict.fromkeys(pin for source in sources for pin in source.pins()):
        home.mkdir(parents=True, exist_ok=True)
        zoo.hashes.note(keep_as_blob(folder / blob_name(pin), pin, home).as_posix(), pin)  # so that a part finds it
    record_checked(zoo.journal, [download for source in sources for download in source.downloads()])
