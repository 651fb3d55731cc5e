"""Downloading a source in order to learn its hashes."""

import contextlib
import os
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from pipeline.errors import BuildError
from pipeline.graph import tensor_refs
from pipeline.graph.reader import external_tensors, read_model, safe_location
from pipeline.manifest.model import HubSource, UrlSource
from pipeline.plan import BUILD
from pipeline.sources.address import beside, hub_url
from pipeline.sources.download import download
from pipeline.sources.remote import hub_token, obtain
from pipeline.store.files import blob_name

Remote = TypeVar("Remote", bound=UrlSource | HubSource)


def pinned(source: Remote, folder: Path) -> Remote:
    """The source with the hashes of what it serves now, external weights included. The files are left in `folder`."""
    remote: UrlSource | HubSource = source
    urls = [hub_url(remote, remote.file)] if isinstance(remote, HubSource) else [remote.url, *remote.mirrors]
    token = hub_token() if isinstance(remote, HubSource) else ""
    sha256 = download(urls, folder, token=token).sha256
    obtained = obtain(replace(remote, sha256=sha256, data={}), folder, {sha256})
    data = {}
    tensors = external_tensors(read_model(obtained.model, name=obtained.name), obtained.model)
    for location in sorted({safe_location(tensor_refs.location(tensor), obtained.name) for tensor in tensors}):
        with contextlib.suppress(BuildError):
            obtained.data_blob(location)
            continue  # it came in the model's archive
        data[location] = download([beside(url, location) for url in urls], folder, token=token).sha256
    return replace(source, sha256=sha256, data=data)


def hashes_of(source: UrlSource | HubSource) -> list[str]:
    return list(dict.fromkeys([source.sha256, *source.data.values()]))


def keep_downloads(source: UrlSource | HubSource, folder: Path, model: str) -> None:
    """Move the files to where the model's build looks for them, so that it need not download them again."""
    Path(BUILD, model).mkdir(parents=True, exist_ok=True)
    for name in map(blob_name, hashes_of(source)):
        os.replace(folder / name, Path(BUILD, model, name))
