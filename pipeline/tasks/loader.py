"""Opening the zoo while doit loads its tasks, and keeping it open until the command has ended."""

import contextlib
import functools
import gc
import signal
import sqlite3
import sys
import threading
from collections.abc import Iterator
from typing import Any

from doit.task import Task

from pipeline.artifact.last_run import LastRun
from pipeline.engine.workers import Workers, as_build_error
from pipeline.engine.zoo import open_zoo
from pipeline.errors import BuildError
from pipeline.report.terminal import print_error
from pipeline.tasks import commands
from pipeline.tasks.database import REFUSED, database_error
from pipeline.tasks.definitions import define_tasks
from pipeline.tasks.doit_internals import Command, Execute, Options
from pipeline.tasks.session import Session
from pipeline.util.process import ChildDied
from pipeline.util.streams import outlive_readers

_INTERRUPTED = 130
_OBJECTS_BETWEEN_COLLECTIONS = 200_000


def load_tasks(workers: Workers) -> list[Task]:
    """Open the zoo for the command that is loading its tasks, and return them."""
    outlive_readers()
    command = Command()
    stack = contextlib.ExitStack()
    with _exit_cleanly(command.name), contextlib.ExitStack() as until_loaded:
        until_loaded.push(stack)
        gc.disable()  # loading makes many objects and frees few
        stack.callback(gc.enable)
        zoo = stack.enter_context(open_zoo(writable=command.name in commands.WRITING_COMMANDS, workers=workers))
        session = Session(command, zoo)
        tasks = list(define_tasks(session.zoo, session.groups, session.build.perform))
        gc.freeze()
        stack.callback(gc.set_threshold, *gc.get_threshold())
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
        gc.enable()
        if command.uses_tasks:
            until_loaded.pop_all()
            command.wrap(functools.partial(_execute, session, stack))
    return tasks


def _execute(session: Session, stack: contextlib.ExitStack, doits_own: Execute, options: Options) -> Any:
    with _exit_cleanly(session.command.name), stack:
        return commands.execute(session, doits_own, options)


@contextlib.contextmanager
def _exit_cleanly(command: str) -> Iterator[None]:
    """End on a refusal, Ctrl-C or SIGTERM with one message and no traceback."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler) if in_main_thread else None
    try:
        yield
    except KeyboardInterrupt:
        print("interrupted; the next run goes on from the last finished job", file=sys.stderr)
        raise SystemExit(_INTERRUPTED) from None
    except (OSError, ChildDied) as failure:
        print_error(as_build_error(failure))
        raise SystemExit(REFUSED) from None
    except sqlite3.Error as failure:
        print_error(database_error(failure))
        raise SystemExit(REFUSED) from None
    except BuildError as error:
        print_error(error)
        if command == "run":
            with contextlib.suppress(OSError):
                LastRun([], error.summary).write()
        raise SystemExit(REFUSED) from None
    finally:
        if previous is not None:
            signal.signal(signal.SIGTERM, previous)
