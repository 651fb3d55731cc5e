"""Add a model to models.toml, with the steps that cure its backends' complaints.

A download gets its hash pinned, and is kept for the build. Several models in one archive or folder become the parts
of one model. The rest of the manifest stays as it is.
"""

import argparse
import contextlib
import os
import posixpath
import re
import shlex
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline.cli.common.credentials import with_references
from pipeline.cli.common.options import BACKEND_HELP, add_rules_only_option, backend_named
from pipeline.cli.common.output import add_json_option, report
from pipeline.engine.side_files import is_left_out
from pipeline.engine.zoo import Zoo, open_zoo
from pipeline.errors import BuildError
from pipeline.manifest.formats import FORMATS, hide_address
from pipeline.manifest.names import RESERVED_NAMES, check_names
from pipeline.report.terminal import warn
from pipeline.sources.address import file_name
from pipeline.sources.base import Destination, Source
from pipeline.sources.hub import HubSource, parse_hub_address
from pipeline.sources.local import PathSource
from pipeline.sources.member import member_of, models_among, require_member
from pipeline.sources.url import UrlSource
from pipeline.sources.variables import REFERENCE
from pipeline.store.digest import blob_name
from pipeline.store.file_types import archive_format
from pipeline.store.files import files_below
from pipeline.util.paths import MANIFEST_FILE
from pipeline.util.text import shortened
from pipeline.util.toml_text import toml_pairs

if TYPE_CHECKING:
    from pipeline.search.cures.search import Cure
    from pipeline.work.workspace import StoredModel, Workspace

EXAMPLE = """
zoomake add https://example.org/yolo-depth.onnx --backend ax637
zoomake add https://huggingface.co/Xenova/all-MiniLM-L6-v2/blob/main/onnx/model.onnx
zoomake add exports/model.onnx --name detector --backend tensorrt --backend opencv
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="URL_OR_PATH", help="a model, or a folder, zip or tar of one or more")
    parser.add_argument("-b", "--backend", action="append", help=f"{BACKEND_HELP}; may be repeated (default: onnx)")
    parser.add_argument("--name", help="the model's name in the zoo (default: from the file's)")
    parser.add_argument("--member", default="", help="the one model to take from an archive or a folder")
    parser.add_argument("--license", default="", help="the model's licence")
    add_rules_only_option(parser)
    add_json_option(parser)


def run(arguments: argparse.Namespace) -> int:
    from pipeline.cli.common.cure_search import cure
    from pipeline.cli.common.pinning import keep_downloads
    from pipeline.manifest.editing import TargetKeys, append_entry, entry_text, require_unedited
    from pipeline.search.cures.advice import remarks
    from pipeline.work.workspace import zoo_workspace

    member = arguments.member and FORMATS["inner-name"](arguments.member)
    source = _source(arguments.source, member)
    with open_zoo(writable=True) as zoo:
        backends = [backend_named(word, zoo.backends) for word in arguments.backend or ()]
        name = _free_name(_names_for(source, member) if arguments.name is None else [arguments.name], zoo)
        workspace = zoo_workspace()
        found = _obtain(source, member, workspace)
        seek = partial(cure, workspace, plugins=zoo.manifest.plugins, rules_only=arguments.rules_only)
        cures = {
            backend.name: {part: seek(stored, backend, {}) for part, stored in found.models.items()}
            for backend in backends
        }
        written = {
            backend: {part: TargetKeys(each.steps, guessed=each.options) for part, each in by_part.items()}
            for backend, by_part in cures.items()
        }
        if found.source.pins():
            keep_downloads(zoo, found.source, workspace.folder, name)
        require_unedited(zoo.manifest, name)
        keys, variables = dict(found.keys), dict[str, str]()
        if "url" in keys:
            keys["url"], variables = with_references(keys["url"], name)
        append_entry(entry_text(name, keys, arguments.license, written, found.parts))
    targets, warnings = {}, []
    for backend, by_part in cures.items():
        told = {part: _described(each) for part, each in by_part.items()}
        passes = all(each["passes"] for each in told.values())
        targets[backend] = told.get("", {"steps": [], "passes": passes, "parts": told})
        for part, each in by_part.items():
            warnings += [f"{', '.join(filter(None, [backend, part]))}: {remark}" for remark in remarks(each)]
    shown = entry_text(name, keys, arguments.license, written, found.parts).split("\n")
    lines = [f"added to {MANIFEST_FILE}:", "", *shown, f"`doit {shlex.quote(f'build:{name}')}` builds it"]
    lines += [f"to download it again, set {variable} to {meaning}" for variable, meaning in variables.items()]
    if found.others:
        example = toml_pairs({"files": {found.others[0]: {"member": found.others[0]}}})
        lines.append(f"the source also has {shortened(found.others)}; to ship such a file, add {example}")
    document = {"model": name, "source": keys, "targets": targets, "variables": list(variables), "warnings": warnings}
    report(arguments, document | ({"parts": found.parts} if found.parts else {}), lines)
    warn(*warnings)
    return 0


def _described(cure: "Cure") -> dict[str, Any]:
    return {"steps": cure.steps, "passes": cure.passes} | ({"options": cure.options} if cure.options else {})


@dataclass(frozen=True)
class _Found:
    """What a source turned out to hold."""

    source: Source
    keys: dict[str, Any]
    """Its table in the manifest."""
    models: dict[str, "StoredModel"]
    """By part. A single model has an empty name."""
    parts: dict[str, str] = field(default_factory=dict)
    """The member that each part is."""
    others: list[str] = field(default_factory=list)
    """The members of a model with parts that may be its side files."""


def _obtain(source: UrlSource | HubSource | PathSource, member: str, workspace: "Workspace") -> _Found:
    from pipeline.cli.common.pinning import pinned

    folder = workspace.folder
    if isinstance(source, PathSource):
        path = Path(source.path)
        if not path.is_dir() and not (path.is_file() and archive_format(path)) and not member:
            return _Found(source, _keys(source), {"": workspace.load_file(path)})
        return _from_members(source, member, _members(source, folder), workspace)
    if isinstance(source, HubSource):
        source = source.download_at_commit(folder)
    else:
        source = replace(source, sha256=source.download(folder))
    if not member and archive_format(folder / blob_name(source.sha256)):
        members = _members(source, folder)
        if len(models_among(members)) > 1:
            return _from_members(source, "", members, workspace)
    source = pinned(source, folder, source.sha256)
    return _Found(source, _keys(source), {"": workspace.load(source, source.pins())})


def _members(source: Source, folder: Path) -> dict[str, Path]:
    if os.path.isdir(root := source.local_model()):
        return {Path(file).relative_to(root).as_posix(): Path(file) for file in files_below(root)}
    return source.obtain_members(Destination(folder, folder / "scratch", {pin: pin for pin in source.pins()}))


def _from_members(source: Source, member: str, members: dict[str, Path], workspace: "Workspace") -> _Found:
    from pipeline.work.unpack import weight_files

    models = [require_member(source.shown(), members, member)] if member else models_among(members)
    if not models:
        raise BuildError(f"{source.shown()} holds no .onnx file", fix="name the model with --member")
    parts = _part_names(models) if len(models) > 1 else {"": models[0]}
    stored = {part: workspace.load(member_of(source, name), members=members) for part, name in parts.items()}
    if "" in parts:
        return _Found(source, _keys(source) | {"member": models[0]}, stored)
    used = {*models, *(name for model in models for name in weight_files(members[model], model))}
    others = [name for name in sorted(members) if name not in used and not is_left_out(name)]
    return _Found(source, _keys(source), stored, parts, others)


def _part_names(members: list[str]) -> dict[str, str]:
    """By the files' names, or else by their folders, or else by their whole paths."""
    from pipeline.manifest.editing import name_for

    for texts in (map(posixpath.basename, members), map(posixpath.dirname, members), members):
        names = list(map(name_for, texts))
        if len({name.casefold() for name in names}) == len(members):
            return dict(zip(names, members, strict=True))
    return {f"{name_for(member)[:90]}-{number}": member for number, member in enumerate(members, 1)}


