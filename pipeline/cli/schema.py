"""Print a JSON Schema of models.toml, for completion and checks in an editor.

It covers the backends' options and the steps' parameters, those of the zoo's plug-ins too.
"""

import argparse

from pipeline.cli.options import add_plugin_option
from pipeline.cli.output import print_json
from pipeline.workbench.editor_schema import editor_schema
from pipeline.workbench.known_steps import known_steps

EXAMPLE = """
zoomake schema > models.schema.json
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_plugin_option(parser)
    parser.add_argument("--json", action="store_true", help="print JSON, as it does anyway")


def run(arguments: argparse.Namespace) -> int:
    print_json(editor_schema(list(known_steps(arguments.plugin).values())))
    return 0
