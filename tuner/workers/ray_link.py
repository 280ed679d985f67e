"""Links to Ray actors, one for each GPU of a cluster."""

import contextlib
import functools
import re
import signal
import socket
import threading
from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

import ray

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.problem import Environment
from gemmtune.tuner.measure.worker import Worker
from gemmtune.tuner.workers.link import START_DEADLINE_S, DeviceBusy, Fault, Host, await_start, unpack

CONNECT_DEADLINE_S = 30


def connect(address: str, make_worker: Callable[[], Worker]) -> list["RayLink"]:
    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        _check_listening(address)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot reach a Ray cluster at {address}: {error}") from None
    try:
        if not ray.is_initialized():
            ray.init(address, logging_level="error", log_to_driver=False)
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(f"cannot join the Ray cluster at {address}: {_cause(address, error)}") from None
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, on_sigterm)  # Ray installs its own, with another exit status.
    nodes = [node for node in ray.nodes() if node["Alive"]]
    links = [
        RayLink(make_worker, node["NodeID"]) for node in nodes for _ in range(int(node["Resources"].get("GPU", 0)))
    ]
    if not links:
        raise InputError(f"the Ray cluster at {address} has no GPU")
    return links


def _cause(address: str, error: Exception) -> str:
    said = " ".join(f"{error} {error.__cause__ or ''}".split())
    if mismatch := re.search("Version mismatch: (.*)", said):
        return f"{mismatch[1]}; install the cluster's versions here"
    if "Starting Ray client server failed" in said:
        return "Ray's client server died as it forked; try again, or start the head with GRPC_ENABLE_FORK_SUPPORT=0"
    if "://" not in address:
        return f"{said}. HOST:PORT works only on a node of the cluster; from elsewhere use ray://HOST:10001"
    return said


def _check_listening(address: str) -> None:
    """Ray itself goes on trying a port where nobody listens for many minutes."""
    parts = urlsplit(address if "://" in address else f"//{address}")
    if parts.hostname and parts.port:
        socket.create_connection((parts.hostname, parts.port), CONNECT_DEADLINE_S).close()


class RayLink:
    """The actor stays on its node through restarts, so that its environment stays the same."""

    def __init__(self, make_worker: Callable[[], Worker], node: str) -> None:
        placement = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node, soft=False)
        actors = ray.remote(num_gpus=1, num_cpus=0, scheduling_strategy=placement)(Host)
        self._new_actor = functools.partial(actors.remote, make_worker)
        self._actor: Any = None
        self._is_ready = False
        self._environment: Environment | None = None

    @property  # In Python 3.11 a cached_property has one lock for all instances, so actors would start one by one.
    def environment(self) -> Environment:
        self._environment = self._environment or self.call("environment", (), START_DEADLINE_S)
        return self._environment

    def start(self) -> None:
        if self._actor is None:
            self._is_ready = False
            with contextlib.suppress(ConnectionError):  # Ray Client's. The next call then finds no worker.
                self._actor = self._new_actor()

    def call(self, method: str, arguments: tuple[object, ...], deadline_s: float) -> Any:
        self.start()
        if not self._is_ready:
            await_start(lambda: self._exchange("environment", (), START_DEADLINE_S))
            self._is_ready = True
        return self._exchange(method, arguments, deadline_s)

    def stop(self) -> None:
        actor, self._actor = self._actor, None
        if actor is not None:
            with contextlib.suppress(ConnectionError):
                ray.kill(actor)

    def _exchange(self, method: str, arguments: tuple[object, ...], deadline_s: float) -> Any:
        if (actor := self._actor) is None:
            raise Fault("the worker was stopped")
        try:
            return unpack(ray.get(actor.answer.remote(method, arguments), timeout=deadline_s))
        except ray.exceptions.GetTimeoutError:
            raise Fault(f"the worker hung for {deadline_s:.0f} s") from None
        except ray.exceptions.OutOfMemoryError:
            raise DeviceBusy("Ray killed the worker, since its node is out of memory") from None
        except (ray.exceptions.RayError, ConnectionError) as error:
            raise Fault(f"the worker died: {type(error).__name__}") from None
