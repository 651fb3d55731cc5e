"""Downloading a source in order to learn its hashes."""

import contextlib
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from pipeline.errors import BuildError
from pipeline.manifest.model import HubSource, UrlSource, pins_of
from pipeline.onnx_io.external import external_locations
from pipeline.sources.address import addresses_of, token_for
from pipeline.sources.download import download
from pipeline.sources.remote import obtain
from pipeline.store.digest import blob_name, keep_as_blob
from pipeline.util.paths import model_folder

Remote = TypeVar("Remote", bound=UrlSource | HubSource)


def pinned(source: Remote, folder: Path) -> Remote:
    """The source with the hashes of what it serves now, external weights included. The files are left in `folder`."""

    def served(data_file: str = "") -> str:
        return download(addresses_of(source, data_file), folder, token=token_for(source))

    sha256, data = served(), {}
    obtained = obtain(replace(source, sha256=sha256, data={}), folder, {sha256})
    for location in external_locations(obtained.model, obtained.name):
        with contextlib.suppress(BuildError):
            obtained.data_blob(location)
            continue  # it came in the model's archive
        data[location] = served(location)
    return replace(source, sha256=sha256, data=data)


def keep_downloads(source: UrlSource | HubSource, folder: Path, model: str) -> None:
    """Move the files to where the model's build looks for them, so that it need not download them again."""
    home = Path(model_folder(model))
    home.mkdir(parents=True, exist_ok=True)
    for pin in pins_of(source):
        keep_as_blob(folder / blob_name(pin), pin, home)
