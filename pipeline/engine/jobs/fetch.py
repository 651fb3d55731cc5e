"""The fetch job: from a model's source to the skeleton that its steps start from."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pipeline.engine.jobs.base import Context, Reuse, SkeletonJob
from pipeline.engine.jobs.source import FilesJob, destination_of
from pipeline.engine.own_code import fetch_code
from pipeline.engine.resources import KeyBuilder, Resources
from pipeline.sources.base import Source
from pipeline.sources.member import MemberSource
from pipeline.work import run_fetch
from pipeline.work.messages import FetchResult

_LIBRARIES = ("onnx", "protobuf")


@dataclass(slots=True, eq=False)
class FetchJob(SkeletonJob[FetchResult]):
    kind = "fetch"
    result_type = FetchResult

    container: FilesJob | None = None
    """The job that obtains the archive or folder of which the model is a member."""

    @property
    def where(self) -> str:
        return self.model.where("parts", self.model.part) if self.model.part else self.model.where("source")

    @property
    def description(self) -> str:
        return f"Get the source of {self.model.full_name}"

    def add_declared(self, key: KeyBuilder) -> None:
        source = self.model.source
        source.add_to_key(key)
        key.add(key.resources.code.of_own(fetch_code(type(source.split()[0]).__module__), _LIBRARIES))

    def needed_parts(self, context: Context) -> dict[str, str]:
        """Of a source with several files only its own count, so that a change to another part does not rerun it."""
        source = self.model.source
        if not self.container or not isinstance(source, MemberSource):
            return {}
        result = context.result_of(self.container)
        return {
            f'the member "{name}"': result["files"][name]
            for name in source.names_used(result["files"], result["weights"])
        }

    def run(self, context: Context, reuse: Reuse) -> FetchResult:
        source, container = self.model.source, self.container
        destination = destination_of(self, context.resources, reuse, source.local_model())
        if container:
            members = {name: Path(container.file(context, name)) for name in container.members(context)}
            destination = replace(destination, members=members)
        return self._call(context, run_fetch, source, destination, Path(self.output))

    def blobs(self, result: FetchResult) -> list[str]:
        samples = [name for sample in result["samples"] for name in sample]
        return [*result["blobs"], *filter(None, [result["original"]]), *samples]

    def original(self, result: FetchResult) -> str:
        return result["original"]

    def named_files(self, resources: Resources) -> list[str]:
        return self.model.source.named_files()

    def sources(self) -> list[Source]:
        return [self.model.source]

    def provenance(self, context: Context) -> dict[str, Any]:
        result = context.result_of(self)
        skeleton = {"skeleton_sha256": result["sha256"], "operators": result["operators"]}
        return self.model.source.provenance(result["model_sha256"]) | skeleton
