"""Following a Python file's imports, without running it, to the user's own modules and to installed libraries."""

import ast
import importlib.machinery
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from pipeline.engine.own_code import OWN_PACKAGE
from pipeline.plugins.import_paths import is_installed
from pipeline.store.hashes import FileHashes
from pipeline.store.journal import Journal

_TABLE = "imports"
_SUFFIXES = ("/__init__.py", *importlib.machinery.EXTENSION_SUFFIXES, ".py")


@dataclass
class Imports:
    """All that some code imports, directly or not."""

    files: dict[str, str] = field(default_factory=dict)
    """The user's files, each with the name that it was imported by."""
    installed: dict[str, str] = field(default_factory=dict)
    """Top-level modules of libraries, each with the folder that holds it, if any does."""
    own: set[str] = field(default_factory=set)
    """Modules of zoomake."""


class ImportScanner:
    def __init__(self, journal: Journal, hashes: FileHashes) -> None:
        self._journal = journal
        self._hashes = hashes

    def follow_file(self, file: str, folders: list[str], imports: Imports, name: str = "") -> None:
        """Add `file` and its imports to `imports`. `folders` are searched ahead of Python's own."""
        file = os.path.normpath(file)
        if file in imports.files:
            return
        imports.files[file] = name
        for module in self._imports(file) if file.endswith(".py") else ():
            relative = module.lstrip(".")
            if level := len(module) - len(relative):
                package = os.path.join(os.path.dirname(file), *[".."] * (level - 1))
                for found, _ in _files_along(package, ["__init__"]) + _files_along(package, relative.split(".")):
                    self.follow_file(found, folders, imports)
            else:
                self.follow_module(module, folders, imports)

    def follow_module(self, module: str, folders: list[str], imports: Imports) -> None:
        parts = module.split(".")
        if parts[0] == OWN_PACKAGE:
            imports.own.add(module)
            return
        if parts[0] in imports.installed:
            return
        for folder in folders if parts[0] in sys.stdlib_module_names else [*folders, *sys.path]:
            files = _files_along(folder, parts)
            if is_installed(os.path.abspath(folder)) and (files or os.path.isdir(os.path.join(folder, parts[0]))):
                imports.installed[parts[0]] = folder
                return
            for file, name in files:
                self.follow_file(file, folders, imports, name)
            if files:
                return
        if parts[0] not in sys.stdlib_module_names and not any(os.path.isdir(f"{f}/{parts[0]}") for f in folders):
            imports.installed[parts[0]] = ""

    def _imports(self, file: str) -> list[str]:
        sha256 = self._hashes.of(file)
        known: list[str] | None = self._journal.tables[_TABLE].get(sha256)
        if known is None:
            try:
                known = sorted(set(_imported(ast.parse(Path(file).read_bytes()))))
            except (OSError, SyntaxError, ValueError):
                return []  # running the file reports it
            if self._hashes.of(file) == sha256:
                self._journal.put(_TABLE, sha256, known)
        return known


def _imported(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        match node:
            case ast.Import(names=names):
                yield from (alias.name for alias in names)
            case ast.ImportFrom(module=module, names=names, level=level):
                prefix = "." * level + (f"{module}." if module else "")
                yield from (prefix + alias.name for alias in names)
            case ast.Call(
                func=ast.Name(id="__import__" | "import_module") | ast.Attribute(attr="import_module"),
                args=[ast.Constant(value=str(module)), *_],
            ):
                yield module


def _files_along(folder: str, parts: list[str]) -> list[tuple[str, str]]:
    """The files that importing a dotted name runs, each with its own name. The last parts may be no modules."""
    files = []
    for count in range(1, len(parts) + 1):
        stem = os.path.join(folder, *parts[:count])
        if file := next((stem + suffix for suffix in _SUFFIXES if os.path.isfile(stem + suffix)), None):
            files.append((file, ".".join(parts[:count])))
        if not os.path.isdir(stem):
            break
    return files
