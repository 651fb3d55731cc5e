"""Options that several subcommands take."""

import argparse

from pipeline.backends.registry import BACKENDS
from pipeline.engine.step_registry import require_plugin
from pipeline.errors import unknown

BACKEND_HELP = f"one of {', '.join(BACKENDS)}"


def backend_named(word: str) -> str:
    if (name := word.strip().lower()) not in BACKENDS:
        raise unknown("backend", word, BACKENDS)
    return name


def add_plugin_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--plugin",
        action="append",
        default=[],
        type=require_plugin,
        metavar="FILE",
        help="a Python file of your own steps (default: the plug-ins of the zoo in this folder)",
    )


def add_verify_option(parser: "argparse._ActionsContainer") -> None:
    parser.add_argument(
        "--verify",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="a key of the manifest's verify table, such as shapes.image=1,3,224,224 or inputs=real.npz",
    )
