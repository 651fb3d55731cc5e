"""A temporary folder in which the actions of the fetch and step jobs run on single files, outside any build."""

import contextlib
import itertools
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pipeline.api import Changes, Step
from pipeline.checks.chain import Chain
from pipeline.errors import BuildError
from pipeline.graph.validity import find_flaws
from pipeline.manifest.model import Verify
from pipeline.onnx_io.external import external_locations
from pipeline.onnx_io.reader import read_model
from pipeline.plugins.references import StepReference, stage_of
from pipeline.sources.base import Destination, Source
from pipeline.sources.local import PathSource
from pipeline.store.digest import hash_file
from pipeline.store.files import copy_file
from pipeline.util.paths import SCRATCH
from pipeline.work import step as step_job
from pipeline.work.fetch import fetch
from pipeline.work.messages import FOLLOWING_BACKEND, StepRequest, StepSetting

_EVIDENCE = "failing-input.npz"


@dataclass(frozen=True)
class StoredModel:
    """A model in the workspace: its skeleton file, and the result of the job that wrote it."""

    path: Path
    result: Mapping[str, Any]
    step: StepReference = field(default_factory=lambda: StepReference("", "", {}))
    """The step that wrote it, if one did."""


class Workspace:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._numbers = itertools.count()
        self._models: dict[Path, StoredModel] = {}
        self._edits: dict[str, Path] = {}

    def load_file(self, path: Path) -> StoredModel:
        if not path.is_file():
            read_model(path)  # raises an error that says what is at the path
        return self.load(PathSource(str(path)))

    def load(
        self, source: Source, present: Sequence[str] = (), members: Mapping[str, Path] | None = None
    ) -> StoredModel:
        """Fetch a source. `present` lists the hashes of the downloads that are in the workspace already.

        `members` has the files of the archive that it is a member of.
        """
        path = self._new_path()
        destination = Destination(
            self.folder, Path(f"{path}.scratch"), {sha256: sha256 for sha256 in present}, members=members or {}
        )
        self._models[path] = StoredModel(path, fetch(source, destination, path))
        return self._models[path]

    def copy(self, skeleton: Path) -> StoredModel:
        """Take in a skeleton of the build folder, with its weights."""
        for blob in external_locations(skeleton):
            if not (self.folder / blob).exists():
                copy_file(skeleton.with_name(blob), self.folder / blob)
        path = self._new_path()
        copy_file(skeleton, path)
        self._models[path] = StoredModel(path, {"sha256": hash_file(path), "flaws": find_flaws(path)})
        return self._models[path]

    def copy_chain(self, chain: Chain) -> Chain:
        source = self.copy(chain.source).path
        stages = tuple(replace(stage, path=self.copy(stage.path).path) for stage in chain.stages)
        return replace(chain, source=source, stages=stages, evidence=self.folder / _EVIDENCE)

    def stored(self, path: Path) -> StoredModel:
        return self._models[path]

    def edit(
        self,
        stored: StoredModel,
        step: Step | str,
        parameters: Mapping[str, Any],
        setting: StepSetting | None = None,
        plugin: str = "",
    ) -> StoredModel:
        """Run a step, or the one of that name that is built in or in `plugin`, with parameters that fit its schema."""
        name, own = (step, None) if isinstance(step, str) else (step.name, step)
        setting = (setting or StepSetting()) if step in FOLLOWING_BACKEND else None
        key = repr([stored.path, step, parameters, setting])
        if self._edits.get(key) not in self._models:
            path = self._edits[key] = self._new_path()
            files = str(stored.path), str(path)
            request = StepRequest(name, plugin, parameters, *files, stored.result["flaws"], f"{path}.scratch", setting)
            reference = StepReference(name, plugin, parameters, own)
            self._models[path] = StoredModel(path, step_job.run(request, own), reference)
        return self._models[self._edits[key]]

    @contextlib.contextmanager
    def discarding(self) -> Iterator[None]:
        """The files that are written in the block are deleted at its end, as each variant may have its own weights."""
        present = set(self.folder.iterdir())
        try:
            yield
        finally:
            for path in set(self.folder.iterdir()) - present:
                if path.is_file():
                    path.unlink()
                    self._models.pop(path, None)

    def chain(self, before: StoredModel, after: StoredModel, name: str, changes: Changes, verify: Verify) -> Chain:
        """The input of an equivalence check of `after`, which the step `name` made from `before`."""
        stage = stage_of(name, after.path, changes, after.result, after.step)
        return replace(self.start_chain(before, verify), stages=(stage,))

    def start_chain(self, source: StoredModel, verify: Verify) -> Chain:
        """A chain of no steps."""
        samples = tuple(tuple(self.folder / name for name in sample) for sample in source.result.get("samples", ()))
        sha256, is_flawed = source.result["sha256"], bool(source.result.get("flaws"))
        return Chain(source.path, sha256, (), verify, samples, self.folder / _EVIDENCE, is_flawed=is_flawed)

    def _new_path(self) -> Path:
        return self.folder / f"{next(self._numbers)}.onnx"


def zoo_workspace() -> Workspace:
    """A workspace in the zoo's scratch folder. The zoo must be open for writing, and removes it when it closes."""
    folder = Path(SCRATCH, "workspace").absolute()
    folder.mkdir(parents=True)
    return Workspace(folder)


@contextlib.contextmanager
def temporary_workspace(beside: Path | None = None) -> Iterator[Workspace]:
    """A workspace in the system's temporary folder, or in `beside` so that results can be renamed into place."""
    with contextlib.ExitStack() as stack:
        try:
            name = stack.enter_context(tempfile.TemporaryDirectory(prefix=".zoomake-", dir=beside))
        except OSError as error:
            error.filename = os.path.dirname(error.filename or "")
            raise
        try:
            yield Workspace(Path(name).absolute())
        except BuildError as error:  # the message must not point to files that are about to be deleted
            error.details = [detail for detail in error.details if f"{Path(name).name}{os.sep}failing" not in detail]
            raise
