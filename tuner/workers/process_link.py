"""A link to a child process. Run as a module, this is the child."""

import contextlib
import fcntl
import gc
import importlib
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import cloudpickle

from gemmtune.kernels.core.problem import Environment
from gemmtune.tuner.measure.worker import Worker
from gemmtune.tuner.workers.link import START_DEADLINE_S, DeviceBusy, Fault, Host, await_start, unpack

Child = tuple[subprocess.Popen[bytes], Connection]
_spares: list[Child] = []


class ProcessLink:
    """multiprocessing.Process would import the caller's script again, which few callers of `tune` guard against."""

    def __init__(self, make_worker: Callable[[], Worker], environment: Environment) -> None:
        self._make_worker, self.environment = make_worker, environment
        self._child: Child | None = None
        self._is_ready = False

    def start(self) -> None:
        if self._child is None:
            self._child, self._is_ready = _spares.pop() if _spares else _spawn(), False
            with contextlib.suppress(ConnectionError):  # The first call finds out why the child died.
                _send(self._child[1], sys.path)  # Loading a kernel may have added to it since a spare started.
                _send(self._child[1], self._make_worker)

    def call(self, method: str, arguments: tuple[object, ...], deadline_s: float) -> Any:
        self.start()
        if not self._is_ready:
            await_start(lambda: self._exchange("environment", (), START_DEADLINE_S))
            self._is_ready = True
        return self._exchange(method, arguments, deadline_s)

    def stop(self) -> None:
        child, self._child = self._child, None
        if child:
            _kill(child)

    def _exchange(self, method: str, arguments: tuple[object, ...], deadline_s: float) -> Any:
        if (child := self._child) is None:
            raise Fault("the worker was stopped")
        process, connection = child
        try:
            _send(connection, (method, arguments))
            if not connection.poll(deadline_s):
                raise Fault(f"the worker hung for {deadline_s:.0f} s")
            return unpack(connection.recv())
        except (EOFError, OSError):
            if (status := process.wait()) == -signal.SIGKILL:  # No kernel sends it, but Linux does when memory is out.
                raise DeviceBusy("the worker was killed, perhaps for lack of memory") from None
            raise Fault(f"the worker died: {signal.strsignal(-status) if status < 0 else f'status {status}'}") from None


@contextlib.contextmanager
def spare_child(*modules: str) -> Iterator[None]:
    """Starts a child for the next link to take, so that it imports `modules` while this process imports its own."""
    _spares.append(_spawn(*modules))
    try:
        yield
    finally:
        while _spares:
            _kill(_spares.pop())


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """For importing torch. Its objects are never freed, and scanning them costs a second, and more at exit."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _spawn(*modules: str) -> Child:
    """The child imports `modules` at once."""
    ours, theirs = multiprocessing.Pipe()
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(theirs.fileno()), *modules],
            stdin=subprocess.PIPE,  # It ends when we do, however we die.
            pass_fds=[theirs.fileno()],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            start_new_session=True,  # Ctrl-C is for us, and must not look like a crash.
        )
    return process, ours


def _kill(child: Child) -> None:
    with child[0] as process:
        process.kill()


def _send(connection: Connection, message: object) -> None:
    """As Ray does, so that a class from the caller's script or notebook arrives too."""
    connection.send_bytes(cloudpickle.dumps(message))


def _die_with_parent() -> None:
    """Our standard input closes when the parent dies."""

    def watch() -> NoReturn:
        os.read(sys.stdin.fileno(), 1)
        os._exit(1)

    # On Linux the closing raises SIGIO, which kills even a call that hangs with the interpreter lock held.
    fcntl.fcntl(sys.stdin, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(sys.stdin, fcntl.F_SETFL, os.O_ASYNC)
    threading.Thread(target=watch, daemon=True).start()  # For other systems, and a parent that is already dead.


def _serve(connection: Connection, modules: Sequence[str]) -> None:
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # The parent's standard output is for its results.
    _die_with_parent()
    with contextlib.suppress(EOFError, ConnectionError):
        with collector_paused():
            for module in modules:
                importlib.import_module(module)
            sys.path[:] = connection.recv()
            host = Host(connection.recv())
            host.answer("environment", ())  # Start up while the parent is still planning.
        while True:
            _send(connection, host.answer(*connection.recv()))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])), sys.argv[2:])
