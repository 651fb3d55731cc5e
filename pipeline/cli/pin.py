"""Download a model again, and write the hash of what arrives into models.toml.

Use it when you trust a change at the source, or have changed the address. The manifest keeps its comments.
"""

import argparse

from pipeline.cli.common.output import add_json_option, report
from pipeline.engine.zoo import open_zoo
from pipeline.errors import BuildError, unknown
from pipeline.sources.hub import HubSource
from pipeline.sources.url import UrlSource

EXAMPLE = """
zoomake pin detector
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a model with a url or hf source")
    add_json_option(parser)


def run(arguments: argparse.Namespace) -> int:
    from pipeline.cli.common.pinning import keep_downloads, pinned
    from pipeline.cli.common.workspace import zoo_workspace
    from pipeline.manifest.editing import set_source_keys

    name = arguments.model
    with open_zoo(writable=True) as zoo:
        sources = {model.name: model.source for model in zoo.manifest.models}
        if name not in sources:
            raise unknown("model", name, sources)
        old = sources[name]
        if not isinstance(old, UrlSource | HubSource):
            raise BuildError(f'"{name}" is no download, so it has no hash to pin', fix="run `doit`, which sees changes")
        workspace = zoo_workspace()
        new = pinned(old, workspace.folder)
        workspace.load(new, new.pins())  # what is no whole model gets no pin
        keep_downloads(zoo, new, workspace.folder, name)
        if new != old:
            set_source_keys(name, {"sha256": new.sha256} | ({"data": new.data} if new.data != old.data else {}))
    lines = [_line(name, old.sha256, new.sha256)]
    lines += [_line(file, old.data.get(file, ""), sha256) for file, sha256 in new.data.items()]
    document = {"model": name, "changed": new != old, "sha256": new.sha256, "previous": old.sha256, "data": new.data}
    report(arguments, document, lines)
    return 0


def _line(name: str, old: str, new: str) -> str:
    return f"{name}: {new} " + ("(unchanged)" if old == new else f"(was {old or 'not pinned'})")
