"""The code that a job runs, as parts of its key: zoomake's own, the user's, and the versions of libraries."""

import importlib.metadata
import os
from collections.abc import Callable, Iterable, Sequence

from pipeline.api import EXPORTS
from pipeline.backends.registry import ONNXRUNTIME
from pipeline.engine.keys import LIBRARY, Inputs, add_file_part
from pipeline.engine.own_code import OWN_PACKAGE, PACKAGE, Closure, OwnCode
from pipeline.engine.user_code import Imports, ImportScanner
from pipeline.plugins.import_paths import import_folders
from pipeline.store.digest import hash_bytes, hash_file
from pipeline.store.hashes import FileHashes
from pipeline.store.journal import Journal
from pipeline.util.installed import NPM, PROGRAM, npm_version, program_version

NOT_INSTALLED = "not installed"
STEP_ACTION = "pipeline.work.step"

_STEPS = "pipeline.steps"
_BRIDGE = "pipeline.graph.surgeon"
_STEP_LOADER = "pipeline.plugins.steps"
_DISTRIBUTIONS = {"onnx_graphsurgeon": ["onnx-graphsurgeon"], "google": ["protobuf"], "onnxruntime": ONNXRUNTIME}


class Code:
    """Each answer is worked out once a run, since a worker imports code only once."""

    def __init__(self, journal: Journal, hashes: FileHashes) -> None:
        self._journal = journal
        self._hashes = hashes
        self._scanner = ImportScanner(journal, hashes)
        self._own = OwnCode(journal, hashes)
        self._answers: dict[tuple[str, ...], Inputs] = {}
        self._versions: dict[str, str] = {}

    def of_action(self, modules: Sequence[str], libraries: Sequence[str] = ()) -> Inputs:
        """These modules of zoomake with all that they import, and those `libraries` that shape the result."""
        return self._once(
            ("action", *modules, *libraries),
            lambda: Inputs({"zoomake's own code": _digest(self._own.closure(modules))} | self.versions(libraries)),
        )

    def of_built_in(self, step: str) -> Inputs:
        return self._once(("step", step), lambda: Inputs(self._own_parts(f"code of {step}", [f"{_STEPS}.{step}"])))

    def of_file(self, file: str) -> Inputs:
        """A plug-in or a script, with all that it imports."""
        return self._once(("file", file), lambda: self._of_imports(self.imports_of(file)))

    def of_module(self, module: str) -> Inputs:
        """What `python -m module` runs."""

        def follow() -> Inputs:
            self._scanner.follow_module(f"{module}.__main__", ["."], imports := Imports())
            return self._of_imports(imports)

        return self._once(("module", module), follow)

    def imports_of(self, file: str) -> Imports:
        folders = list(dict.fromkeys([os.path.dirname(file) or ".", *import_folders(file)]))
        self._scanner.follow_file(file, folders, imports := Imports())
        return imports

    def versions(self, distributions: Iterable[str]) -> dict[str, str]:
        """Parts for those of the libraries that are installed."""
        found = {name: self._version(name) for name in distributions}
        return {LIBRARY + name: version for name, version in found.items() if version != NOT_INSTALLED}

    def libraries_asked(self) -> list[str]:
        """Every library that a job has so far been found to depend on, installed or not."""
        return sorted(self._versions)

    def _once(self, question: tuple[str, ...], answer: Callable[[], Inputs]) -> Inputs:
        if question not in self._answers:
            self._answers[question] = answer()
        return self._answers[question]

    def _of_imports(self, imports: Imports) -> Inputs:
        modules = set(imports.own)
        if OWN_PACKAGE in modules:  # any export may be reached as an attribute
            modules.update(EXPORTS.values())
        if "onnx_graphsurgeon" in imports.installed:
            modules.add(_BRIDGE)
        if _STEP_LOADER in self._own.closure(modules).modules:  # as `apply` does, it may run any step by its name
            modules.update(f"{_STEPS}.{name}" for name in built_in_names())
        libraries = [name for entry in sorted(imports.installed.items()) for name in self._suppliers(*entry)]
        inputs = Inputs(self._own_parts("the code of zoomake that it imports", modules) | self.versions(libraries))
        for file in sorted(imports.files):
            inputs.stamps[file], sha256 = self._hashes.stamped(file)
            add_file_part(inputs.parts, "code", file, sha256)
        return inputs

    def _own_parts(self, name: str, modules: Iterable[str]) -> dict[str, str]:
        """Parts for the modules and libraries that a step uses, beyond those that every step job does."""
        closure, common = self._own.closure(modules), self._own.closure([STEP_ACTION])
        if "onnx_graphsurgeon" in closure.libraries:  # a step that takes a gs.Graph gets it through the bridge
            closure = self._own.closure([*closure.modules, _BRIDGE])
        libraries = (
            each for module in sorted(closure.libraries - common.libraries) for each in self._suppliers(module)
        )
        own = {name: _digest(closure, without=common)} if closure.modules else {}
        return own | self.versions(libraries)

    def _version(self, distribution: str) -> str:
        if distribution not in self._versions:
            self._versions[distribution] = version_of(distribution, self._hashes.of)
        return self._versions[distribution]

    def _suppliers(self, module: str, folder: str = "") -> Sequence[str]:
        """The distributions that supply a top-level module, which was found in `folder`."""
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


def built_in_names() -> list[str]:
    return sorted(name.removesuffix(".py") for name in os.listdir(f"{PACKAGE}/steps") if name[0] not in "_.")


def version_of(distribution: str, hash_of: Callable[[str], str] = hash_file) -> str:
    """That of a Python distribution, or of what "program:NAME" or "npm:NAME" stands for."""
    if distribution.startswith(PROGRAM):
        return program_version(distribution.removeprefix(PROGRAM), hash_of) or NOT_INSTALLED
    if distribution.startswith(NPM):
        return npm_version(distribution.removeprefix(NPM)) or NOT_INSTALLED
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return NOT_INSTALLED


def _digest(closure: Closure, without: Closure | None = None) -> str:
    files = sorted(closure.files.items() - (without.files.items() if without else ()))
    return hash_bytes(repr(files).encode())[:32]
