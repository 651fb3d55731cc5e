"""Finding out what a source holds, before it is in the manifest: its graphs, their parts and their side files."""

import os
import posixpath
import sys
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import onnx

from pipeline.cli.common.pinning import pinned
from pipeline.engine.build import Build
from pipeline.engine.jobs.source import FilesJob
from pipeline.engine.plan import plan_jobs
from pipeline.engine.side_files import is_left_out
from pipeline.engine.zoo import Zoo
from pipeline.errors import BuildError
from pipeline.manifest.document import parse_document
from pipeline.manifest.editing import entry_text, name_for
from pipeline.manifest.formats import FORMATS
from pipeline.manifest.load import Vocabulary, load_manifest
from pipeline.onnx_io.reader import read_model
from pipeline.report.terminal import warn
from pipeline.sources import layout
from pipeline.sources.base import Destination, Source
from pipeline.sources.checkpoint import CheckpointSource
from pipeline.sources.hub import HubSource, Repository, RepositoryPage
from pipeline.sources.local import PathSource
from pipeline.sources.member import member_of, models_among, require_member
from pipeline.sources.url import UrlSource
from pipeline.store.cache import open_cache
from pipeline.store.digest import blob_name
from pipeline.store.file_types import archive_format
from pipeline.store.files import files_below
from pipeline.util.text import abridged
from pipeline.work.unpack import weight_files
from pipeline.work.workspace import StoredModel, Workspace

Given = UrlSource | HubSource | PathSource | RepositoryPage
Table = dict[str, Any]

_MOST_PARTS = 8
"""A repository with more graphs than this is a collection of models."""


@dataclass(frozen=True)
class Choice:
    """What the user has said about a source. A task or an opset asks for an export too."""

    member: str = ""
    export: bool = False
    task: str = ""
    opset: int = 0

    @property
    def wants_export(self) -> bool:
        return bool(self.export or self.task or self.opset)


@dataclass(frozen=True)
class Contents:
    source: Table
    """Its table in the manifest. Empty if each part has its own."""
    models: dict[str, StoredModel]
    """By part. A single model has an empty name."""
    parts: dict[str, Table] = field(default_factory=dict)
    files: dict[str, Table] = field(default_factory=dict)
    side_paths: dict[str, Path] = field(default_factory=dict)
    """Where each of `files` can be read for now."""
    downloads: list[Source] = field(default_factory=list)
    """The sources whose files lie in the workspace."""
    others: list[str] = field(default_factory=list)
    """Further members of a model with parts, which the user may want as side files."""
    other_graphs: list[str] = field(default_factory=list)
    """Those that were not chosen, such as quantized ones."""
    licence: str = ""

    @cached_property
    def graphs(self) -> dict[str, onnx.GraphProto]:
        return {part: read_model(stored.path).graph for part, stored in self.models.items()}


def find_contents(given: Given, choice: Choice, name: str, zoo: Zoo, workspace: Workspace) -> Contents:
    """`name` is the model's, under which an export is kept for the build."""
    if isinstance(given, RepositoryPage):
        repository = Repository.read(given.name, given.revision)
        graphs = [] if choice.wants_export else _graphs_in(repository, given.folder, choice.member)
        if graphs:
            return _from_repository(repository, graphs, workspace)
        checkpoint = CheckpointSource(repository.name, repository.commit, task=choice.task, opset=choice.opset)
        return replace(_exported(checkpoint, choice.member, name, zoo, workspace), licence=repository.licence)
    if isinstance(given, PathSource) and (choice.wants_export or _holds_only_a_checkpoint(given.path)):
        checkpoint = CheckpointSource(path=given.path, task=choice.task, opset=choice.opset)
        return _exported(checkpoint, choice.member, name, zoo, workspace)
    if choice.wants_export:
        raise BuildError("an export starts from a repository or a folder", fix="name that, and not one of its files")
    return _from_file_or_folder(given, choice.member, workspace)


def _holds_only_a_checkpoint(path: str) -> bool:
    names = os.listdir(path) if os.path.isdir(path) else []
    return (layout.CONFIG in names or layout.ADAPTER in names) and not models_among(list(files_below(path)))


def _graphs_in(repository: Repository, folder: str, member: str) -> list[str]:
    """The ONNX files to take. None, if the repository is to be exported."""
    if member:
        return [require_member(repository.name, repository.files, member)]
    inside = [
        name.removeprefix(f"{folder}/") for name in repository.files if not folder or name.startswith(f"{folder}/")
    ]
    graphs = [posixpath.join(folder, name) for name in layout.needed_graphs(models_among(inside))]
    if folder and not graphs:
        raise BuildError(f"{folder} in {repository.name} holds no .onnx file", fix="give the repository's own address")
    if len(graphs) > _MOST_PARTS:
        what = f"{repository.name} holds {len(graphs)} models"
        raise BuildError(what, details=abridged(graphs), fix="choose one with --member, or give its folder's address")
    return graphs


