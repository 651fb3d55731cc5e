"""Add a model to models.toml, with the steps that cure its backends' complaints.

A download gets its hash pinned, a checkpoint is exported, and both are kept for the build. Several graphs become the
parts of one model. The rest of the manifest stays as it is.
"""

import argparse
import contextlib
import os
import re
import shlex
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from pipeline.cli.common.contents import Choice, Contents, Given, find_contents
from pipeline.cli.common.credentials import with_references
from pipeline.cli.common.cure_search import cure
from pipeline.cli.common.image_size import published_dims, with_dims
from pipeline.cli.common.new_zoo import DODO, create_missing, zoo_files
from pipeline.cli.common.options import BACKEND_HELP, add_rules_only_option, backend_named
from pipeline.cli.common.output import report
from pipeline.cli.common.pinning import keep_downloads
from pipeline.cli.common.proposed_gate import Data, data_at, propose_gate
from pipeline.engine.zoo import Zoo, open_zoo
from pipeline.errors import BuildError
from pipeline.manifest.data_kinds import CONFIG, PREPROCESSOR, TOKENIZER
from pipeline.manifest.document import parse_document
from pipeline.manifest.editing import TargetKeys, append_entry, entry_text, name_for, require_unedited, table_text
from pipeline.manifest.formats import FORMATS, hide_address
from pipeline.manifest.names import RESERVED_NAMES, check_names
from pipeline.report.terminal import warn
from pipeline.search.cures.advice import remarks
from pipeline.search.cures.search import Cure
from pipeline.sources.address import file_name
from pipeline.sources.hub import HubSource, RepositoryPage, parse_hub_address, repository_named
from pipeline.sources.local import PathSource
from pipeline.sources.url import UrlSource
from pipeline.sources.variables import REFERENCE
from pipeline.util.paths import MANIFEST_FILE
from pipeline.util.text import shortened
from pipeline.util.toml_text import toml_pairs
from pipeline.work.workspace import zoo_workspace

