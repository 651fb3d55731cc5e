"""The source with `export = true`: a checkpoint of transformers or timm, which optimum-onnx turns into a folder."""

import os
import posixpath
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.errors import BuildError, no_file, out_of_memory
from pipeline.runtimes.environment import LOG
from pipeline.runtimes.programs import end_of_log
from pipeline.runtimes.tools import EXPORTER
from pipeline.sources import layout
from pipeline.sources.base import Destination, KeyBuilder, Obtained, Source
from pipeline.sources.checkpoint.exporter import CHECKPOINT, OUTPUT, export
from pipeline.sources.hub import COMMIT, HubSource, Repository
from pipeline.store.digest import blob_name, hash_file, keep_as_blob
from pipeline.util.paths import portable
from pipeline.util.process import ChildDied, ChildKilled
from pipeline.util.toml_text import toml_pairs


@dataclass(frozen=True, slots=True)
class CheckpointSource(Source):
    """It has either `hf` and `revision`, or `path`."""

    hf: str = ""
    revision: str = ""
    path: str = ""
    export: bool = True
    task: str = ""
    opset: int = 0

    def add_to_key(self, key: KeyBuilder) -> None:
        """The tools count by their pins, so a machine without them can take the export from a cache."""
        key.parts |= {"the exporter": EXPORTER.version, "the task": self.task, "the opset": str(self.opset)}
        if self.hf:
            key.parts["the checkpoint"] = f"{self.hf} {self.revision}"
        for name in self._local_names() if self.path else ():
            key.add_file(posixpath.join(self.path, name))

    def obtain(self, destination: Destination) -> Obtained:
        raise NotImplementedError  # the manifest takes a member of it

    def obtain_file(self, destination: Destination) -> Path:
        raise NotImplementedError

    def obtain_members(self, destination: Destination) -> dict[str, Path]:
        scratch = destination.scratch
        if self.hf and not COMMIT.fullmatch(self.revision):
            raise self._unpinned()
        EXPORTER.require()
        # The exporter sees only these files, so it cannot reach the checkpoint's code, or read what is in no key.
        (scratch / CHECKPOINT).mkdir(parents=True)
        (self._download if self.hf else self._link)(scratch / CHECKPOINT)
        try:
            EXPORTER.call(export, self.shown(), self.task, self.opset or None, folder=scratch)
        except ChildKilled as ending:
            raise out_of_memory(f"the exporter {ending}, which is how the system frees memory") from None
        except ChildDied as ending:
            with open(scratch / LOG, "a+b") as log:
                said = end_of_log(log, scratch.absolute())
            fix = "if it does so on any checkpoint, run `zoomake install --force export`"
            raise BuildError(f"the exporter {ending}", details=said, fix=fix) from None
        files = sorted(file for file in (scratch / OUTPUT).iterdir() if file.is_file())
        return {file.name: keep_as_blob(file, hash_file(file), destination.folder) for file in files}

    def shown(self) -> str:
        return f"the export of {self.hf or self.path}"

    def provenance(self, model_sha256: str) -> dict[str, Any]:
        keys = {"hf": self.hf, "revision": self.revision, "path": portable(self.path), "export": True}
        keys |= {"task": self.task, "opset": self.opset, "exporter": EXPORTER.version, "sha256": model_sha256}
        return {name: value for name, value in keys.items() if value}

    def named_files(self) -> list[str]:
        return [self.path, posixpath.join(self.path, layout.CONFIG)] if self.path else []

    def _unpinned(self) -> BuildError:
        revision = self.revision or "main"
        pin = toml_pairs({"revision": Repository.read(self.hf, revision).commit})
        return BuildError(
            f'an export needs a commit as its revision, and "{revision}" is none',
            fix=f"run `zoomake pin MODEL`, or put this in the source: {pin}",
        )

    def _local_names(self) -> list[str]:
        fix = "name the folder that save_pretrained wrote, relative to the manifest"
        if os.path.isfile(self.path):
            raise BuildError(f"{self.path} is a file, and an export starts from a folder", fix=fix)
        if not os.path.isdir(self.path):
            raise no_file(self.path, fix)
        return _read_by_exporter(self.path, os.listdir(self.path))

    def _link(self, folder: Path) -> None:
        for name in self._local_names():
            (folder / name).symlink_to(Path(self.path, name).absolute())

    def _download(self, folder: Path) -> None:
        repository = Repository.read(self.hf, self.revision)
        for name in _read_by_exporter(self.hf, repository.files):
            sha256 = HubSource(self.hf, name, self.revision).download(folder, sha256=repository.files[name])
            os.replace(folder / blob_name(sha256), folder / name)


def _read_by_exporter(checkpoint: str, names: Collection[str]) -> list[str]:
    if layout.ADAPTER in names:
        raise BuildError(
            f"{checkpoint} holds an adapter, which the export would leave out",
            fix="merge it into its base model with peft's merge_and_unload, and save that in a folder of its own",
        )
    if not layout.is_checkpoint(names):
        lacking = "model.safetensors or pytorch_model.bin" if layout.CONFIG in names else layout.CONFIG
        raise BuildError(
            f"{checkpoint} is no checkpoint of transformers or timm: it has no {lacking}",
            fix="name one that save_pretrained wrote; export any other kind with a `command` source",
        )
    return [*layout.side_files(names).values(), *layout.weight_names(names)]
