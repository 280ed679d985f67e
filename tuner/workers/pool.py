"""A supervised worker for each device."""

import contextlib
import functools
import importlib.util
import logging
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

from gemmtune.kernels.core.errors import InputError, TuningError
from gemmtune.kernels.core.keys.registry import KEY_TYPES
from gemmtune.kernels.core.problem import Device, Environment
from gemmtune.kernels.cuda import devices
from gemmtune.kernels.ops.tunable.loading import ORIGINS
from gemmtune.tuner.measure.local import LocalWorker
from gemmtune.tuner.workers.link import Fault, Link, WorkerGone
from gemmtune.tuner.workers.process_link import ProcessLink
from gemmtune.tuner.workers.supervisor import DEADLINE_S, Supervisor

log = logging.getLogger("gemmtune")


def local_links(names: Sequence[str | torch.device]) -> list[Link]:
    """By default one for every GPU, or else one for the CPU."""
    every = [f"cuda:{index}" for index in range(torch.cuda.device_count())] or ["cpu"]
    places = [devices.find_device(name) for name in names or every]
    return [ProcessLink(worker_factory(device), devices.environment(device)) for device in places]


def ray_links(address: str) -> Sequence[Link]:
    if importlib.util.find_spec("ray") is None:
        raise InputError("a Ray cluster needs gemmtune's `ray` extra")
    from gemmtune.tuner.workers import ray_link

    return ray_link.connect(address, worker_factory())


def worker_factory(device: torch.device | None = None) -> Callable[[], LocalWorker]:
    """For another process, which knows only the package's own key types and kernels."""
    return functools.partial(LocalWorker, device, tuple(KEY_TYPES.values()), tuple(ORIGINS.values()))


@contextlib.contextmanager
def supervised(links: Sequence[Link], deadline_s: float = DEADLINE_S) -> Iterator[dict[Environment, list[Supervisor]]]:
    """The workers by environment. A table has one entry for each device, so each device gets one environment."""
    workers = [Supervisor(link, deadline_s) for link in links]
    pool = ThreadPoolExecutor(len(workers) or 1)  # A remote worker must start before it can tell its environment.
    try:
        worker_pools: dict[Environment, list[Supervisor]] = {}
        for worker, answer in [(worker, pool.submit(getattr, worker, "environment")) for worker in workers]:
            try:
                worker_pools.setdefault(answer.result(), []).append(worker)
            except (WorkerGone, Fault) as error:
                log.warning("A GPU is left out: %s", error)
                worker.close()
        chosen: dict[Device, Environment] = {}
        for environment in sorted(worker_pools, key=lambda each: (-len(worker_pools[each]), repr(each))):
            if chosen.setdefault(environment.device, environment) != environment:
                log.warning("GPUs whose software differs from that of most of their kind are left out: %s", environment)
        if not chosen:
            raise TuningError("no worker can be started")
        yield {environment: worker_pools[environment] for environment in chosen.values()}
    finally:
        for worker in workers:
            worker.close()
        pool.shutdown()