EXAMPLE = """
zoomake add openai/whisper-tiny --backend onnxruntime --data clips/
zoomake add runs/best --name reviews --data reviews.csv
zoomake add https://example.org/yolo-depth.onnx --backend ax637
zoomake add exports/model.onnx --name detector --backend tensorrt --backend opencv
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source",
        metavar="SOURCE",
        help="OWNER/NAME on the Hugging Face Hub, an address, or the path of a model, a checkpoint or an archive",
    )
    parser.add_argument("-b", "--backend", action="append", help=f"{BACKEND_HELP}; may be repeated (default: onnx)")
    parser.add_argument("--data", metavar="PATH", help="images, clips, text or an .npz, to check and score it on")
    parser.add_argument("--name", help="the model's name in the zoo (default: from the repository's or the file's)")
    parser.add_argument("--member", default="", help="the one model to take from a repository, an archive or a folder")
    parser.add_argument("--export", action="store_true", help="export the checkpoint, even if it has ONNX files")
    parser.add_argument("--task", default="", help="optimum's task to export it for (default: what it was saved for)")
    parser.add_argument("--opset", type=int, default=0, help="the opset to export it to (default: optimum's)")
    parser.add_argument("--license", default="", help="the model's licence (default: that of its repository)")
    add_rules_only_option(parser)


def run(arguments: argparse.Namespace) -> int:
    member = arguments.member and FORMATS["inner-name"](arguments.member)
    given = _given(arguments.source, member)
    data = None if arguments.data is None else data_at(_path(arguments.data))
    if data or isinstance(given, RepositoryPage):
        _start_zoo_in_new_folder()
    with open_zoo(writable=True) as zoo:
        backends = [backend_named(word, zoo.backends) for word in arguments.backend or ()]
        name = _free_name(_names_for(given, member) if arguments.name is None else [arguments.name], zoo)
        workspace = zoo_workspace()
        choice = Choice(member, arguments.export, arguments.task.strip(), arguments.opset)
        found = find_contents(given, choice, name, zoo, workspace)
        dims = {part: published_dims(graph, found.side_paths) for part, graph in found.graphs.items()}
        data_sets, checks, warnings = _checks_on(data, found, name, zoo) if data else ({}, {}, [])
        part_tables = {part: dict(table) for part, table in found.parts.items()}
        for part in () if data else filter(dims.get, dims):
            (part_tables[part] if part else checks)["verify"] = {"dims": dims[part]}
        seek = partial(cure, workspace, plugins=zoo.manifest.plugins, rules_only=arguments.rules_only)
        cures = {
            backend.name: {part: seek(stored, backend, {}) for part, stored in found.models.items()}
            for backend in backends
        }
        for by_part in cures.values():
            by_part |= {part: replace(each, steps=with_dims(each.steps, dims[part])) for part, each in by_part.items()}
        written = {
            backend: {part: TargetKeys(each.steps, guessed=each.options) for part, each in by_part.items()}
            for backend, by_part in cures.items()
        }
        source, downloads, variables = dict(found.source), found.downloads, dict[str, str]()
        if "url" in source:
            source["url"], variables = with_references(source["url"], name)
            downloads = [replace(each, url=source["url"]) for each in downloads if isinstance(each, UrlSource)]
        keep_downloads(zoo, downloads, workspace.folder, name)
        require_unedited(zoo.manifest, name)
        keys = {"source": source, "license": arguments.license or found.licence}
        keys |= {"parts": part_tables, "files": found.files, **checks}
        tables = [table_text(["data", data_set], table) for data_set, table in data_sets.items()]
        entry = "\n".join([*tables, entry_text(name, keys, written)])
        append_entry(entry)
    targets = {}
    for backend, by_part in cures.items():
        told = {part: _described(each) for part, each in by_part.items()}
        passes = all(each["passes"] for each in told.values())
        targets[backend] = told.get("", {"steps": [], "passes": passes, "parts": told})
        for part, each in by_part.items():
            warnings += [f"{', '.join(filter(None, [backend, part]))}: {remark}" for remark in remarks(each)]
    lines = [f"added to {MANIFEST_FILE}:", "", *entry.split("\n"), f"`doit {shlex.quote(f'build:{name}')}` builds it"]
    lines += [f"to download it again, set {variable} to {meaning}" for variable, meaning in variables.items()]
    if found.other_graphs:
        lines.append(f"the source also has {shortened(found.other_graphs)}; --member takes one of those instead")
    if found.others:
        example = toml_pairs({"files": {found.others[0]: {"member": found.others[0]}}})
        lines.append(f"the source also has {shortened(found.others)}; to ship such a file, add {example}")
    document = {"model": name, "source": source, "targets": targets, "variables": list(variables), "warnings": warnings}
    parts = {part: table.get("member") or table["source"]["file"] for part, table in found.parts.items()}
    optional = {"parts": parts, "files": found.files, "data": data_sets, **checks}
    report(arguments, document | {key: value for key, value in optional.items() if value}, lines)
    warn(*warnings)
    return 0


def _start_zoo_in_new_folder() -> None:
    """Not inside another zoo, and not beside any TOML or dodo.py, which show that the folder has a purpose already."""
    here = Path.cwd()
    is_inside = any(os.path.lexists(folder / MANIFEST_FILE) for folder in here.parents)
    if not is_inside and not any(".toml" in name.lower() or name == DODO for name in os.listdir()):
        print(f"starting a zoo here: {', '.join(create_missing(zoo_files(b'')))}", file=sys.stderr)


def _described(cure: Cure) -> dict[str, Any]:
    return {"steps": cure.steps, "passes": cure.passes} | ({"options": cure.options} if cure.options else {})


def _checks_on(data: Data, found: Contents, model: str, zoo: Zoo) -> tuple[dict[str, Any], dict[str, Any], list[str]]:
    """The data sets to declare, the model's `verify` and `accuracy`, and what the user has yet to do."""
    taken = parse_document(zoo.manifest.text).get("data", {})
    name = next(name for name in (model, *(f"{model}-{n}" for n in range(2, len(taken) + 2))) if name not in taken)
    data_sets = {} if data.kind == "npz" else {name: {data.kind: data.path}}
    inputs = {"inputs": f"data:{name}" if data_sets else data.path}
    gate, warning = propose_gate(data, found.graphs, found.side_paths.get(CONFIG))
    warnings = [warning] if warning else []
    needed = TOKENIZER if data.kind == "text" else PREPROCESSOR
    if data_sets and needed not in found.files:
        keys = {"text": "`tokenizer`", "audio": "`preprocessor`", "images": "`scale`, `mean`, `std` and `fit`"}
        warnings.append(f"the model has no {needed}, so give the data set {keys[data.kind]}")
    return data_sets, {"verify": inputs, "accuracy": gate and inputs | gate}, warnings


def _given(word: str, member: str) -> Given:
    if "://" in word or REFERENCE.match(word):
        found = parse_hub_address(FORMATS["uri"](word))
        if isinstance(found, RepositoryPage):
            return found
        if isinstance(found, HubSource) and not member:
            return replace(found, file=FORMATS["inner-name"](found.file))
        url = found.model_addresses()[0] if isinstance(found, HubSource) else found  # `hf` has no `member`
        return UrlSource(url, member=member)
    if not os.path.lexists(word.partition("/")[0]):  # a mistyped path is not sent to the Hub
        if re.match(r"(localhost|[\w-]+(\.[\w-]+)+)(:\d+)?/", word):
            raise BuildError(
                f"{hide_address(word)} is no file", fix="if it is an address, begin it with https:// or http://"
            )
        if repository := repository_named(word):
            return repository
    return PathSource(_path(word))


def _path(word: str) -> str:
    path = Path(FORMATS["path"](word))
    return path.relative_to(Path.cwd()).as_posix() if path.is_relative_to(Path.cwd()) else FORMATS["path"](word)


def _names_for(source: Given, member: str) -> list[str]:
    """The names to try in turn. On the Hub most files are called model.onnx."""
    if isinstance(source, RepositoryPage):
        return [source.name.rpartition("/")[2].lower()]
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
