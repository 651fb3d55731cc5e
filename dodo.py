"""This repository is a zoo. Beside its models it has two tasks of its own."""

import sys
from typing import Any

from doit.tools import Interactive

from pipeline.tasks import *


def _python_task(module: str, *options: str) -> dict[str, Any]:
    def command(arguments: list[str]) -> list[str]:
        return [sys.executable, "-m", module, *options, *arguments]

    return {"actions": [Interactive(command, shell=False)], "pos_arg": "arguments"}


def task_test() -> dict[str, Any]:
    """Run the quick tests; arguments after -- go to pytest, and --all adds the slow tests"""
    return _python_task("pytest", "-q", "--numprocesses=auto", "--dist=worksteal")


def task_bench() -> dict[str, Any]:
    """Run the benchmarks; arguments after -- choose among them"""
    return _python_task("benchmarks")
