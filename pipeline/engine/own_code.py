"""Which of zoomake's own files some of its modules use, read from their imports without running them.

An import inside a function counts, unless its line ends in `# keyed apart`. That marks an import which only some jobs
reach, and whose module those jobs add to their keys themselves.
"""

import os
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from pipeline.api import EXPORTS
from pipeline.store.hashes import FileHashes
from pipeline.store.journal import Journal

OWN_PACKAGE = "pipeline"
PACKAGE = str(Path(__file__).parent.parent)
_TABLE = "own imports"
# The formatter keeps imports in these forms, and matching them takes a fraction of the time that parsing does.
_IMPORT = re.compile(r"^ *(?:from ([\w.]+) import (\([^)]*\)|[\w, ]+)|import ([\w.]+))(.*)", re.MULTILINE)
_FOR_TYPES_ONLY = re.compile(r"^if TYPE_CHECKING:\n(?:(?: .*)?\n)*", re.MULTILINE)
_KEYED_APART = "# keyed apart"


@dataclass(frozen=True, slots=True)
class Closure:
    """All that some modules import, directly or not."""

    files: dict[str, str]
    """Each of zoomake's files, by its path in the package, with its hash."""
    modules: set[str]
    libraries: set[str]
    """The top-level modules of other packages."""


class OwnCode:
    def __init__(self, journal: Journal, hashes: FileHashes) -> None:
        self._journal = journal
        self._hashes = hashes
        self._read: dict[str, tuple[dict[str, str], list[str]]] = {}

    def closure(self, roots: Iterable[str]) -> Closure:
        """`roots` are dotted names: modules, or names inside modules."""
        found, seen, pending = Closure({}, set(), set()), set(), list(roots)
        while pending:
            if (name := pending.pop()) in seen:
                continue
            seen.add(name)
            if not name.startswith(f"{OWN_PACKAGE}."):
                found.libraries.add(name.partition(".")[0])
                continue
            parent, _, last = name.rpartition(".")
            # The top package holds only the version and the lazy exports, so an export stands for its module.
            pending += [parent] if parent != OWN_PACKAGE else filter(None, [EXPORTS.get(last)])
            if name in self._modules:
                files, imports = self._module(name)
                found.modules.add(name)
                found.files.update(files)
                pending += imports
        found.libraries.discard(OWN_PACKAGE)
        return found

    def _module(self, name: str) -> tuple[dict[str, str], list[str]]:
        if name not in self._read:
            files = {file: self._hashes.of(f"{PACKAGE}/{file}") for file in self._modules[name]}
            source, sha256 = next(iter(files.items()))
            imports = self._journal.tables[_TABLE].get(sha256)
            if imports is None:
                imports = sorted(set(_imported(Path(PACKAGE, source).read_text(encoding="utf-8"))))
                self._journal.put(_TABLE, sha256, imports)
            self._read[name] = files, imports
        return self._read[name]

    @cached_property
    def _modules(self) -> dict[str, list[str]]:
        """Each module's source file. After that of a package come its data files, such as operator tables."""
        modules: dict[str, list[str]] = {}
        for folder, subfolders, names in os.walk(PACKAGE):
            subfolders[:] = sorted(set(subfolders) - {"__pycache__"})
            parts = Path(folder).relative_to(PACKAGE).parts
            package = ".".join([OWN_PACKAGE, *parts])
            for name in sorted(names, key=lambda name: (name != "__init__.py", name)):
                file, (stem, suffix) = "/".join([*parts, name]), os.path.splitext(name)
                if suffix == ".py":
                    modules[package if stem == "__init__" else f"{package}.{stem}"] = [file]
                elif not name.startswith("."):
                    modules[package if package in modules else package.rpartition(".")[0]].append(file)
        return modules


def _imported(source: str) -> Iterator[str]:
    for module, names, plain, rest in _IMPORT.findall(_FOR_TYPES_ONLY.sub("", source)):
        if (module or plain).partition(".")[0] in sys.stdlib_module_names or rest.strip().startswith(_KEYED_APART):
            continue
        listed = re.sub(r"#.*|[()]", "", names).split(",")
        yield from [plain] if plain else (f"{module}.{name.split()[0]}" for name in listed if name.strip())
