"""A child process that runs functions on request, so that a crash or a hang costs one call and not the build.

The child is a fresh interpreter, whatever start method `multiprocessing` is set to. It ends, with all that it started,
as soon as its parent does.
"""

import contextlib
import gc
import importlib
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import IO, NamedTuple, TypeVar, TypeVarTuple

from pipeline.errors import BuildError, from_os_error, out_of_memory
from pipeline.util.memory import lacks_memory
from pipeline.util.streams import outlive_readers

Arguments = TypeVarTuple("Arguments")
Result = TypeVar("Result")

_SIGKILL = 9  # Windows has no name for it
_BOOT = "import sys; sys.path[:] = {path!r}; from pipeline.util.process import serve; serve({preload!r})"
# Another Python gets this package alone, and none of the libraries that lie beside it.
_BOOT_ELSEWHERE = (
    "import importlib.util, sys; spec = importlib.util.spec_from_file_location('pipeline', {package!r}); "
    "sys.modules['pipeline'] = importlib.util.module_from_spec(spec); "
    "spec.loader.exec_module(sys.modules['pipeline']); from pipeline.util.process import serve; serve({preload!r})"
)


class Interpreter(NamedTuple):
    """A Python other than ours, with all the variables of its process."""

    python: Path
    variables: Mapping[str, str]


class ChildDied(Exception):
    """The child crashed or ran out of time. The message follows a subject, as in "was killed by SIGSEGV"."""


class ChildTimedOut(ChildDied):
    """The child was stopped at its time limit."""


class ChildKilled(ChildDied):
    """The child got a SIGKILL that was not ours, which is how Linux frees memory."""


class ChildBug(Exception):
    """The function raised something other than a `BuildError`. The message is the child's traceback."""


class Child:
    """Starts on the first call, and again after it died. One thread may use it at a time."""

    def __init__(
        self, preload: Sequence[str] = (), *, quiet: bool = False, interpreter: Interpreter | None = None
    ) -> None:
        """`preload` names modules to import ahead of the first call. `quiet` discards what the child prints."""
        self._preload = list(preload)
        self._quiet = quiet
        self._interpreter = interpreter
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def is_running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def start(self) -> subprocess.Popen[bytes]:
        if self._process is None or not self.is_running:
            self._process = subprocess.Popen(
                self._command(),
                env=self._interpreter.variables if self._interpreter else None,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL if self._quiet else None,
                start_new_session=True,  # Ctrl-C is the parent's to handle
            )
        return self._process

    def _command(self) -> list[str]:
        if self._interpreter is None:
            path = [os.path.abspath(entry) for entry in sys.path]
            return [sys.executable, "-c", _BOOT.format(path=path, preload=self._preload)]
        package = os.fspath(Path(__file__).absolute().parent.with_name("__init__.py"))
        boot = _BOOT_ELSEWHERE.format(package=package, preload=self._preload)
        return [os.fspath(self._interpreter.python), "-P", "-c", boot]

    def call(
        self, function: Callable[[*Arguments], Result], *arguments: *Arguments, timeout: float | None = None
    ) -> Result:
        """Run `function` in the child, and return its result or raise its `BuildError`.

        The function is pickled by name. A library that the caller must not load is imported in its body.
        """
        process = self.start()
        assert process.stdin and process.stdout
        expired = threading.Event()

        def expire() -> None:
            expired.set()
            _kill(process.pid)

        timer = None if timeout is None else threading.Timer(timeout, expire)
        if timer:
            timer.daemon = True
            timer.start()
        try:
            _send(process.stdin, pickle.dumps((function, arguments), pickle.HIGHEST_PROTOCOL))
            succeeded, value = pickle.load(process.stdout)
        except (EOFError, OSError, ValueError, pickle.UnpicklingError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(5)
            self.close()
            if expired.is_set():
                raise ChildTimedOut(f"did not finish in {timeout:g} s") from None
            ending = ChildKilled if process.returncode == -_SIGKILL else ChildDied
            raise ending(describe_exit(process.returncode)) from None
        except BaseException:
            self.close()  # its answer would be taken for the next call's
            raise
        finally:
            if timer:
                timer.cancel()
        if not succeeded:
            raise value
        result: Result = value
        return result

    def kill(self) -> None:
        """End the child from any thread. A call in progress raises `ChildDied`."""
        if process := self._process:
            _kill(process.pid)

    def close(self) -> None:
        process, self._process = self._process, None
        if process is None:
            return
        _kill(process.pid)
        process.wait()
        for pipe in (process.stdin, process.stdout):
            with contextlib.suppress(OSError):
                assert pipe
                pipe.close()


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    return f"was killed by {next((known.name for known in signal.Signals if known == -status), f'signal {-status}')}"


def serve(preload: Sequence[str]) -> None:
    """The child's main loop: import `preload`, then answer requests until the parent is gone."""
    requests, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    # Whatever the functions read or print must stay out of the pipes.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    outlive_readers()
    pending: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(requests, pending), daemon=True).start()
    # Left alone, the threads of NumPy's OpenBLAS spin for about 0.1 s after its import, on the core that others need.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "18")
    gc.disable()  # imports make many objects and free few
    for module in preload:
        with contextlib.suppress(Exception):  # the call that needs the module reports the failure
            importlib.import_module(module)
    gc.freeze()
    gc.enable()
    while True:
        answer = _answer(pending.get())
        with contextlib.suppress(OSError):  # nobody reads it any longer
            sys.stdout.flush()
        with contextlib.suppress(BrokenPipeError):  # the parent is gone, which the listener is about to see
            _send(answers, answer)


def _listen(requests: IO[bytes], pending: "queue.SimpleQueue[bytes]") -> None:
    try:
        while True:
            pending.put(pickle.load(requests))
    finally:
        _kill(os.getpid())  # the pipe closed: the parent is gone


def _answer(request: bytes) -> tuple[bool, object]:
    try:
        function, arguments = pickle.loads(request)
        return True, function(*arguments)
    except BuildError as error:
        return False, error
    except OSError as error:
        return False, from_os_error(error)
    except Exception as error:
        if isinstance(error, MemoryError) or lacks_memory(error):
            return False, out_of_memory(str(error) or "an allocation failed")
        return False, ChildBug(traceback.format_exc().rstrip())


def _send(pipe: IO[bytes], message: object) -> None:
    pipe.write(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))
    pipe.flush()


def _kill(leader: int) -> None:
    with contextlib.suppress(OSError):
        if sys.platform == "win32":
            os.kill(leader, signal.SIGTERM)
        else:
            os.killpg(leader, signal.SIGKILL)
