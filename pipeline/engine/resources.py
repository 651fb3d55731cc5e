"""What jobs work with: the journal, the hashes of files, the workers, and the zoo's steps and backends."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

from pipeline.api import Changes
from pipeline.backends.registry import BackendInfo
from pipeline.data.folder import class_folders, files_read
from pipeline.engine.code import Code
from pipeline.engine.keys import Inputs, add_file_part, part_of
from pipeline.engine.own_code import backend_code
from pipeline.engine.provenance import arguments_of
from pipeline.engine.side_files import Listing, list_side_files
from pipeline.engine.step_registry import StepInfo
from pipeline.engine.workers import Workers
from pipeline.errors import BuildError, no_file
from pipeline.manifest.data_kinds import DataSet, TextFile
from pipeline.manifest.formats import possible_paths
from pipeline.manifest.model import Manifest, StepUse
from pipeline.manifest.validation import Schema, map_paths
from pipeline.onnx_io.limits import refuse_oversized
from pipeline.plugins.import_paths import is_installed
from pipeline.sources.redaction import Redactor, without_folder
from pipeline.sources.variables import fill_known
from pipeline.store.files import files_reachable
from pipeline.store.hashes import FileHashes, stamp
from pipeline.store.journal import Journal
from pipeline.store.modes import is_executable
from pipeline.util.paths import portable
from pipeline.work import read_locations

T = TypeVar("T")
_SCANNED_BYTES = 1 << 20
_LOCATION = re.compile(b"\0*".join(bytes([letter]) for letter in b"location"))


@dataclass(eq=False)
class Resources:
    journal: Journal
    workers: Workers
    hashes: FileHashes
    code: Code
    steps: Mapping[str, StepInfo]
    backends: Mapping[str, BackendInfo]
    manifest: Manifest
    _answers: dict[tuple[str, str], Any] = field(default_factory=dict, init=False)

    def answer(self, question: str, subject: str, work_out: Callable[[], T]) -> T:
        """What many jobs ask alike, such as the hash of a large folder. It is kept until `forget_answers`."""
        answers = self._answers  # one that another thread outdates meanwhile is dropped with the rest
        if (question, subject) not in answers:
            answers[question, subject] = work_out()
        found: T = answers[question, subject]
        return found

    def forget_answers(self) -> None:
        """Call this after any task, since it may have written files."""
        self._answers = {}

    def side_files(self, path: str) -> Listing:
        return self.answer("side files", path, lambda: list_side_files(path, self._model_names))

    @cached_property
    def _model_names(self) -> set[str]:
        return {model.name for model in self.manifest.models}

    @cached_property
    def redactor(self) -> Redactor:
        """It knows the secrets of every model, since any job can print the whole environment."""
        return Redactor(arguments_of(self.manifest))

    def changes(self, step: StepUse) -> Changes:
        """How far the step may move the model's results."""
        return step.parameters["changes"] if step.use == "command" else self.steps[step.use].changes

    def model_files(self, path: str) -> list[str]:
        """A local model, and the files that hold its weights."""
        refuse_oversized(path)
        sha256 = self.hashes.of(path)
        if not sha256:
            raise _missing(path)
        known = self.journal.tables["locations"].get(sha256)
        if known is None:
            plain = os.path.getsize(path) < _SCANNED_BYTES and not _LOCATION.search(Path(path).read_bytes())
            known = [] if plain else self.workers.call(read_locations, path)
            if self.hashes.of(path) == sha256:
                self.journal.put("locations", sha256, known)
        return [path, *(os.path.join(os.path.dirname(path), location) for location in known)]


