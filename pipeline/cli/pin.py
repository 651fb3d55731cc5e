"""Download a model again, with its parts and side files, and write the hash of what arrives into models.toml.

Use it when you trust a change at the source, or have changed the address. An export gets the commit of its
branch. The manifest keeps its comments.
"""

import argparse
from dataclasses import replace
from typing import Any

from pipeline.cli.common.output import report
from pipeline.cli.common.pinning import keep_downloads, pinned
from pipeline.engine.zoo import open_zoo
from pipeline.errors import BuildError, unknown
from pipeline.manifest.editing import require_unedited, set_source_keys
from pipeline.manifest.places import Keys
from pipeline.sources.checkpoint import CheckpointSource
from pipeline.sources.hub import HubSource, Repository
from pipeline.sources.url import UrlSource
from pipeline.work.workspace import zoo_workspace

EXAMPLE = """
zoomake pin detector
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a model with a url or hf source")


def run(arguments: argparse.Namespace) -> int:
    name = arguments.model
    with open_zoo(writable=True) as zoo:
        models = {model.name: model for model in zoo.manifest.models}
        if name not in models:
            raise unknown("model", name, models)
        model, workspace = models[name], zoo_workspace()
        downloads = [(where, old) for where, old in model.declared_sources if isinstance(old, UrlSource | HubSource)]
        exports = [
            (where, old) for where, old in model.declared_sources if isinstance(old, CheckpointSource) and old.hf
        ]
        if not downloads and not exports:
            raise BuildError(f'"{name}" is no download, so it has no hash to pin', fix="run `doit`, which sees changes")
        edits: list[tuple[dict[str, Any], Keys]] = []
        pins, commits = {}, {}
        for where, checkpoint in exports:
            commit = Repository.read(checkpoint.hf, checkpoint.revision or "main").commit
            path = (model.origin.trace(where.keys)[0] if model.origin else where.keys)[2:]
            if commit != checkpoint.revision:
                edits.append(({"revision": commit}, path))
            commits[".".join(map(str, path))] = checkpoint.revision, commit
        for where, old in downloads:
            if any(each.source == old for each in model.parts or [model]):
                new = pinned(old, workspace.folder)
                workspace.load(new, new.pins())  # what is no whole model gets no pin
            else:
                data = {file: old.download(workspace.folder, file) for file in old.data}
                new = replace(old, sha256=old.download(workspace.folder), data=data)
            keep_downloads(zoo, [new], workspace.folder, name)
            path = (model.origin.trace(where.keys)[0] if model.origin else where.keys)[2:]
            if new != old:
                keys: dict[str, Any] = {"sha256": new.sha256} | ({"data": new.data} if new.data != old.data else {})
                edits.append((keys, path))
            pins[".".join(map(str, path))] = old, new
        require_unedited(zoo.manifest, name)
        for keys, path in edits:
            set_source_keys(name, keys, path)
    lines, rows = [], {}
    for label, (old, new) in pins.items():
        lines += [_line(name if label == "source" else label, old.sha256, new.sha256)]
        lines += [_line(file, old.data.get(file, ""), sha256) for file, sha256 in new.data.items()]
        rows[label] = {"changed": new != old, "sha256": new.sha256, "previous": old.sha256, "data": new.data}
    for label, (revision, commit) in commits.items():
        lines.append(_line(name if label == "source" else label, revision, commit))
        rows[label] = {"changed": commit != revision, "revision": commit, "previous": revision}
    changed = any(row["changed"] for row in rows.values())
    document = {"model": name, **next(iter(rows.values())), "changed": changed}
    report(arguments, document | ({} if list(rows) == ["source"] else {"sources": rows}), lines)
    return 0


def _line(name: str, old: str, new: str) -> str:
    return f"{name}: {new} " + ("(unchanged)" if old == new else f"(was {old or 'not pinned'})")
