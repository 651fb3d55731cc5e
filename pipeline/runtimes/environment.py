"""A tool that pins its own Python or libraries, and so lives in a folder of its own.

`zoomake install` fills that folder, and a build only reads it. Its name has a hash of the pins, so that two releases of
zoomake can share a machine. It counts as installed once it has its marker, which is written last.
"""

import hashlib
import os
import shutil
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from pipeline import runtimes
from pipeline.errors import BuildError
from pipeline.runtimes.programs import inherited_variables
from pipeline.util.process import Arguments, Child, Interpreter, Result
from pipeline.util.settings import setting

LOG = "log"
"""In the folder of a `call`, the file with all that it printed."""
_MARKER = "installed"
_NO_TELEMETRY = dict.fromkeys(("DO_NOT_TRACK", "HF_HUB_DISABLE_TELEMETRY", "ORT_DISABLE_TELEMETRY"), "1")


@dataclass(frozen=True, slots=True)
class Environment:
    name: str
    serves: tuple[str, ...]
    """The names that `zoomake install` makes it for: backends, or "export"."""
    conda: tuple[str, ...] = ("python 3.12.*", "pip")
    """Packages of conda-forge. A Python must be 3.11 or later, since it runs zoomake's code."""
    pip: str = ""
    """Every further Python package, as NAME==VERSION, the tool itself first. pip adds none to them."""
    npm: tuple[str, ...] = ()
    programs: tuple[str, ...] = ()
    """Those that a build takes from here before it looks on PATH."""
    imports: tuple[str, ...] = ()
    """Modules that must import before it counts as installed."""
    variables: Mapping[str, str] = field(default_factory=dict)
    """For its Python, such as those that switch off telemetry."""
    licence: str = ""
    """What `zoomake install` must tell the user, where the tool is not open source."""

    @property
    def version(self) -> str:
        """For keys. It follows from the pins, so it is the same on every machine."""
        return f"{(self.pip.split() or self.npm or self.conda)[0]} ({self._digest})"

    @property
    def folder(self) -> Path:
        return tools_folder() / f"{self.name}-{self._digest}"

    @property
    def _digest(self) -> str:
        return hashlib.sha256(" ".join([*self.conda, *self.pip.split(), *self.npm]).encode()).hexdigest()[:10]

    @property
    def is_installed(self) -> bool:
        """Its files hold their own paths, so a folder that was moved is not."""
        try:
            return (self.folder / _MARKER).read_bytes() == os.fsencode(self.folder)
        except OSError:
            return False

    def mark_installed(self) -> None:
        (self.folder / _MARKER).write_bytes(os.fsencode(self.folder))

    def unmark(self) -> None:
        (self.folder / _MARKER).unlink(missing_ok=True)

    def require(self, user: str = "") -> None:
        """`user` is the name to install it by, where it serves several."""
        if not self.is_installed:
            raise BuildError(
                f'the environment "{self.name}" is not installed',
                details=[f"it was looked for in {tools_folder()}"] if setting("ZOOMAKE_TOOLS") else [],
                fix=f"run `zoomake install {user or self.serves[0]}`",
            )

    def program(self, name: str) -> Path:
        if (found := shutil.which(name, path=self._search_path)) is None:
            raise BuildError(f"{self.folder} has no {name}", fix=f"run `zoomake install --force {self.serves[0]}`")
        return Path(found)

    @property
    def _search_path(self) -> str:
        inner = ("", "Scripts", "Library/bin") if sys.platform == "win32" else ("bin",)
        return os.pathsep.join(str(self.folder / name) for name in inner)

    def process_variables(self) -> dict[str, str]:
        own = {"PATH": os.pathsep.join([self._search_path, *os.get_exec_path()]), "PYTHONNOUSERSITE": "1"}
        return inherited_variables() | own | _NO_TELEMETRY | dict(self.variables)

    def interpreter(self) -> Interpreter:
        return Interpreter(self.program("python"), self.process_variables())

    def runtime(self) -> str:
        """The name under which a `Session`, or `runtimes.call`, runs in a lasting child of this environment."""
        self.require()
        runtimes.child(str(self.folder), interpreter=self.interpreter())
        return str(self.folder)

    def call(
        self,
        function: Callable[[*Arguments], Result],
        *arguments: *Arguments,
        folder: Path,
        timeout: float | None = None,
    ) -> Result:
        """Run a function of ours in a new process of this environment, in `folder`. Raises as `Child.call` does.

        The function's module may import only what the environment has. What crosses is pickled, so large values are
        better left in files.
        """
        self.require()
        child = Child(quiet=True, interpreter=self.interpreter())
        try:
            child.call(_work_in, folder.absolute(), timeout=timeout)
            result = child.call(function, *arguments, timeout=timeout)
            child.call(_flush, timeout=timeout)
            return result
        finally:
            child.close()


def tools_folder() -> Path:
    if chosen := setting("ZOOMAKE_TOOLS"):
        return Path(os.path.realpath(os.path.expanduser(chosen)))
    if sys.platform == "win32":
        cache = setting("LOCALAPPDATA") or "~/AppData/Local"
    else:
        cache = setting("XDG_CACHE_HOME") or ("~/Library/Caches" if sys.platform == "darwin" else "~/.cache")
    return Path(os.path.realpath(os.path.expanduser(cache)), "zoomake", "tools")


def _flush() -> None:
    """A native library's last lines wait in the C library's buffer, and would be lost with the process."""
    import ctypes

    sys.stdout.flush()
    ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None).fflush(None)


def _work_in(folder: Path) -> None:
    os.chdir(folder)
    os.environ["TMPDIR"] = str(folder)
    with open(LOG, "wb") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
