"""Getting hold of the running doit command.

A zoo has only its `dodo.py`, and whatever that sets in `DOIT_CONFIG` a user or a flag can replace. The lock, the
records and the index must not depend on that, so they are wrapped around the command itself.
"""

import contextlib
import functools
import gc
import inspect
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any

from doit.cmd_base import DoitCmdBase
from doit.task import Task

from pipeline.engine.workers import Workers
from pipeline.engine.zoo import open_zoo
from pipeline.errors import BuildError
from pipeline.report.last_run import write_last_run
from pipeline.report.terminal import print_error
from pipeline.tasks import commands
from pipeline.tasks.definitions import define_tasks
from pipeline.tasks.session import Session

_REFUSED, _INTERRUPTED = 3, 130
_OBJECTS_BETWEEN_COLLECTIONS = 200_000


def attach(workers: Workers) -> list[Task]:
    """Open the zoo for the command that is loading its tasks, and return them."""
    command = _running_command()
    name = command.get_name() if command else ""
    stack = contextlib.ExitStack()
    with _endings(name), contextlib.ExitStack() as until_loaded:
        until_loaded.push(stack)
        gc.disable()  # loading makes many objects and frees few
        stack.callback(gc.enable)
        zoo = stack.enter_context(open_zoo(writable=name in commands.WRITING_COMMANDS, workers=workers))
        session = Session(command, zoo)
        tasks = list(define_tasks(session.zoo, session.groups, session.build.perform))
        gc.freeze()
        stack.callback(gc.set_threshold, *gc.get_threshold())
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
        gc.enable()
        if hasattr(command, "_execute") and name != "help":
            until_loaded.pop_all()
            _wrap(command, session, stack)
    return tasks


def _wrap(command: Any, session: Session, stack: contextlib.ExitStack) -> None:
    doits_own = command._execute

    @functools.wraps(doits_own)  # doit picks the options to pass by the signature
    def execute(**options: Any) -> Any:
        with _endings(command.get_name()), stack:
            return commands.execute(session, doits_own, options)

    command._execute = execute


@contextlib.contextmanager
def _endings(command: str) -> Iterator[None]:
    """End on a refusal, Ctrl-C or SIGTERM with one message and no traceback."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler) if in_main_thread else None
    try:
        yield
    except KeyboardInterrupt:
        print("interrupted; the next run goes on from the last finished job", file=sys.stderr)
        raise SystemExit(_INTERRUPTED) from None
    except OSError as failure:
        print_error(failure)
        raise SystemExit(_REFUSED) from None
    except BuildError as error:
        print_error(error)
        if command == "run":
            with contextlib.suppress(OSError):
                write_last_run([], error.summary)
        raise SystemExit(_REFUSED) from None
    finally:
        if previous is not None:
            signal.signal(signal.SIGTERM, previous)


def _running_command() -> Any:
    frame = inspect.currentframe()
    while frame and not isinstance(frame.f_locals.get("self"), DoitCmdBase):
        frame = frame.f_back
    return frame.f_locals["self"] if frame else None
