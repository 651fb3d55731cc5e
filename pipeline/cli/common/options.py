"""Options that several subcommands take."""

import argparse
from collections.abc import Mapping

from pipeline.backends.registry import BUILT_IN, BackendInfo
from pipeline.engine.step_registry import require_plugin
from pipeline.errors import unknown

BACKEND_HELP = f"one of {', '.join(BUILT_IN)}, or a plug-in's"


def backend_named(word: str, backends: Mapping[str, BackendInfo]) -> BackendInfo:
    if (name := word.strip().lower()) not in backends:
        raise unknown("backend", word, backends)
    return backends[name]


def add_plugin_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--plugin",
        action="append",
        default=[],
        type=require_plugin,
        metavar="FILE",
        help="a Python file of your own steps or backends (default: the plug-ins of the zoo in this folder)",
    )


def add_verify_option(parser: "argparse._ActionsContainer") -> None:
    parser.add_argument(
        "--verify",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="a key of the manifest's verify table, such as shapes.image=1,3,224,224 or inputs=real.npz",
    )


def add_rules_only_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rules-only", action="store_true", help="apply the backend's rules, and run no model")
