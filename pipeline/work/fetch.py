"""The fetch job's action: from any kind of source to blobs and a skeleton in the model's build folder."""

from pathlib import Path

from pipeline.onnx_io.external import ingest
from pipeline.onnx_io.limits import TEXT_SUFFIX
from pipeline.onnx_io.weights import weights_in
from pipeline.sources.base import Destination, Source
from pipeline.store.files import remove
from pipeline.work.edit import save_skeleton
from pipeline.work.messages import FetchResult


def fetch(source: Source, destination: Destination, output: Path) -> FetchResult:
    destination.folder.mkdir(parents=True, exist_ok=True)
    try:
        obtained = source.obtain(destination)
        unused = set(source.listed_data())

        def data_blob(location: str) -> Path:
            unused.discard(location)
            return obtained.data_blob(location)

        model, is_single_file = ingest(obtained.model, obtained.name, data_blob)
    finally:
        remove(destination.scratch)
    with weights_in(destination.folder, output.name) as store:
        saved = save_skeleton(model, store, output)
    flaws = [flaw.splitlines()[0] for flaw in saved.flaws.values()]
    warnings = [f"{obtained.name} fails ONNX's full check as it came: {flaw}" for flaw in flaws[:1]]
    warnings += [
        f'`data` lists "{name}", which holds no weights of {obtained.name} and is not shipped; list it under `files`'
        for name in sorted(unused)
    ]
    return FetchResult(
        sha256=saved.sha256,
        blobs=saved.blobs,
        flaws=saved.flaws,
        operators=saved.operators,
        model_sha256=obtained.model.stem,
        original=obtained.model.name if is_single_file and not obtained.name.lower().endswith(TEXT_SUFFIX) else "",
        samples=[[blob.name for blob in sample] for sample in obtained.samples],
        warnings=warnings,
    )