def _from_repository(repository: Repository, graphs: list[str], workspace: Workspace) -> Contents:
    def download(file: str) -> HubSource:
        source = HubSource(repository.name, FORMATS["inner-name"](file), repository.commit)
        return replace(source, sha256=source.download(workspace.folder, sha256=repository.files[file]))

    sources = {}
    for part, file in _part_names(graphs).items():
        source = download(file)
        sources[part] = pinned(source, workspace.folder, source.sha256)
    sides = layout.side_files(repository.files, posixpath.dirname(graphs[0]))
    side_sources = {name: download(file) for name, file in sides.items()}
    return Contents(
        _table(sources[""]) if "" in sources else {},
        {part: workspace.load(source, source.pins()) for part, source in sources.items()},
        parts={part: {"source": _table(source)} for part, source in sources.items() if part},
        files={name: _table(source) for name, source in side_sources.items()},
        side_paths={name: workspace.folder / blob_name(source.sha256) for name, source in side_sources.items()},
        downloads=[*sources.values(), *side_sources.values()],
        other_graphs=[name for name in models_among(repository.files) if name not in graphs],
        licence=repository.licence,
    )


def _exported(source: CheckpointSource, member: str, name: str, zoo: Zoo, workspace: Workspace) -> Contents:
    """The export is the very job that the build will have, so the build finds it done."""
    entry = parse_document(entry_text(name, {"source": _table(source)}, {}))
    jobs = plan_jobs(load_manifest(entry, Vocabulary({}, zoo.backends)), zoo.backends)
    job = next(job for job in jobs.values() if isinstance(job, FilesJob))
    build = Build(zoo, open_cache(zoo.manifest.cache, warn))
    if build.assess(job):
        print(f"exporting {source.hf or source.path}", file=sys.stderr, flush=True)
        if error := build.perform(job).error:
            error.where = ""  # it is in no manifest yet
            raise error
    context = build.freshness.context
    members = {member: Path(job.file(context, member)).absolute() for member in job.members(context)}
    return _from_members(source, member, members, workspace)


def _from_file_or_folder(source: UrlSource | HubSource | PathSource, member: str, workspace: Workspace) -> Contents:
    folder = workspace.folder
    if isinstance(source, PathSource):
        path = Path(source.path)
        if not path.is_dir() and not (path.is_file() and archive_format(path)) and not member:
            return Contents(_table(source), {"": workspace.load_file(path)})
        return _from_members(source, member, _members(source, folder), workspace)
    if isinstance(source, HubSource):
        source = source.download_at_commit(folder)
    else:
        source = replace(source, sha256=source.download(folder))
    if not member and archive_format(folder / blob_name(source.sha256)):
        members = _members(source, folder)
        if len(models_among(members)) > 1:
            return replace(_from_members(source, "", members, workspace), downloads=[source])
    source = pinned(source, folder, source.sha256)
    return Contents(_table(source), {"": workspace.load(source, source.pins())}, downloads=[source])


def _members(source: Source, folder: Path) -> dict[str, Path]:
    if os.path.isdir(root := source.local_model()):
        return {Path(file).relative_to(root).as_posix(): Path(file) for file in files_below(root)}
    return source.obtain_members(Destination(folder, folder / "scratch", {pin: pin for pin in source.pins()}))


def _from_members(source: Source, member: str, members: Mapping[str, Path], workspace: Workspace) -> Contents:
    graphs = [require_member(source.shown(), members, member)] if member else models_among(members)
    if not graphs:
        raise BuildError(f"{source.shown()} holds no .onnx file", fix="name the model with --member")
    is_pretrained = _is_pretrained(members)
    graphs = layout.needed_graphs(graphs) if is_pretrained and not member else graphs
    sides = layout.side_files(members, posixpath.dirname(graphs[0])) if is_pretrained else {}
    parts = _part_names(graphs)
    used = {*graphs, *sides.values(), *(name for graph in graphs for name in weight_files(members[graph], graph))}
    others = [name for name in sorted(members) if name not in used and not is_left_out(name)]
    return Contents(
        _table(source) | ({"member": graphs[0]} if "" in parts else {}),
        {part: workspace.load(member_of(source, name), members=members) for part, name in parts.items()},
        parts={part: {"member": name} for part, name in parts.items() if part},
        files={name: {"member": file} for name, file in sides.items()},
        side_paths={name: members[file] for name, file in sides.items()},
        others=[] if "" in parts or is_pretrained else others,
        other_graphs=[] if member else [name for name in models_among(members) if name not in graphs],
    )


def _is_pretrained(names: Collection[str]) -> bool:
    """Whether the files are laid out as optimum writes them."""
    graphs = {posixpath.basename(name) for name in names}
    return layout.CONFIG in names and bool(graphs & {"model.onnx", layout.ENCODER, layout.MERGED_DECODER})


def _part_names(members: list[str]) -> dict[str, str]:
    """By the files' names, or else by their folders, or else by their whole paths. A single one is no part."""
    if len(members) == 1:
        return {"": members[0]}
    for texts in (map(posixpath.basename, members), map(posixpath.dirname, members), members):
        names = list(map(name_for, texts))
        if len({name.casefold() for name in names}) == len(members):
            return dict(zip(names, members, strict=True))
    return {f"{name_for(member)[:90]}-{number}": member for number, member in enumerate(members, 1)}


def _table(source: Any) -> Table:
    return {key: value for key, value in asdict(source).items() if value}
