"""The code that a job runs, as parts of its key: zoomake's own, the user's, and the versions of libraries."""

import importlib.metadata
import os
from collections.abc import Callable, Iterable, Sequence

from pipeline.api import EXPORTS
from pipeline.backends.registry import ONNXRUNTIME
from pipeline.engine.keys import LIBRARY, Inputs, add_file_part
from pipeline.engine.own_code import ALL_CODE, OWN_PACKAGE, PACKAGE, STEP_CODE, files_of, step_libraries
from pipeline.engine.user_code import Imports, ImportScanner
from pipeline.plugins.import_paths import import_folders
from pipeline.runtimes.tools import ENVIRONMENT, environment_version, npm_version, program_version
from pipeline.store.digest import hash_bytes, hash_file
from pipeline.store.hashes import FileHashes
from pipeline.store.journal import Journal
from pipeline.util.installed import NPM, PROGRAM

NOT_INSTALLED = "not installed"

_FOR_PLUGINS = {f"{OWN_PACKAGE}.{name}" for name in EXPORTS if name != "apply"}
"""The public names that reach no built-in step or backend."""
_GRAPHSURGEON = "onnx-graphsurgeon"
_DISTRIBUTIONS = {"onnx_graphsurgeon": [_GRAPHSURGEON], "google": ["protobuf"], "onnxruntime": ONNXRUNTIME}


class Code:
    """Each answer is worked out once a run, since a worker imports code only once."""

    def __init__(self, journal: Journal, hashes: FileHashes) -> None:
        self._journal = journal
        self._hashes = hashes
        self._scanner = ImportScanner(journal, hashes)
        self._own_files: dict[str, list[tuple[str, str]]] = {}
        self._answers: dict[tuple[str, ...], Inputs] = {}
        self._versions: dict[str, str] = {}

    def of_own(self, names: Sequence[str], libraries: Sequence[str] = ()) -> Inputs:
        """These modules and folders of zoomake, and those `libraries` that shape the result."""
        return self._once(
            ("own", *names, *libraries),
            lambda: Inputs({"zoomake's own code": self._digest(names)} | self.versions(libraries)),
        )

    def of_built_in(self, step: str) -> Inputs:
        def parts() -> Inputs:
            own = {f"code of {step}": self._digest([f"steps.{step}"])}
            return Inputs(own | self.versions(step_libraries(step)))

        return self._once(("step", step), parts)

    def of_file(self, file: str) -> Inputs:
        """A plug-in or a script, with all that it imports."""
        return self._once(("file", file), lambda: self._of_imports(self.imports_of(file)))

    def of_module(self, module: str) -> Inputs:
        """What `python -m module` runs."""

        def follow() -> Inputs:
            imports = Imports()
            self._scanner.follow_module(f"{module}.__main__", ["."], imports)
            return self._of_imports(imports)

        return self._once(("module", module), follow)

    def imports_of(self, file: str) -> Imports:
        folders = list(dict.fromkeys([os.path.dirname(file) or ".", *import_folders(file)]))
        imports = Imports()
        self._scanner.follow_file(file, folders, imports)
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

    def _digest(self, names: Sequence[str]) -> str:
        """Of these modules and folders of zoomake."""
        for name in names:
            if name not in self._own_files:
                self._own_files[name] = [(file, self._hashes.of(f"{PACKAGE}/{file}")) for file in files_of(name)]
        return hash_bytes(repr([self._own_files[name] for name in names]).encode())[:32]

    def _of_imports(self, imports: Imports) -> Inputs:
        libraries = [name for entry in sorted(imports.installed.items()) for name in self._suppliers(*entry)]
        if "onnx_graphsurgeon" in imports.installed:  # a step's `gs.Graph` folds its constants in onnxruntime
            libraries += ONNXRUNTIME
        libraries += [name for module in sorted(imports.own) for name in _libraries_behind(module)]
        inputs = Inputs(self.versions(libraries))
        if imports.own:
            names = STEP_CODE if imports.own <= _FOR_PLUGINS else ALL_CODE
            inputs.parts["the code of zoomake that it imports"] = self._digest(names)
        for file in sorted(imports.files):
            inputs.stamps[file], sha256 = self._hashes.stamped(file)
            add_file_part(inputs.parts, "code", file, sha256)
        return inputs

    def _version(self, distribution: str) -> str:
        if distribution not in self._versions:
            self._versions[distribution] = version_of(distribution, self._hashes.of)
        return self._versions[distribution]

    def _suppliers(self, module: str, folder: str) -> Sequence[str]:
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
    """That of a Python distribution, or of what "program:NAME", "npm:NAME" or "environment:NAME" stands for."""
    if distribution.startswith(ENVIRONMENT):
        return environment_version(distribution.removeprefix(ENVIRONMENT)) or NOT_INSTALLED
    if distribution.startswith(PROGRAM):
        return program_version(distribution.removeprefix(PROGRAM), hash_of) or NOT_INSTALLED
    if distribution.startswith(NPM):
        return npm_version(distribution.removeprefix(NPM)) or NOT_INSTALLED
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return NOT_INSTALLED


def _libraries_behind(module: str) -> Sequence[str]:
    """The libraries that the user's code may reach by importing this of zoomake's."""
    _, name, step, *_ = *module.split("."), "", ""
    if name in ("", "apply"):  # `apply` runs any step by its name
        return [_GRAPHSURGEON, *(library for each in built_in_names() for library in step_libraries(each))]
    if name in ("toolkit", "graph"):
        return [_GRAPHSURGEON, *ONNXRUNTIME]
    return step_libraries(step) if name == "steps" else ()
