"""Putting a fetched side file at a path that is known beforehand, where a data set reads it."""

from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict

from pipeline.engine.jobs.base import INPUT, Context, Job, Reuse
from pipeline.engine.jobs.source import FilesJob
from pipeline.engine.resources import KeyBuilder
from pipeline.store.digest import write_atomically
from pipeline.store.json_spec import Sha256
from pipeline.work.messages import Files


class PlacedFile(TypedDict):
    sha256: Sha256


@dataclass(slots=True, eq=False)
class SideFileJob(Job[PlacedFile]):
    kind = "fetch"
    listed = False
    result_type = PlacedFile

    container: FilesJob
    member: str

    @property
    def where(self) -> str:
        return self.container.where

    @property
    def description(self) -> str:
        return f"Get {Path(self.output).name} of {self.model.name} for its data sets"

    def add_declared(self, key: KeyBuilder) -> None:
        key.parts["the side file"] = Path(self.output).name

    def needed_parts(self, context: Context) -> dict[str, str]:
        return {INPUT: Path(self.container.file(context, self.member)).name}

    def run(self, context: Context, reuse: Reuse) -> PlacedFile:
        path = Path(self.output)
        path.parent.mkdir(parents=True, exist_ok=True)
        return {"sha256": write_atomically(path, Path(self.container.file(context, self.member)).read_bytes())}

    def files(self, result: PlacedFile) -> Files:
        return {self.output: result["sha256"]}
