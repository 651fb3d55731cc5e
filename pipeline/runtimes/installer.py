"""Making an environment: rattler brings the packages of conda-forge, and then its own pip or npm brings the rest."""

import asyncio
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence

from filelock import FileLock, Timeout

from pipeline.errors import BuildError
from pipeline.runtimes.environment import Environment, tools_folder
from pipeline.util.process import Child, ChildDied, describe_exit
from pipeline.util.settings import is_on, setting

_RETRY = "check the network, and the free space in that folder or in ZOOMAKE_TOOLS; then run the command again"
_PIP_OPTIONS = ("--no-deps", "--no-user", "--no-input", "--disable-pip-version-check", "--root-user-action=ignore")
_NPM_OPTIONS = ("--ignore-scripts", "--save-exact", "--no-audit", "--no-fund", "--no-update-notifier", "--no-global")
_FOR_OTHER_ENVIRONMENTS = ("PIP_TARGET", "PIP_PREFIX", "PIP_ROOT", "PIP_PYTHON", "PIP_CONSTRAINT")


def install(environment: Environment, *, force: bool = False) -> bool:
    """Returns whether there was anything to do. What a failure leaves is removed, and what a kill leaves, next time."""
    if environment.is_installed and not force:
        return False
    if is_on("ZOOMAKE_OFFLINE"):
        raise BuildError(f'ZOOMAKE_OFFLINE forbids the download of "{environment.name}"', fix="unset it")
    folder = environment.folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder.with_name(f".{folder.name}.lock"))
    try:
        lock.acquire(blocking=False)
    except Timeout:
        _tell(environment, "waiting for another process that installs it")
        lock.acquire()
    try:
        if environment.is_installed and not force:
            return False
        _replace(environment)
        return True
    finally:
        lock.release()


def _replace(environment: Environment) -> None:
    environment.unmark()
    if environment.folder.exists():
        shutil.rmtree(environment.folder)
    child = Child()  # which ends with this process, and takes pip with it
    try:
        child.call(_fill, environment)
        environment.mark_installed()
    except ChildDied as ending:
        raise _failure(environment, f"the installer {ending}") from None
    finally:
        child.close()
        if not environment.is_installed:
            shutil.rmtree(environment.folder, ignore_errors=True)


def _fill(environment: Environment) -> None:
    try:
        asyncio.run(_install_conda_packages(environment))
    except Exception as error:  # rattler's errors have no common base
        raise _failure(environment, str(error)) from None
    if packages := environment.pip.split():
        _tell(environment, f"installing {packages[0]} with pip")
        quiet = [] if sys.stderr.isatty() else ["--quiet"]
        _run(environment, "pip", ["python", "-m", "pip", "install", *_PIP_OPTIONS, *quiet, *packages])
    if environment.npm:
        _tell(environment, f"installing {environment.npm[0]} with npm")
        _run(environment, "npm", ["npm", "install", "--prefix", ".", *_NPM_OPTIONS, *environment.npm])
    if environment.imports:
        _tell(environment, "trying it")
        statement = f"import {', '.join(environment.imports)}"
        _run(environment, f"`{statement}`", ["python", "-P", "-W", "ignore", "-c", statement])
    for program in environment.programs:
        environment.program(program)


async def _install_conda_packages(environment: Environment) -> None:
    import rattler

    mirror, downloads = setting("CONDA_CHANNEL_ALIAS"), tools_folder() / ".downloads"
    channel = rattler.Channel("conda-forge", rattler.ChannelConfig(f"{mirror.rstrip('/')}/") if mirror else None)
    _tell(environment, f"looking up {', '.join(environment.conda)} in conda-forge")
    gateway, system = rattler.Gateway(downloads / "index"), rattler.VirtualPackage.detect()
    records = await rattler.solve([channel], environment.conda, gateway, virtual_packages=system)
    megabytes = sum(record.size or 0 for record in records) / 1e6
    _tell(environment, f"installing {len(records)} packages, which are {megabytes:.0f} MB to download")
    await rattler.install(records, environment.folder, downloads / "packages", show_progress=sys.stderr.isatty())


def _run(environment: Environment, what: str, command: Sequence[str]) -> None:
    """What it prints goes to the user."""
    variables = environment.process_variables() | {"PIP_REQUIRE_VIRTUALENV": "0"}
    for name in (*_FOR_OTHER_ENVIRONMENTS, "PYTHONDONTWRITEBYTECODE"):
        variables.pop(name, None)
    program = os.fspath(environment.program(command[0]))
    if status := subprocess.call([program, *command[1:]], cwd=environment.folder, env=variables):
        raise _failure(environment, f"{what} {describe_exit(status)}; its own words are above")


def _failure(environment: Environment, cause: str) -> BuildError:
    return BuildError(f'"{environment.name}" could not be installed in {tools_folder()}', details=[cause], fix=_RETRY)


def _tell(environment: Environment, news: str) -> None:
    print(f"{environment.name}: {news}", file=sys.stderr, flush=True)
