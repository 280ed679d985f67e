"""Measures every config of a key at a few M, and what that would cost at many."""

import gzip
import itertools
import json
import os
import random
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from gemmtune.kernels.core.files import write_atomically
from gemmtune.kernels.core.params import params_of
from gemmtune.kernels.core.problem import Config, Key, Problem
from gemmtune.kernels.dispatch import catalog
from gemmtune.tuner.measure.triton_compiles import COMPILES
from gemmtune.tuner.measure.worker import Worker
from gemmtune.tuner.tuning.progress import log_line

COST_SAMPLE, CHUNK, AHEAD = 16, 16, 6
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
    def measured(self) -> int:
        return min(map(len, self.times_us.values()))

    @property
    def seconds(self) -> float:
        """The least that all configs at every M could take: compiles on all cores, wholly beside the measurements."""
        return self.configs * max(self.cost.compile_s / len(os.sched_getaffinity(0)), self.cost.measure_s)

    def fastest(self, m: int, count: int) -> list[Config]:
        timed = sorted((us, name.rpartition(" ")) for name, us in self.times_us[str(m)].items() if us)
        return [Config(instance, int(kbatch)) for _, (instance, _, kbatch) in timed[:count]]

    def write(self, path: Path) -> None:
        write_atomically(path, gzip.compress(json.dumps(asdict(self)).encode()))

    @classmethod
    def read(cls, path: Path) -> "Record":
        fields = json.loads(gzip.decompress(path.read_bytes()))
        return cls(**fields | {"cost": Cost(**fields["cost"])})


def begin(worker: Worker, key: Key, every_m: Sequence[int], ms: Sequence[int]) -> Record:
    """A record with no times yet. Triton's cache must be empty."""
    configs = _shuffled(worker, key)
    return Record(len(configs), _cost(worker, key, every_m, configs[:COST_SAMPLE]), 0, {str(m): {} for m in ms})


def measure(worker: Worker, key: Key, record: Record, seconds: float) -> Iterator[Record]:
    """Goes on from `record`, and yields it after each chunk of configs."""
    start, known = time.monotonic(), next(iter(record.times_us.values()))
    configs = [config for config in _shuffled(worker, key) if _name(config) not in known]
    configs.sort(key=lambda config: (params_of(config) or {}).get(SCHEDULING, 1) != 1)
    for first in range(0, len(configs), CHUNK):
        for m, times in record.times_us.items():
            worker.prepare(key, configs[first : first + AHEAD * CHUNK], int(m))
            for each in worker.screen(Problem(key, int(m)), configs[first : first + CHUNK]):
                times[_name(each.config)] = None if each.failure else each.time_us
        yield replace(record, wall_s=record.wall_s + (spent := time.monotonic() - start))
        if spent > seconds:
            return


def _cost(worker: Worker, key: Key, ms: Sequence[int], configs: Sequence[Config]) -> Cost:
    log_line(f"compiling {len(configs)} configs, for their cost")
    for m in ms:
        worker.prepare(key, configs, m)
    for m, config in itertools.product(ms, configs):
        COMPILES.wait(Problem(key, m), config)
    log_line("timing them")
    for m in ms:  # Makes the inputs and references, which a whole search pays for only once.
        worker.screen(Problem(key, m), [])
    start = time.monotonic()
    for m, first in itertools.product(ms, range(0, len(configs), CHUNK)):
        worker.screen(Problem(key, m), configs[first : first + CHUNK])
    return Cost(COMPILES.seconds / len(configs), (time.monotonic() - start) / len(configs))


def _shuffled(worker: Worker, key: Key) -> list[Config]:
    configs = sorted(catalog.candidates(Problem(key, 1), worker.environment.device))
    return random.Random(0).sample(configs, len(configs))


def _name(config: Config) -> str:
    return f"{config.instance} {config.kbatch}"
