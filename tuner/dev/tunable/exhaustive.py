"""Measures every config of a key at a few M, and what that would cost at many."""

import gzip
import itertools
import json
import os
import random
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from gemmtune.kernels.core.params import params_of
from gemmtune.kernels.core.problem import Config, Key, Problem
from gemmtune.kernels.dispatch import catalog
from gemmtune.tuner.measure.triton_compiles import COMPILES
from gemmtune.tuner.measure.worker import Worker

COST_SAMPLE, CHUNK, AHEAD, LEADERS = 48, 16, 6, 12
SCHEDULING = "GROUP_SIZE_M"  # only orders the tiles, so its other values are the last to be tried


@dataclass(frozen=True)
class Cost:
    """Of one config at every M, on average."""

    compile_s: float  # of one core
    measure_s: float


@dataclass(frozen=True)
class Record:
    configs: int  # that are valid
    cost: Cost
    wall_s: float  # of measuring `times_us`
    times_us: dict[str, dict[str, float | None]]  # by M, and by instance and KBatch; None if it failed

    @property
    def seconds(self) -> float:
        """The least that all configs at every M could take: compiles on all cores, wholly beside the measurements."""
        return self.configs * max(self.cost.compile_s / len(os.sched_getaffinity(0)), self.cost.measure_s)

    def fastest(self, m: int, count: int) -> list[Config]:
        timed = sorted((us, name.rpartition(" ")) for name, us in self.times_us[str(m)].items() if us)
        return [Config(instance, int(kbatch)) for _, (instance, _, kbatch) in timed[:count]]

    def write(self, path: Path) -> None:
        path.write_bytes(gzip.compress(json.dumps(asdict(self)).encode()))

    @classmethod
    def read(cls, path: Path) -> "Record":
        fields = json.loads(gzip.decompress(path.read_bytes()))
        return cls(**fields | {"cost": Cost(**fields["cost"])})


def measure(worker: Worker, key: Key, every_m: Sequence[int], ms: Sequence[int], seconds: float) -> Record:
    """Triton's cache must be empty. After `seconds` it stops, but still tries the leaders' other tile orders."""
    configs = sorted(catalog.candidates(Problem(key, 1), worker.environment.device))
    random.Random(0).shuffle(configs)
    cost, start = _cost(worker, key, every_m, configs[:COST_SAMPLE]), time.monotonic()
    record = Record(len(configs), cost, 0, {str(m): {} for m in ms})
    ordered = sorted(configs, key=lambda config: (params_of(config) or {}).get(SCHEDULING, 1) != 1)
    done = _screen(worker, key, ordered, record, start + seconds)
    leaders = {_tile(config) for m in ms for config in record.fastest(m, LEADERS)}
    _screen(worker, key, [config for config in ordered[done:] if _tile(config) in leaders], record, float("inf"))
    return Record(record.configs, cost, time.monotonic() - start, record.times_us)


def _cost(worker: Worker, key: Key, ms: Sequence[int], configs: Sequence[Config]) -> Cost:
    for m in ms:
        worker.prepare(key, configs, m)
    for m, config in itertools.product(ms, configs):
        COMPILES.wait(Problem(key, m), config)
    for m in ms:  # Makes the inputs and references, which a whole search pays for only once.
        worker.screen(Problem(key, m), [])
    start = time.monotonic()
    for m, first in itertools.product(ms, range(0, len(configs), CHUNK)):
        worker.screen(Problem(key, m), configs[first : first + CHUNK])
    return Cost(COMPILES.seconds / len(configs), (time.monotonic() - start) / len(configs))


def _screen(worker: Worker, key: Key, configs: Sequence[Config], record: Record, deadline: float) -> int:
    """How many it got through."""
    for first in range(0, len(configs), CHUNK):
        if time.monotonic() > deadline:
            return first
        for m, times in record.times_us.items():
            worker.prepare(key, configs[first : first + AHEAD * CHUNK], int(m))
            for each in worker.screen(Problem(key, int(m)), configs[first : first + CHUNK]):
                times[f"{each.config.instance} {each.config.kbatch}"] = None if each.failure else each.time_us
    return len(configs)


def _tile(config: Config) -> str:
    return repr({name: value for name, value in (params_of(config) or {}).items() if name != SCHEDULING})
