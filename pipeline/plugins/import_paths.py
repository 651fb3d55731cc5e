"""Where a user's Python file finds the modules that it imports."""

import os
import sysconfig
from pathlib import Path

_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep


def import_folders(file: str) -> list[str]:
    """The folders searched ahead of Python's own: the one that holds the file or its package, then the zoo."""
    return list(dict.fromkeys([str(_package_root(file)), "."]))


def module_name(file: str) -> str:
    parts = Path(file).with_suffix("").relative_to(_package_root(file)).parts
    return ".".join(part.replace(".", "_") for part in parts if part != "__init__")


def is_installed(path: str) -> bool:
    """Whether the file belongs to Python or to an installed library, and not to the user."""
    parts = Path(path).parts
    return "site-packages" in parts or "dist-packages" in parts or path.startswith(_STANDARD_LIBRARY)


def _package_root(file: str) -> Path:
    folder = Path(file).parent
    while folder.name not in ("", "..") and (folder / "__init__.py").is_file():
        folder = folder.parent
    return folder
