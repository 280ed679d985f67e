"""A worker for real processes that misbehaves to order. It imports no torch, so a restart is quick."""

import ctypes
import faulthandler
import os
import signal
import time
import zlib
from dataclasses import dataclass, field
from pathlib import Path

from gemmtune.db.measurement import Measurement
from gemmtune.kernels.core.problem import Device, Environment
from gemmtune.tuner.measure.worker import Verdict
from gemmtune.tuner.workers.link import Host, unpack

ENVIRONMENT = Environment(Device("test cpu", "cpu", 1), "1", "none", "none")
REJECTED = "8 bytes of registers spill"  # by the compiler, so that the config never runs


@dataclass
class ScriptedWorker:
    folder: Path  # shared by all the workers of a test
    source: str = ""
    environment: Environment = ENVIRONMENT
    faults: dict = field(default_factory=dict)  # by instance name or key's N; "*" for every timing; "verify"
    slowdown: float = 1
    delays: tuple = (1, 1.001) * 4  # a factor for each sample
    anchor_us: float = 50
    flattered: str = ""  # an instance that is the fastest when screened, and the slowest in a race
    bad_rows: bool = False
    is_poisoned: bool = False

    def __call__(self):
        """It is its own factory."""
        if (self.folder / "no more starts").exists():
            raise RuntimeError("no such device")
        self._log("starts", os.getpid())
        return self

    def logged(self, name):
        return (self.folder / name).read_text().splitlines() if (self.folder / name).exists() else []

    def spoil(self):
        """Every result of the latest process is wrong from now on, as if its memory were corrupt."""
        self._log("spoilt", self.logged("starts")[-1])

    def prepare(self, key, configs, m=None):
        pass

    def screen(self, problem, configs):
        return self._measure("screen", problem, configs)

    def race(self, problem, configs):
        return self._measure("race", problem, configs)

    def audit(self, problem, configs):
        return self._measure("audit", problem, configs)

    def verify(self, entry):
        self._misbehave(self.faults.get("verify"))
        return [Verdict(entry.key, row, "wrong result" if self.bad_rows else None) for row in entry.rows]

    def _measure(self, stage, problem, configs):
        self._log("calls", f"{stage} {problem.key.n} {os.getpid()}")
        while (self.folder / "hold").exists():
            time.sleep(0.02)
        self._misbehave(self.faults.get("*") or self.faults.get(problem.key.n))
        results = []
        for config in configs:
            failure = self._misbehave(self.faults.get(config.instance))
            if str(os.getpid()) in self.logged("spoilt"):
                failure = "wrong result"
            time_us = self.slowdown * (100 + zlib.crc32(str(config).encode()) % 50)
            if config.instance == self.flattered:
                time_us = 1 if stage == "screen" else 200
            samples = () if failure else tuple(time_us * each for each in self.delays)
            error = None if failure == REJECTED else 0.1
            results.append(Measurement(problem, config, self.source, stage, samples, self.anchor_us, error, failure))
        return results

    def _misbehave(self, fault):
        if self.is_poisoned:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        if fault and fault.endswith(" once"):
            if self.logged("spent"):
                return None
            self._log("spent", fault)
        match fault and fault.removesuffix(" once"):
            case "segfault":
                faulthandler.disable()
                ctypes.string_at(0)
            case "hang":
                self._log("hung", os.getpid())
                time.sleep(600)
            case "hang with the interpreter lock":
                self._log("hung", os.getpid())
                ctypes.PyDLL(None).sleep(600)
            case "killed for memory":
                os.kill(os.getpid(), signal.SIGKILL)
            case "sticky error":
                self.is_poisoned = True
                self._misbehave(None)
            case "out of memory":
                raise RuntimeError("CUDA out of memory. Tried to allocate 2 GiB")
            case "busy":
                raise RuntimeError("CUDA error: CUDA-capable device(s) is/are busy or unavailable")
            case other:
                return other
        return None

    def _log(self, name, line):
        with (self.folder / name).open("a") as file:
            print(line, file=file)


class InlineLink:
    """A link without a process, for tests of what lies above the supervisor."""

    def __init__(self, worker, environment=None):
        self.environment, self._worker, self._host = environment or worker.environment, worker, None

    def start(self):
        self._host = self._host or Host(self._worker)

    def call(self, method, arguments, deadline_s):
        self.start()
        return unpack(self._host.answer(method, arguments))

    def stop(self):
        self._host = None
