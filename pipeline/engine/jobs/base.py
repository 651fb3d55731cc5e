"""What every kind of job has in common. Paths are relative to the zoo."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, TypeVar, cast

from pipeline.engine.keys import Inputs
from pipeline.engine.resources import KeyBuilder, Resources
from pipeline.manifest.model import Model
from pipeline.sources.base import Source
from pipeline.store.digest import BLOB_SUFFIX, blob_name, hash_bytes
from pipeline.util.paths import SCRATCH, model_folder
from pipeline.util.process import Arguments
from pipeline.work.messages import Files, SkeletonResult

Result = Mapping[str, Any]
"""The result of a job of any kind."""
R = TypeVar("R", bound=Result)
S = TypeVar("S", bound=SkeletonResult)

INPUT = "its input"


@dataclass(slots=True)
class Context:
    """What a job may look at: the resources, and what is known of the jobs before it."""

    resources: Resources
    results: dict[str, Result] = field(default_factory=dict)
    """By job name, for the jobs that were found fresh or have finished in this run."""
    inputs: dict[str, Inputs] = field(default_factory=dict)
    """By job name, for those that write a model file. An artifact records the libraries among them."""

    def result_of(self, job: "Job[R]") -> R:
        return cast(R, self.results[job.name])


@dataclass(frozen=True, slots=True)
class Reuse:
    """What a job that has to run may take over from earlier runs."""

    bring: Callable[[str, str], bool]
    """Puts the file with a hash at a path, if `build/` or the shared cache has it."""
    downloads: bool
    """False if even verified downloads are to be repeated."""
    last: Result | None
    """Its last result, unless it is forced to run."""
    changed_parts: set[str]
    """The parts of its key that differ from that run's."""
    written: Files
    """The files that its last run wrote, which it may replace."""


@dataclass(slots=True, eq=False)
class Job(ABC, Generic[R]):
    kind: ClassVar[str]
    """As last-run.json and the index name it."""
    result_type: ClassVar[type]
    """What a result from the shared cache must look like."""
    restorable: ClassVar[bool] = True
    """Whether `build/` and the shared cache keep its files, so that a known result spares running it."""
    belongs_to_machine: ClassVar[bool] = False
    """Whether it times something. Such a job runs alone, and neither a cluster nor the shared cache gets it."""
    listed: ClassVar[bool] = True
    """Whether `doit list` shows it without `--all`."""

    name: str
    model: Model
    needs: Sequence["Job[Any]"]
    """The jobs whose results it reads."""
    output: str
    """The file or folder that it writes, if any."""

    @property
    @abstractmethod
    def where(self) -> str:
        """Its place in the manifest."""

    @property
    @abstractmethod
    def description(self) -> str: ...

    @abstractmethod
    def add_declared(self, key: KeyBuilder) -> None:
        """Add to its key the settings, files and code that the manifest gives it."""

    def needed_parts(self, context: Context) -> dict[str, str]:
        """The parts of its key that come from the results of the jobs before it."""
        return {}

    @abstractmethod
    def run(self, context: Context, reuse: Reuse) -> R:
        """Do it in a worker, and note the hashes of the files that it wrote."""

    def blobs(self, result: R) -> list[str]:
        """The names of the blobs in its folder that a result needs."""
        return []

    def files(self, result: R) -> Files:
        """The files that a result consists of, by path."""
        return {f"{self.folder}/{name}": name.removesuffix(BLOB_SUFFIX) for name in self.blobs(result)}

    def warnings(self, result: R) -> list[str]:
        return []

    def damage(self, result: R) -> str:
        """What is wrong with its files, given that they have their hashes."""
        return ""

    def named_files(self, resources: Resources) -> list[str]:
        """Its values in the manifest that may name a file, which another task may have to make first."""
        return []

    def planned_files(self, resources: Resources) -> list[str]:
        """The files that it is certain to write."""
        return [self.output] if self.output else []

    def files_to_clean(self, resources: Resources, written: Files) -> list[str]:
        """`written` has the files of its last run."""
        return [self.output] if self.output else []

    def sources(self) -> Sequence[Source]:
        """The sources that it obtains."""
        return ()

    def downloads(self) -> Files:
        """The blobs that it downloads, by path."""
        return {f"{self.folder}/{blob_name(pin)}": pin for source in self.sources() for pin in source.pins()}

    @property
    def evidence(self) -> str:
        """The file that it writes to explain a failure, if any."""
        return ""

    @property
    def folder(self) -> str:
        return model_folder(self.model.full_name)

    @property
    def scratch(self) -> str:
        return f"{SCRATCH}/{hash_bytes(self.name.encode())[:24]}"

    def declared_inputs(self, resources: Resources) -> Inputs:
        key = KeyBuilder(resources=resources)
        self.add_declared(key)
        return key

    def inputs(self, context: Context) -> Inputs:
        """Everything that its result depends on. The context has the results of all the jobs before it."""
        inputs = self.declared_inputs(context.resources)
        inputs.parts = self.needed_parts(context) | inputs.parts
        return inputs

    def stored_files(self, result: R) -> Files:
        return self.files(result) if self.restorable else {}

    def chain(self) -> list["Job[Any]"]:
        """All the jobs that lead to this one, each after its needs, and then this one."""
        if len(self.needs) == 1:  # as for most jobs, and a run asks this for every artifact
            return [*self.needs[0].chain(), self]
        return [*dict.fromkeys(job for need in self.needs for job in need.chain()), self]

    def _call(
        self,
        context: Context,
        action: Callable[[*Arguments], R],
        *arguments: *Arguments,
        unchanged: Container[str] = (),
    ) -> R:
        """Run `action` in a worker. The hashes of the files that it wrote, beside `unchanged`, are trusted."""
        verified = any(target.verify for target in self.model.targets)
        result = context.resources.workers.call(action, *arguments, runtime_soon=verified)
        for path, sha256 in self.files(result).items():
            if path not in unchanged:
                context.resources.hashes.note(path, sha256)
        if pinned := self.downloads():  # an archive is no part of the result, but another model may want it
            context.resources.hashes.note(*next(iter(pinned.items())))
        return result


AnyJob = Job[Any]


class SkeletonJob(Job[S]):
    """A job that writes a model file into `build/`."""

    __slots__ = ()

    def blobs(self, result: S) -> list[str]:
        return result["blobs"]

    def original(self, result: S) -> str:
        """The blob that holds the same model as one complete file, if there is one."""
        return ""

    def files(self, result: S) -> Files:
        """Blobs come before the skeleton that needs them."""
        return super().files(result) | {self.output: result["sha256"]}

    def warnings(self, result: S) -> list[str]:
        return list(result["warnings"])

    def inputs(self, context: Context) -> Inputs:
        inputs = super().inputs(context)
        context.inputs[self.name] = inputs
        return inputs

    @abstractmethod
    def provenance(self, context: Context) -> dict[str, Any]:
        """Its entry in artifact.json."""
