"""What the jobs that obtain a source have in common, and the one that obtains it as plain files."""

import os
from dataclasses import dataclass
from pathlib import Path

from pipeline.engine.jobs.base import AnyJob, Context, Job, Reuse
from pipeline.engine.own_code import fetch_code
from pipeline.engine.resources import KeyBuilder, Resources
from pipeline.manifest.places import Place
from pipeline.sources.base import Destination, Source
from pipeline.sources.member import require_member
from pipeline.store.digest import blob_name
from pipeline.work import run_unpack
from pipeline.work.messages import Files, UnpackResult


@dataclass(slots=True, eq=False)
class FilesJob(Job[UnpackResult]):
    """Stores a side file as a blob, or each file of an archive or of an exporter's folder."""

    kind = "fetch"
    listed = False
    result_type = UnpackResult

    source: Source
    whole: bool
    """Whether the source is taken as one file, even if that is an archive."""
    place: Place
    directory: str

    @property
    def folder(self) -> str:
        return self.directory

    @property
    def where(self) -> str:
        return self.model.as_written(self.place)

    @property
    def description(self) -> str:
        return f"Get {self.source.shown()} for {self.model.name}"

    def add_declared(self, key: KeyBuilder) -> None:
        self.source.add_files_to_key(key)
        key.parts["whether it is unpacked"] = str(not self.whole)
        key.add(key.resources.code.of_own(fetch_code(type(self.source).__module__)))

    def run(self, context: Context, reuse: Reuse) -> UnpackResult:
        return self._call(context, run_unpack, self.source, destination_of(self, context.resources, reuse), self.whole)

    def blobs(self, result: UnpackResult) -> list[str]:
        return list(map(blob_name, result["files"].values()))

    def named_files(self, resources: Resources) -> list[str]:
        return self.source.named_files()

    def sources(self) -> list[Source]:
        return [self.source]

    def members(self, context: Context) -> Files:
        """The hash of each file, by its name in the source."""
        return context.result_of(self)["files"]

    def file(self, context: Context, member: str) -> str:
        """The blob of one member, or of the whole source."""
        return f"{self.folder}/{blob_name(self.members(context)[self._name(context, member)])}"

    def is_executable(self, context: Context, member: str) -> bool:
        return self._name(context, member) in context.result_of(self).get("executable", ())

    def _name(self, context: Context, member: str) -> str:
        return "" if self.whole else require_member(self.source.shown(), self.members(context), member)


def destination_of(job: AnyJob, resources: Resources, reuse: Reuse, local_model: str = "") -> Destination:
    """With what is known of a source's files, so that the worker need not fetch or hash them again."""
    hashes = resources.hashes
    present = {pin: pin for path, pin in job.downloads().items() if reuse.downloads and reuse.bring(path, pin)}
    hashed = {}
    for path in resources.model_files(local_model) if local_model else ():
        stamp, sha256 = hashes.stamped(path)
        if hashes.of(f"{job.folder}/{blob_name(sha256)}") == sha256:
            present[os.path.normpath(path)] = sha256
        elif hashes.cached(path, stamp):
            hashed[os.path.normpath(path)] = stamp, sha256
    return Destination(Path(job.folder), Path(job.scratch), present, hashed)
