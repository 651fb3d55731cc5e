"""The fetch job: from a model's source to the skeleton that its steps start from."""

import os
import re
from pathlib import Path
from typing import Any, ClassVar

from pipeline.engine.actions import run_fetch
from pipeline.engine.jobs.base import SKELETON_SCHEMA, Context, Reuse, SkeletonJob
from pipeline.engine.messages import FetchRequest, FetchResult, Files
from pipeline.engine.resources import KeyBuilder, Resources
from pipeline.manifest.model import Model
from pipeline.manifest.places import place
from pipeline.sources.base import Destination, Source
from pipeline.store.digest import BLOB_NAME, SHA256, blob_name
from pipeline.util.paths import model_folder

ACTION = "pipeline.engine.actions.fetch"
_LIBRARIES = ("onnx", "protobuf")


class FetchJob(SkeletonJob[FetchResult]):
    __slots__ = ()
    kind = "fetch"
    result_schema: ClassVar = SKELETON_SCHEMA | {
        "model_sha256": SHA256,
        "original": (BLOB_NAME, re.compile("")),
        "samples": [[BLOB_NAME]],
    }

    @property
    def where(self) -> str:
        return self.model.as_written(place(["models", self.model.name, "source"]))

    @property
    def description(self) -> str:
        return f"Get the source of {self.model.name}"

    def add_declared(self, key: KeyBuilder) -> None:
        source = self.model.source
        source.add_to_key(key)
        key.add(key.resources.code.of_action((ACTION, type(source).__module__), _LIBRARIES))

    def run(self, context: Context, reuse: Reuse) -> FetchResult:
        request = FetchRequest(self.model.source, self._destination(context.resources, reuse), self.output)
        result = self._call(context, run_fetch, request)
        if pinned := self.downloads():  # an archive is no part of the result, but another model may want it
            context.resources.hashes.note(*next(iter(pinned.items())))
        return result

    def blobs(self, result: FetchResult) -> list[str]:
        samples = [name for sample in result["samples"] for name in sample]
        return [*result["blobs"], *filter(None, [result["original"]]), *samples]

    def original(self, result: FetchResult) -> str:
        return result["original"]

    def named_files(self, resources: Resources) -> list[str]:
        return self.model.source.named_files()

    def sources(self) -> list[Source]:
        return [self.model.source]

    def downloads(self) -> Files:
        return downloads(self.model)

    def provenance(self, context: Context) -> dict[str, Any]:
        result = context.result_of(self)
        skeleton = {"skeleton_sha256": result["sha256"], "operators": result["operators"]}
        return self.model.source.provenance(result["model_sha256"]) | skeleton

    def _destination(self, resources: Resources, reuse: Reuse) -> Destination:
        """With what is known of the source's files, so that the worker need not fetch or hash them again."""
        hashes, local = resources.hashes, self.model.source.local_model()
        present = {pin: pin for path, pin in self.downloads().items() if reuse.downloads and reuse.bring(path, pin)}
        hashed = {}
        for path in resources.model_files(local) if local else ():
            stamp, sha256 = hashes.stamped(path)
            if hashes.of(f"{self.folder}/{blob_name(sha256)}") == sha256:
                present[os.path.normpath(path)] = sha256
            elif hashes.cached(path, stamp):
                hashed[os.path.normpath(path)] = stamp, sha256
        return Destination(Path(self.folder), Path(self.scratch), present, hashed)


def downloads(model: Model) -> Files:
    """The blobs that the model's source pins, by path."""
    return {f"{model_folder(model.name)}/{blob_name(pin)}": pin for pin in model.source.pins()}
