"""Add a model to models.toml, with the steps that cure its backends' complaints.

A download gets its hash pinned, and is kept for the build. The rest of the manifest stays as it is.
"""

import argparse
import contextlib
import re
import shlex
from dataclasses import asdict, replace
from pathlib import Path

from pipeline.cli.common.options import BACKEND_HELP, backend_named
from pipeline.cli.common.output import add_json_option, report
from pipeline.engine.zoo import Zoo, open_zoo
from pipeline.errors import BuildError
from pipeline.manifest.formats import FORMATS, hide_address
from pipeline.manifest.names import RESERVED_NAMES, check_names
from pipeline.report.terminal import warn
from pipeline.sources.address import file_name, public_url
from pipeline.sources.hub import HubSource, parse_hub_address
from pipeline.sources.local import PathSource
from pipeline.sources.url import UrlSource
from pipeline.util.paths import MANIFEST_FILE

EXAMPLE = """
zoomake add https://example.org/yolo-depth.onnx --backend ax637
zoomake add https://huggingface.co/Xenova/all-MiniLM-L6-v2/blob/main/onnx/model.onnx
zoomake add exports/model.onnx --name detector --backend tensorrt --backend opencv
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="URL_OR_PATH", help="a model, or the address of a zip or tar that holds one")
    parser.add_argument("-b", "--backend", action="append", help=f"{BACKEND_HELP}; may be repeated (default: onnx)")
    parser.add_argument("--name", help="the model's name in the zoo (default: from the file's)")
    parser.add_argument("--member", default="", help="the model's name inside the archive, if that holds several")
    parser.add_argument("--license", default="", help="the model's licence")
    add_json_option(parser)


def run(arguments: argparse.Namespace) -> int:
    from pipeline.cli.common.cure_search import cure
    from pipeline.cli.common.pinning import keep_downloads, pinned
    from pipeline.cli.common.workspace import zoo_workspace
    from pipeline.manifest.editing import append_entry, entry_text

    source = _source(arguments.source, arguments.member)
    with open_zoo(writable=True) as zoo:
        backends = [backend_named(word, zoo.backends) for word in arguments.backend or ()]
        name = _free_name(_names_for(source) if arguments.name is None else [arguments.name], zoo)
        workspace = zoo_workspace()
        if isinstance(source, HubSource):
            source = source.download_at_commit(workspace.folder)
            source = pinned(source, workspace.folder, source.sha256)
        elif isinstance(source, UrlSource):
            source = pinned(source, workspace.folder)
        if isinstance(source, PathSource):
            stored = workspace.load_file(Path(source.path))
        else:
            stored = workspace.load(source, source.pins())
        cures = {backend.name: cure(workspace, stored, backend, {}) for backend in backends}
        keys = {key: value for key, value in asdict(source).items() if value}
        steps = {backend: found.steps for backend, found in cures.items()}
        if source.pins():
            keep_downloads(zoo, source, workspace.folder, name)
        append_entry(entry_text(name, keys, arguments.license, steps))
    warnings = [f"{backend}: {remark}" for backend, found in cures.items() for remark in found.remarks]
    if isinstance(source, UrlSource) and public_url(source.url) != source.url:
        keys["url"] = public_url(source.url)
        warnings.append(f"{MANIFEST_FILE} holds the whole address; if a part of it is secret, do not share the file")
    targets = {backend: {"steps": found.steps, "passes": not found.after.broken} for backend, found in cures.items()}
    shown = entry_text(name, keys, arguments.license, steps).split("\n")
    lines = [f"added to {MANIFEST_FILE}:", "", *shown, f"`doit {shlex.quote(f'build:{name}')}` builds it"]
    report(arguments, {"model": name, "source": keys, "targets": targets, "warnings": warnings}, lines)
    warn(*warnings)
    return 0


def _source(word: str, member: str) -> UrlSource | HubSource | PathSource:
    if "://" in word:
        found = parse_hub_address(FORMATS["uri"](word))
        if isinstance(found, HubSource) and not member:
            return replace(found, file=FORMATS["inner-name"](found.file))
        url = found.model_addresses()[0] if isinstance(found, HubSource) else found  # `hf` has no `member`
        return UrlSource(url, member=member and FORMATS["inner-name"](member))
    if member:
        raise BuildError("--member is for an archive that is downloaded", fix="unpack it, and add the model's file")
    if re.match(r"(localhost|[\w-]+(\.[\w-]+)+)(:\d+)?/", word) and not Path(word.partition("/")[0]).exists():
        raise BuildError(
            f"{hide_address(word)} is no file", fix="if it is an address, begin it with https:// or http://"
        )
    path = FORMATS["path"](word)
    is_inside = Path(path).is_relative_to(Path.cwd())
    return PathSource(Path(path).relative_to(Path.cwd()).as_posix() if is_inside else path)


def _names_for(source: UrlSource | HubSource | PathSource) -> list[str]:
    """The names to try in turn. On the Hub most files are called model.onnx."""
    from pipeline.manifest.editing import name_for

    if isinstance(source, HubSource):
        file, repository = Path(source.file).name, Path(source.hf).name
        return [name_for(file), name_for(repository), name_for(f"{repository}-{file}")]
    file = source.path if isinstance(source, PathSource) else source.member or file_name(source.url)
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
