"""Calls a worker that lives in another process, where a kernel can crash or hang without harm."""

from collections.abc import Callable
from typing import Any, Protocol

from gemmtune.kernels.core.errors import TuningError
from gemmtune.kernels.core.problem import Environment
from gemmtune.tuner.measure.worker import Worker

START_DEADLINE_S = 180
_NOT_THE_KERNELS_FAULT = ("out of memory", "out_of_memory", "can't allocate memory", "busy or unavailable")


class Fault(Exception):
    """The worker crashed, hung or raised during a call. It must be stopped before the next."""


class DeviceBusy(Fault):
    """The device is full, or another process holds it."""


class DeviceUnavailable(TuningError):
    """The device stayed full or busy through every wait, which says nothing about any config."""


class WorkerGone(TuningError):
    """No worker can be started here any more."""

    def __init__(self, message: str, on_purpose: bool = False) -> None:
        super().__init__(message)
        self.on_purpose = on_purpose


class Link(Protocol):
    @property
    def environment(self) -> Environment: ...

    def start(self) -> None:
        """Begins to start a worker if none is running, and returns at once."""

    def call(self, method: str, arguments: tuple[object, ...], deadline_s: float) -> Any:
        """Starts a worker if need be, which the deadline does not cover. Raises Fault or WorkerGone."""

    def stop(self) -> None:
        """Kills the worker. May be called from any thread."""


class Host:
    """The far end of a link. It answers with a value or a Fault, since not every exception can be pickled."""

    def __init__(self, make_worker: Callable[[], Worker]) -> None:
        self._make_worker = make_worker
        self._worker: Worker | None = None

    def answer(self, method: str, arguments: tuple[object, ...]) -> object:
        try:
            self._worker = self._worker or self._make_worker()
            return self._worker.environment if method == "environment" else getattr(self._worker, method)(*arguments)
        except Exception as error:
            message = f"{type(error).__name__}: {error}".splitlines()[0]
            is_busy = isinstance(error, MemoryError) or any(sign in message.lower() for sign in _NOT_THE_KERNELS_FAULT)
            return DeviceBusy(message) if is_busy else Fault(message)


def unpack(answer: object) -> Any:
    if isinstance(answer, Fault):
        raise answer
    return answer


def await_start(ask_environment: Callable[[], Environment]) -> Environment:
    """A worker that fails before it has run any kernel is gone, unless its device is only busy."""
    try:
        return ask_environment()
    except DeviceBusy:
        raise
    except Fault as fault:
        raise WorkerGone(f"the worker cannot start: {fault}") from None