@dataclass(slots=True)
class KeyBuilder(Inputs):
    """A job's inputs, with the means to add the user's files to them by content."""

    resources: Resources = field(kw_only=True)

    def add_file(self, path: str) -> None:
        """A file, or all the files in a folder."""
        self.stamps[path], sha256 = self.resources.hashes.stamped(path)
        add_file_part(self.parts, "file", path, sha256 or self._hash_all("files", path, partial(_hash_folder, path)))

    def add_side_files(self, path: str) -> Listing:
        """A side file, or all that a side folder ships."""
        listing = self.resources.side_files(path)
        add_file_part(self.parts, "file", path, self._hash_all("side hashes", path, partial(_hash_listing, listing)))
        return listing

    def track(self, source: str | DataSet) -> object:
        """Add a file, or each file of a data set. Returns what stands for `source` in a part of the key."""
        if not isinstance(source, DataSet):
            self.add_file(source)
            return portable(source)
        if isinstance(source, TextFile):
            self.add_file(source.path)
        else:
            sha256 = self._hash_all(source.kind, source.path, partial(_hash_samples, source))
            add_file_part(self.parts, f"the {source.kind} in", source.path, sha256)
        for path in source.other_files:
            self.add_file(path)
        self.parts |= self.resources.code.versions(source.libraries)
        paths = {key: portable(value) for key, value in vars(source).items() if isinstance(value, str)}
        return vars(source) | paths | {"side_files": {name: portable(path) for name, path in source.side_files.items()}}

    def _hash_all(self, question: str, path: str, work_out: Callable[[FileHashes], tuple[str, dict[str, str]]]) -> str:
        """`work_out` gives one hash for all the files at `path`, and each one's stamp."""
        sha256, stamps = self.resources.answer(question, path, partial(work_out, self.resources.hashes))
        self.stamps.update(stamps)
        return sha256

    def add_model(self, path: str) -> None:
        for file in self.resources.model_files(path):
            self.add_file(file)

    def add_values(self, role: str, values: Mapping[str, Any], schema: Schema) -> None:
        """A step's parameters or a backend's options, with the content of each file that they name."""
        for name, value in map_paths(values, schema, self.track, self.track).items():
            self.parts[f'{role} "{name}"'] = part_of(value)

    def add_backend_code(self, backend: BackendInfo, libraries: Sequence[str]) -> None:
        """The code of a job that calls a backend."""
        code = self.resources.code
        self.add(code.of_own(backend_code("" if backend.plugin else backend.home), libraries))
        if backend.plugin:
            self.add(code.of_file(backend.plugin))

    def add_command(self, arguments: Sequence[str], deps: Sequence[str]) -> None:
        code = self.resources.code
        named = [name for argument in arguments for name in possible_paths(argument) if os.path.isfile(name)]
        # A file's content counts, and not the folder that it is in.
        shown = [a if not any(a.endswith(name) for name in named) else without_folder(a) for a in arguments]
        self.parts["the command"] = part_of(shown)
        for path in sorted({*named, *deps}):
            if path.endswith(".py") and os.path.isfile(path) and not is_installed(path):
                self.add(code.of_file(path))
            else:
                self.add_file(path)
        for number, argument in enumerate(arguments, 1):
            filled = fill_known(argument)
            for path in filter(os.path.isfile, possible_paths(filled) if filled != argument else ()):
                # A variable's value may name a file. Its content counts, and its name stays out of the key.
                is_script = path.endswith(".py") and not is_installed(path)
                content = sorted(code.of_file(path).parts.values()) if is_script else self.resources.hashes.of(path)
                self.parts[f"the file in argument {number}"] = part_of(content)
        if "-m" in arguments[1:-1] and "python" in os.path.basename(arguments[0]):
            self.add(code.of_module(arguments[arguments.index("-m") + 1]))


def _hash_folder(path: str, hashes: FileHashes) -> tuple[str, dict[str, str]]:
    if not os.path.isdir(path):
        raise _missing(path)
    contents, stamps = [], {}
    for file, content in files_reachable(path):
        if not content:  # else it is a second way into a folder, and stands for that folder's first place
            stamps[file], content = hashes.stamped(file)
        contents.append([Path(file).relative_to(path).as_posix(), content])
    return part_of(contents), stamps


def _hash_samples(data: DataSet, hashes: FileHashes) -> tuple[str, dict[str, str]]:
    files, folders = files_read(data), class_folders(data)
    contents = [folders]
    # A folder's stamp tells if a sample is added while the job runs.
    stamps = {folder: stamp(folder) for folder in {data.path, *(os.path.dirname(file.path) for file in files)}}
    for file in files:
        stamps[file.path], sha256 = hashes.stamped(file.path)
        contents.append([file.name, sha256])
    return part_of(contents), stamps


def _hash_listing(listing: Listing, hashes: FileHashes) -> tuple[str, dict[str, str]]:
    contents, stamps = [], {folder: stamp(folder) for folder in listing.folders}
    for name, file in sorted(listing.files.items()):
        stamps[file], sha256 = hashes.stamped(file)
        contents.append([name, sha256, is_executable(file)])
    return part_of(contents), stamps


def _missing(path: str) -> BuildError:
    return no_file(path, "put the file there, or correct the path, which is relative to the manifest")
