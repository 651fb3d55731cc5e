"""Make the environment that a backend's converter or the exporter needs, at the versions that were tested.

It lies in the user's cache folder, or in ZOOMAKE_TOOLS, and serves every zoo. A build never installs anything.
"""

import argparse
import importlib.util

from pipeline.backends.registry import BUILT_IN
from pipeline.cli.common.output import report
from pipeline.errors import install_hint, require_known
from pipeline.report.terminal import warn
from pipeline.runtimes.installer import install
from pipeline.runtimes.tools import ENVIRONMENTS

EXAMPLE = """
zoomake install export
zoomake install web ncnn litert
"""

_NAMES = list(dict.fromkeys(name for each in ENVIRONMENTS.values() for name in each.serves))
_EXTRAS = {
    "ncnn": "ncnn",
    "litert": "ai_edge_litert",
    "opencv": "cv2",
    "openvino": "openvino",
    "tensorrt": "tensorrt_rtx_bindings",
}
"""The backends whose runtime is an extra of zoomake's own environment, each with its module."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", metavar="NAME", nargs="+", help=", ".join(_NAMES))
    parser.add_argument("--force", action="store_true", help="make it anew, even if it is there")


def run(arguments: argparse.Namespace) -> int:
    names = list(dict.fromkeys(name.lower() for name in arguments.names))
    require_known("tool", names, [*_NAMES, *BUILT_IN])
    wanted = [each for each in ENVIRONMENTS.values() if set(each.serves) & set(names)]
    lines = [f"{name} needs no environment of its own" for name in names if name not in _NAMES]
    warn(*(f"{each.name} is not open source: {each.licence}" for each in wanted if each.licence))
    records = {}
    for each in wanted:
        is_new = install(each, force=arguments.force)
        lines.append(f"{each.version} {'is now' if is_new else 'was already'} in {each.folder}")
        records[each.name] = {"version": each.version, "folder": str(each.folder), "licence": each.licence}
    report(arguments, {"environments": records}, lines)
    extras = {name: "litert" if name == "ethos_u" else name for name in names}
    for name, extra in extras.items():
        if extra in _EXTRAS and not importlib.util.find_spec(_EXTRAS[extra]):
            warn(f'{name} also needs the "{extra}" extra: {install_hint(extra)}')
    return 0
