"""What a machine has installed. A worker with other software would write other bytes."""

import os
import sys
from collections.abc import Iterable, Mapping

from pipeline.engine.code import version_of
from pipeline.engine.own_code import PACKAGE
from pipeline.errors import BuildError
from pipeline.store.digest import hash_bytes, hash_file
from pipeline.store.files import files_below

Software = Mapping[str, str]

_OWN = {"Python", "zoomake's code"}


def installed(names: Iterable[str]) -> Software:
    """The versions of Python, of zoomake and of the named libraries."""
    sources = (file for file in files_below(PACKAGE) if os.path.splitext(file)[1] in (".py", ".tsv", ".cjs"))
    return {
        "Python": f"{sys.version_info.major}.{sys.version_info.minor}",
        "zoomake's code": hash_bytes("".join(map(hash_file, sources)).encode())[:12],
    } | {name: version_of(name) for name in names if name not in _OWN}


def require_same_software(ours: Software, workers: Mapping[str, Software | Exception]) -> None:
    """`workers` gives, by name, what each has installed or why it could not say."""
    faults = [
        f'worker "{worker}": {fault}'
        for worker, theirs in sorted(workers.items())
        for fault in _differences(ours, theirs)
    ]
    if faults:
        raise BuildError(
            "the cluster has a worker with other software than this machine",
            details=faults,
            where="ZOOMAKE_CLUSTER",
            fix="install the same zoomake and library versions on it, or stop it",
        )


def _differences(ours: Software, theirs: Software | Exception) -> list[str]:
    if isinstance(theirs, Exception):
        return [f"it cannot run zoomake: {theirs}"]
    return [
        f"{name} is {theirs.get(name)} there and {ours[name]} here" for name in ours if theirs.get(name) != ours[name]
    ]
