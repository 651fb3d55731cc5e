"""The code that a job runs, as parts of its key: zoomake's own, the user's, and the versions of libraries."""

import importlib.metadata
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from pipeline.backends.registry import ONNXRUNTIME
from pipeline.engine.import_paths import import_folders
from pipeline.engine.imports import OWN_PACKAGE, ImportScanner, Reach
from pipeline.engine.parts import LIBRARY, Inputs, add_file_part
from pipeline.store.digest import hash_bytes
from pipeline.store.files import files_below
from pipeline.store.hashes import FileHashes
from pipeline.store.journal import Journal

PACKAGE = str(Path(__file__).parent.parent)
NOT_INSTALLED = "not installed"

_FILES = ("graph", "onnx_io", "util", "store/digest.py", "store/files.py", "store/text.py")
_EDITING = (*_FILES, "engine/actions/edit.py", "engine/signature.py", "api.py")
_SHIPPING = (*_FILES, "backends", "runtimes", "engine/artifact.py", "engine/actions")
_OWN_CODE = {
    "fetch": (*_EDITING, "engine/actions/fetch.py"),
    "step": (*_EDITING, "engine/plugins.py", "manifest/schema.py", "engine/actions/step.py"),
    "check": (*_SHIPPING, "checks"),
    "emit": _SHIPPING,
    "report": ("report", "engine/artifact.py", "util"),
}
_LIBRARIES = {
    "fetch": ("onnx", "protobuf"),
    "step": ("numpy", "onnx", "onnx-graphsurgeon", "protobuf"),
    "check": ("numpy", "onnx", "protobuf"),
    "emit": ("onnx", "protobuf"),
    "report": (),
}
_DISTRIBUTIONS = {"onnx_graphsurgeon": ["onnx-graphsurgeon"], "google": ["protobuf"]}


class Code:
    """Each answer is worked out once a run, since a worker imports code only once."""

    def __init__(self, journal: Journal, hashes: FileHashes) -> None:
        self._journal = journal
        self._hashes = hashes
        self._scanner = ImportScanner(journal, hashes)
        self._answers: dict[tuple[str, str], Inputs] = {}
        self._digests: dict[str, str] = {}
        self._versions: dict[str, str] = {}

    def of_kind(self, kind: str) -> Inputs:
        """What every job of this kind runs."""
        if ("kind", kind) not in self._answers:
            own = hash_bytes("".join(map(self._digest, _OWN_CODE[kind])).encode())[:32]
            self._answers["kind", kind] = Inputs({"zoomake's own code": own} | self.versions(_LIBRARIES[kind]))
        return self._answers["kind", kind]

    def of_built_in(self, step: str) -> Inputs:
        if ("step", step) not in self._answers:
            reach = Reach()
            home = _own_place(f"{OWN_PACKAGE}.steps.{step}")
            for file in files_below(f"{PACKAGE}/{home}"):
                self._scanner.follow_file(file, [], reach)
            self._answers["step", step] = Inputs(self._beyond(reach) | {f"code of {step}": self._digest(home)})
        return self._answers["step", step]

    def of_file(self, file: str) -> Inputs:
        """A plug-in or a script, with all that it imports."""
        if ("file", file) not in self._answers:
            self._answers["file", file] = self._of_reach(self.reach_of(file))
        return self._answers["file", file]

    def of_module(self, module: str) -> Inputs:
        """What `python -m module` runs."""
        if ("module", module) not in self._answers:
            reach = Reach()
            self._scanner.follow_module(f"{module}.__main__", ["."], reach)
            self._answers["module", module] = self._of_reach(reach)
        return self._answers["module", module]

    def reach_of(self, file: str) -> Reach:
        reach = Reach()
        self._scanner.follow_file(
            file, list(dict.fromkeys([os.path.dirname(file) or ".", *import_folders(file)])), reach
        )
        return reach

    def versions(self, distributions: Iterable[str]) -> dict[str, str]:
        """Parts for those of the libraries that are installed."""
        found = {name: self._version(name) for name in distributions}
        return {LIBRARY + name: version for name, version in found.items() if version != NOT_INSTALLED}

    def libraries_asked(self) -> list[str]:
        """Every library that a job has so far been found to depend on, installed or not."""
        return sorted(self._versions)

    def _of_reach(self, reach: Reach) -> Inputs:
        inputs = Inputs(self._beyond(reach))
        if "onnx_graphsurgeon" in reach.installed:  # its fold_constants computes in onnxruntime
            inputs.parts |= self.versions(ONNXRUNTIME)
        for file in sorted(reach.files):
            inputs.stamps[file], sha256 = self._hashes.stamped(file)
            add_file_part(inputs.parts, "code", file, sha256)
        return inputs

    def _beyond(self, reach: Reach) -> dict[str, str]:
        """Parts for what is imported from libraries, and from those of zoomake's packages that not every step runs."""
        places = sorted({_own_place(module) for module in reach.own} - {"", *_OWN_CODE["step"]})
        libraries = [
            name for module, folder in sorted(reach.installed.items()) for name in self._suppliers(module, folder)
        ]
        parts = {
            f"code of zoomake's {place}": self._digest(place)
            for place in places
            if place.startswith(("steps", "runtimes"))
        }
        return parts | self.versions([*libraries, *(ONNXRUNTIME if "runtimes" in places else ())])

    def _digest(self, place: str) -> str:
        if place not in self._digests:
            hashes = "".join(self._hashes.of(file) for file in files_below(f"{PACKAGE}/{place}"))
            self._digests[place] = hash_bytes(hashes.encode())[:32]
        return self._digests[place]

    def _version(self, distribution: str) -> str:
        if distribution not in self._versions:
            self._versions[distribution] = version_of(distribution)
        return self._versions[distribution]

    def _suppliers(self, module: str, folder: str) -> Sequence[str]:
        """The distributions that supply a top-level module."""
        if module in _DISTRIBUTIONS or not folder or self._version(module) != NOT_INSTALLED:
            return _DISTRIBUTIONS.get(module, [module.replace("_", "-").lower()])
        # The search reads every library's list of files, so it is repeated only after an install.
        key = f"{module} {hash_bytes(' '.join(sorted(os.listdir(folder))).encode(errors='replace'))}"
        if key not in self._journal.tables["suppliers"]:
            self._journal.put(
                "suppliers", key, sorted(set(importlib.metadata.packages_distributions().get(module, ())))
            )
        suppliers: list[str] = self._journal.tables["suppliers"][key]
        return suppliers


def version_of(distribution: str) -> str:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return NOT_INSTALLED


def _own_place(module: str) -> str:
    """The file or folder, below zoomake's package, that stands for one of its modules."""
    parts = module.split(".")[1:]
    stem = "/".join(parts[:2] if parts[:1] == ["steps"] else parts[:1])
    return next((place for place in (stem, f"{stem}.py") if os.path.exists(f"{PACKAGE}/{place}")), "")
