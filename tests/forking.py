"""Python processes forked from a server that has the large libraries loaded, since imports are most of a test build.

The server loads nothing of zoomake's, so each process imports that as it always does.
"""

import atexit
import contextlib
import gc
import importlib
import inspect
import itertools
import os
import pickle
import runpy
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile

_LIBRARIES = """
    numpy numpy.random numpy.typing onnx onnx.inliner onnx.parser onnx_graphsurgeon onnxruntime
    google.protobuf.json_format doit doit.__main__ doit.tools filelock requests tomli tomlkit tqdm
    argparse concurrent.futures.thread csv difflib graphlib gzip importlib.metadata importlib.resources mmap sqlite3
    tarfile zipfile
""".split()  # noqa: SIM905

# Python and the libraries read these as they start, which is too early for a fork to change them.
_READ_AT_START = ("PYTHON", "LC_", "LANG", "TZ", "LD_", "OMP_", "OPENBLAS_", "ORT_", "PROTOCOL_BUFFERS_")


def _start_settings(environment):
    return {name: value for name, value in environment.items() if name.startswith(_READ_AT_START)}


class Forked(subprocess.Popen):
    """A `Popen` of `python -m` or `python -c`. The server at `address` forks it, and reports how it ended."""

    def __init__(self, address, command, **options):
        self._address = address
        super().__init__(command, **options)

    def _execute_child(self, *arguments):
        given = inspect.signature(super()._execute_child).bind(*arguments).arguments
        ends = [given[name] for name in ("p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite")]
        streams = [number if end == -1 else end for number, end in enumerate((ends[0], ends[3], ends[5]))]
        request = given["args"], os.path.abspath(given["cwd"] or "."), dict(given["env"] or os.environ)
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(self._address)
            socket.send_fds(connection, [b"."], streams)
            connection.sendall(pickle.dumps((*request, given["start_new_session"])))
            self._reports = connection.makefile("rb", buffering=0)
        self._close_pipe_fds(*ends)
        self.pid = int(self._reports.readline())
        self._child_created = True

    def _try_wait(self, flags):
        if flags & os.WNOHANG and not select.select([self._reports], [], [], 0)[0]:
            return 0, 0
        with self._reports:
            return self.pid, int(self._reports.readline())

    def _internal_poll(self, _deadstate=None):
        if self.returncode is None and _deadstate is None and self._waitpid_lock.acquire(blocking=False):
            try:
                if self.returncode is None and (ended := self._try_wait(os.WNOHANG))[0]:
                    self.returncode = os.waitstatus_to_exitcode(ended[1])
            finally:
                self._waitpid_lock.release()
        return self.returncode

    def __del__(self):
        """The server reaps the process, so there is nothing to clean up."""


class Servers:
    """Two servers take turns. Forks share their server's hash seed, and a build must not depend on that seed."""

    def __init__(self):
        self._environment = dict(os.environ)
        self._turns = itertools.cycle(range(2))
        self._addresses = {}

    def can_fork(self, environment):
        return sys.platform == "linux" and _start_settings(environment) == _start_settings(self._environment)

    def fork(self, command, **options):
        turn = next(self._turns)
        if turn not in self._addresses:
            self._addresses[turn] = self._start()
        return Forked(self._addresses[turn], command, **options)

    def _start(self):
        folder = tempfile.mkdtemp(prefix="forks-")
        address = os.path.join(folder, "socket")
        command = [sys.executable, "-m", __name__, address]
        server = subprocess.Popen(
            command, cwd=folder, env=self._environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        atexit.register(shutil.rmtree, folder)
        atexit.register(server.communicate)
        assert server.stdout.readline() == b"ready\n"
        return address


def _serve(address):
    """Runs until its standard input closes. Returns only in a fork, with the connection that asked for it."""
    for library in _LIBRARIES:
        importlib.import_module(library)
    gc.freeze()  # a collection in a fork would copy every page
    listener = socket.create_server(address, family=socket.AF_UNIX)
    ended, wakeup = socket.socketpair()
    wakeup.setblocking(False)
    signal.set_wakeup_fd(wakeup.fileno())
    signal.signal(signal.SIGCHLD, lambda *_: None)
    print("ready", flush=True)
    clients = {}
    while sys.stdin not in (ready := select.select([sys.stdin, listener, ended], [], [])[0]):
        if ended in ready:
            ended.recv(4096)
            _report_exits(clients)
        if listener in ready:
            connection = listener.accept()[0]
            if pid := os.fork():
                clients[pid] = connection
                continue
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            for other in (listener, ended, wakeup, *clients.values()):
                other.close()
            return connection
    sys.exit()


def _report_exits(clients):
    while clients and (ended := os.waitpid(-1, os.WNOHANG))[0]:
        with clients.pop(ended[0]) as connection, contextlib.suppress(OSError):  # the client may have been killed
            connection.sendall(b"%d\n" % ended[1])


def _take_request(connection):
    """Give this fork the streams, folder and environment that were asked for. Returns the command to run."""
    with connection, connection.makefile("rb") as requests:
        streams = socket.recv_fds(connection, 1, 3)[1]
        command, folder, environment, new_session = pickle.load(requests)
        for number, stream in enumerate(streams):
            os.dup2(stream, number)
            os.close(stream)
        if new_session:
            os.setsid()
        connection.sendall(b"%d\n" % os.getpid())  # only now can the client kill the new process group
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None
    sys.modules["numpy.random"].seed()  # or every fork would draw the same numbers
    return command


def _fork_workers(address):
    """Fork the workers and runtime processes too. They are the `python -c` commands with a session of their own."""
    execute, settings = subprocess.Popen, _start_settings(os.environ)

    class Popen(execute):
        def __new__(cls, command, *arguments, **options):
            is_worker = options.get("start_new_session") and list(command)[:2] == [sys.executable, "-c"]
            if is_worker and _start_settings(options.get("env") or os.environ) == settings:
                return Forked(address, command, *arguments, **options)
            return super().__new__(cls)

    subprocess.Popen = Popen


def _run(option, target, *arguments):
    sys.argv = [option, *arguments]
    sys.path[0] = os.getcwd() if option == "-m" else ""
    if option == "-m":
        sys.modules.pop(f"{target}.__main__", None)
        runpy.run_module(target, run_name="__main__", alter_sys=True)
    else:
        exec(target, {"__name__": "__main__"})


def _main(address):
    command = _take_request(_serve(address))
    _fork_workers(address)
    _run(*command[1:])


if __name__ == "__main__":
    _main(sys.argv[1])
