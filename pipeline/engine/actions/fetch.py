"""The fetch job: from any kind of source to blobs and a skeleton in the model's build folder."""

import os
from collections.abc import Callable
from pathlib import Path

from pipeline.engine.actions.edit import save_skeleton
from pipeline.engine.requests import FetchOrder, Result
from pipeline.manifest.model import CommandSource, PathSource
from pipeline.onnx_io.external import data_file, ingest
from pipeline.onnx_io.reader import TEXT_SUFFIX
from pipeline.onnx_io.weights import weights_in
from pipeline.sources.command import run_command
from pipeline.store.digest import blob_name, copy_hashing, hash_file, keep_as_blob
from pipeline.store.files import copy_file, remove, temp_path_for
from pipeline.store.hashes import stamp

_EXPORTED = "the command's output"


def fetch(order: FetchOrder) -> Result:
    source, output = order.source, Path(order.output)
    folder = output.parent
    folder.mkdir(parents=True, exist_ok=True)
    if isinstance(source, PathSource):
        return _import_file(Path(source.path), source.path, output, lambda file: _bring(file, folder, order))
    if isinstance(source, CommandSource):
        try:
            exported = run_command(source.command, Path(order.scratch))
            return _import_file(exported, _EXPORTED, output, lambda file: _move(file, folder))
        finally:
            remove(Path(order.scratch))
    from pipeline.sources.remote import obtain  # only a download needs the libraries for archives

    obtained = obtain(source, folder, set(order.present.values()))
    result = _import(obtained.model, obtained.name, obtained.data_blob, output)
    return result | {"samples": [[blob.name for blob in sample] for sample in obtained.samples]}


def _import_file(path: Path, name: str, output: Path, store: Callable[[Path], Path]) -> Result:
    return _import(store(path), name, lambda location: store(data_file(path, location, name)), output)


def _import(blob: Path, name: str, data_blob: Callable[[str], Path], output: Path) -> Result:
    model, is_single_file = ingest(blob, name, data_blob)
    with weights_in(output.parent, output.name) as store:
        saved = save_skeleton(model, store, output)
    flaws = [f"{name} fails ONNX's full check as it came: {flaw.splitlines()[0]}" for flaw in saved.flaws.values()]
    return vars(saved) | {
        "model_sha256": blob.stem,
        "original": blob.name if is_single_file and not name.lower().endswith(TEXT_SUFFIX) else "",
        "samples": [],
        "warnings": flaws[:1],
    }


def _bring(file: Path, folder: Path, order: FetchOrder) -> Path:
    name, incoming = os.path.normpath(file), temp_path_for(folder / "incoming")
    if name in order.present:
        return folder / blob_name(order.present[name])
    if name in order.hashed:
        before, sha256 = order.hashed[name]
        try:
            copy_file(file, incoming)
            if stamp(name) == before:
                return keep_as_blob(incoming, sha256)
        finally:
            incoming.unlink(missing_ok=True)
    return _copy(file, folder)


def _copy(file: Path, folder: Path) -> Path:
    incoming = temp_path_for(folder / "incoming")
    return keep_as_blob(incoming, copy_hashing(file, incoming))


def _move(file: Path, folder: Path) -> Path:
    if file.is_symlink() or file.stat().st_nlink > 1:  # onnx refuses weights behind either kind of link
        return _copy(file, folder)
    return keep_as_blob(file, hash_file(file), folder)
