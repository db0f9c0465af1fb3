"""Processes that share one copy of the imported libraries.

A launcher imports the modules once, freezes the garbage collector, and forks a worker for each job.
It never sees a job, so a worker holds no data but its own. The standard library's fork server
would do, but it runs the caller's script again in every worker.
"""

import gc
import os
import signal
import socket
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Iterable
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection
from typing import Any, Self

from fedcohort_core.errors import FedcohortError


class Worker[T]:
    """The caller's handle on a process that runs one job."""

    def __init__(self, name: str, connection: Connection) -> None:
        self._name = name
        self._connection = connection
        # Once it is known: whether the job succeeded, and its result or its error.
        self._outcome: tuple[bool, Any] | None = None

    def check(self) -> None:
        """Raise if the worker has failed or died."""
        if self._outcome or self._connection.poll():
            self.result()

    def result(self) -> T:
        """Wait for the job's result. Raises FedcohortError if it failed or its process died."""
        try:
            self._outcome = self._outcome or self._connection.recv()
        except EOFError, OSError:
            raise FedcohortError(
                f"The process of {self._name} was killed, perhaps for lack of memory."
            ) from None
        succeeded, value = self._outcome
        if not succeeded:
            raise FedcohortError(f"The process of {self._name} failed: {value}")
        return value  # type: ignore[no-any-return]

    def close(self) -> None:
        """Hang up on the process, which then exits."""
        self._connection.close()


class Launcher:
    """The caller's handle on the launcher, which starts importing `modules` at once.

    It is for a `with` block, which no worker outlives.
    """

    def __init__(self, modules: Iterable[str]) -> None:
        if not hasattr(os, "fork"):
            raise FedcohortError("This system cannot fork site processes. Use --in-process.")
        self._control, launcher_end = socket.socketpair()
        environment = os.environ | {
            "OMP_NUM_THREADS": "1",
            "OPENBLAS_NUM_THREADS": "1",
            "MKL_NUM_THREADS": "1",
            "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
        }
        with launcher_end:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(launcher_end.fileno()), *modules],
                pass_fds=[launcher_end.fileno()],
                stdin=subprocess.DEVNULL,
                env=environment,
                # Its own group: Ctrl-C reaches only the caller, which then ends the group.
                process_group=0,
            )
        self._workers: list[Worker[Any]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGTERM)
        self._control.close()
        for worker in self._workers:
            worker.close()
        self._process.wait()

    def start[T](self, name: str, job: Callable[[], T]) -> Worker[T]:
        """Run a job, which must pickle, in a new worker. name: what errors call it."""
        caller_end, worker_end = socket.socketpair()
        connection = Connection(caller_end.detach())
        worker: Worker[T] = Worker(name, connection)
        self._workers.append(worker)
        try:
            with worker_end:
                socket.send_fds(self._control, [b"."], [worker_end.fileno()])
            connection.send(job)
        except OSError:
            raise FedcohortError(f"The process of {name} could not be started.") from None
        return worker


def _launch(control: socket.socket, modules: list[str]) -> None:
    """Import the modules, fork a worker for each socket that arrives, and reap the workers."""
    gc.disable()
    for module in modules:
        import_module(module)
    gc.freeze()
    # From here on it outlives its workers, to reap them.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    with suppress(ConnectionError):
        while True:
            _, descriptors, _, _ = socket.recv_fds(control, bufsize=1, maxfds=1)
            if not descriptors:
                break
            if os.fork() == 0:
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
                control.close()
                gc.enable()
                _work(Connection(descriptors[0]))
            os.close(descriptors[0])
    with suppress(ChildProcessError):
        while True:
            os.wait()
    os._exit(0)


def _work(connection: Connection) -> None:
    """Receive one job, run it, send back its outcome, and exit."""
    try:
        job = connection.recv()
        threading.Thread(target=_exit_with_caller, args=[connection], daemon=True).start()
        try:
            outcome = True, job()
        except Exception as error:
            outcome = False, "".join(traceback.format_exception_only(error)).strip()
        connection.send(outcome)
    finally:
        os._exit(0)


def _exit_with_caller(connection: Connection) -> None:
    """Exit when the caller hangs up, which is all that can follow the job on the connection."""
    connection.poll(None)
    os._exit(0)


if __name__ == "__main__":
    _launch(socket.socket(fileno=int(sys.argv[1])), sys.argv[2:])
