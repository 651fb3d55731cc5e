"""The `zoomake` command: what people do before and after `doit` builds.

A subcommand is the module of its name, imported only when it is run. Its docstring is its help, and it has an
`EXAMPLE`, `add_arguments(parser)` and `run(arguments)`, which returns the exit status. Each gets `--json`.
"""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence
from types import ModuleType

from pipeline import __version__
from pipeline.errors import BuildError, out_of_memory, unknown
from pipeline.manifest.formats import hide_address, require_decoded
from pipeline.report.terminal import print_error

COMMANDS = {
    "init": "make a zoo in this folder, with samples that build offline",
    "add": "add a model to models.toml, with the steps that its backend needs",
    "install": "make the environment that a converter or the exporter needs",
    "pin": "renew the hash of a model's download",
    "inspect": "show a model's interface, operators and weights",
    "check": "try a backend's rules on a file",
    "apply": "run one step on one file",
    "diff": "compare two model files",
    "plan": "say what the next build would do, and why",
    "bench": "measure the speed, memory and size of artifacts on this machine",
    "optimize": "find the steps that make a target fastest or smallest, while its accuracy gate holds",
    "tune": "find the layers to keep in full precision, so that a target passes its accuracy gate",
    "steps": "list the steps and their parameters",
    "schema": "print a JSON Schema of models.toml",
    "reproduce": "build again in an empty folder, and compare every file",
    "publish": "send dist/ to a folder or to S3",
    "pull": "fetch one artifact of a release, and check every hash",
    "changes": "compare two indexes, in Markdown",
    "gc": "free what the manifest no longer reaches, and trim a cache",
}
_REFUSED, _INTERRUPTED = 2, 130


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    try:
        status = _run(words)
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (BuildError, OSError) as error:
        print_error(error)
        return _REFUSED
    except MemoryError as error:
        print_error(out_of_memory(str(error) or "an allocation failed"))
        return _REFUSED


def _run(words: list[str]) -> int:
    if not words or words[0].startswith("-"):
        overview = _overview()
        overview.parse_args(words)
        overview.print_help()
        return 0
    name, *rest = words
    for word in rest:
        require_decoded(word, f"the argument {hide_address(word)}", "file")
    if name in ("build", "fetch", "clean", "list"):
        raise BuildError(f'"{name}" is doit\'s work', fix=f"run `doit {name}`")
    if name not in COMMANDS:
        raise unknown("command", name, COMMANDS)
    command = importlib.import_module(f"{__name__}.{name}")
    status: int = command.run(parser_of(name, command).parse_intermixed_args(rest))
    return status


def parser_of(name: str, command: ModuleType) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=f"zoomake {name}",
        description=command.__doc__,
        epilog="example:\n" + "".join(f"  {line}\n" for line in command.EXAMPLE.strip().splitlines()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    command.add_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print JSON")
    return parser


def _overview() -> argparse.ArgumentParser:
    listing = "".join(f"  {name:<11}{summary}\n" for name, summary in COMMANDS.items())
    parser = argparse.ArgumentParser(
        prog="zoomake",
        usage="zoomake COMMAND [ARGUMENTS]",
        description=f"make for ONNX model zoos. `doit` builds; these commands do the rest.\n\n{listing}",
        epilog="example:\n  zoomake init && doit\n\n`zoomake COMMAND --help` tells more.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"zoomake {__version__}")
    return parser