def _keys(source: Any) -> dict[str, Any]:
    return {key: value for key, value in asdict(source).items() if value}


def _source(word: str, member: str) -> UrlSource | HubSource | PathSource:
    if "://" in word or REFERENCE.match(word):
        found = parse_hub_address(FORMATS["uri"](word))
        if isinstance(found, HubSource) and not member:
            return replace(found, file=FORMATS["inner-name"](found.file))
        url = found.model_addresses()[0] if isinstance(found, HubSource) else found  # `hf` has no `member`
        return UrlSource(url, member=member)
    if re.match(r"(localhost|[\w-]+(\.[\w-]+)+)(:\d+)?/", word) and not Path(word.partition("/")[0]).exists():
        raise BuildError(
            f"{hide_address(word)} is no file", fix="if it is an address, begin it with https:// or http://"
        )
    path = FORMATS["path"](word)
    is_inside = Path(path).is_relative_to(Path.cwd())
    return PathSource(Path(path).relative_to(Path.cwd()).as_posix() if is_inside else path)


def _names_for(source: UrlSource | HubSource | PathSource, member: str) -> list[str]:
    """The names to try in turn. On the Hub most files are called model.onnx."""
    from pipeline.manifest.editing import name_for

    if isinstance(source, HubSource):
        file, repository = Path(source.file).name, Path(source.hf).name
        return [name_for(file), name_for(repository), name_for(f"{repository}-{file}")]
    file = member or (os.path.abspath(source.path) if isinstance(source, PathSource) else file_name(source.url))
    return [name_for(Path(file).name)]


def _free_name(candidates: list[str], zoo: Zoo) -> str:
    for name in candidates[:-1]:
        with contextlib.suppress(BuildError):
            return _require_free(name, zoo)
    return _require_free(candidates[-1], zoo)


def _require_free(name: str, zoo: Zoo) -> str:
    names = [model.name for model in zoo.manifest.models]
    try:
        if name in names:
            raise BuildError(f'the zoo has a model "{name}" already')
        check_names("model", [*names, name], "", RESERVED_NAMES)
    except BuildError as error:
        error.fix = 'give another name with --name, of letters, digits, "_" and "-"'
        raise
    return name
