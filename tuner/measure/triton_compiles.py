"""Compiles the Triton kernels that a call would need, on all cores, into Triton's own cache.

Triton's compiler holds the interpreter lock for much of its time, so it takes processes. They are forked, which hands
them the kernels without importing anything again, and they never touch the GPU.
"""

import contextlib
import ctypes
import gc
import json
import multiprocessing
import os
import signal
import sys
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor, wait
from typing import Any

from gemmtune.kernels.core.problem import Config, Key, Problem

PROBES = 4  # calls that may show no Triton kernel before the function counts as having none
_PR_SET_PDEATHSIG = 1

_functions: list[Any] = []  # A child finds a kernel by its place here.


class TritonCompiles:
    def __init__(self) -> None:
        self._pool: ProcessPoolExecutor | None = None
        self._jobs: dict[tuple[int, str], Future[float]] = {}
        self._needs: dict[tuple[Problem[Key], Config], list[Future[float]]] = {}
        self._probes = Counter[str]()  # by operation
        self._users: set[str] = set()  # the operations that have shown a Triton kernel

    @property
    def seconds(self) -> float:
        """That the finished compiles took, added up."""
        return sum(job.result() for job in self._jobs.values() if job.done() and not job.exception())

    def is_wanted(self, problem: Problem[Key], config: Config) -> bool:
        op, is_new = problem.key.op, (problem, config) not in self._needs
        return is_new and "triton" in sys.modules and (op in self._users or self._probes[op] < PROBES)

    def wait(self, problem: Problem[Key], config: Config) -> None:
        wait(self._needs.get((problem, config), ()))

    def start(self, problem: Problem[Key], config: Config, call: Callable[[], object]) -> None:
        """Makes the call, but skips each launch of a kernel that is not yet compiled, and starts compiling that."""
        from triton import knobs

        jobs = self._needs.setdefault((problem, config), [])

        def defer(*, fn: Any, compile: dict[str, Any], **others: object) -> bool:
            jobs.append(self._submit(fn.jit_function, compile))
            self._users.add(problem.key.op)
            return True

        self._probes[problem.key.op] += 1
        earlier, knobs.runtime.jit_cache_hook = knobs.runtime.jit_cache_hook, defer
        try:
            with contextlib.suppress(Exception):  # The real call will raise it again, and be blamed.
                call()
        finally:
            knobs.runtime.jit_cache_hook = earlier

    def _submit(self, function: Any, request: dict[str, Any]) -> Future[float]:
        from triton.runtime import driver

        if not any(each is function for each in _functions):
            _functions.append(function)
            self._retire_pool()
        place = next(place for place, each in enumerate(_functions) if each is function)
        if (name := (place, request["key"])) not in self._jobs:
            source = request["signature"], request["constants"], request["configs"][0]
            job = (
                place,
                source,
                driver.active.get_current_target(),
                json.loads(request["specialization_data"])["options"],
            )
            try:
                self._jobs[name] = self._running_pool().submit(_compile, *job)
            except BrokenExecutor:  # The compiler crashed on an earlier config.
                self._retire_pool()
                self._jobs[name] = self._running_pool().submit(_compile, *job)
        return self._jobs[name]

    def _running_pool(self) -> ProcessPoolExecutor:
        if self._pool is None:
            cores = len(os.sched_getaffinity(0))
            self._pool = ProcessPoolExecutor(cores, multiprocessing.get_context("fork"), _start_child)
        return self._pool

    def _retire_pool(self) -> None:
        """It finishes what it has."""
        if self._pool is not None:
            self._pool.shutdown(wait=False)
        self._pool = None


def _start_child() -> None:
    gc.freeze()  # Collecting the parent's garbage would free CUDA's objects, which a forked process must not touch.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # A worker that hangs is killed without warning.
    os.nice(10)  # The process that measures comes first.


def _compile(place: int, source: tuple[Any, ...], target: Any, options: dict[str, Any]) -> float:
    function, start = _functions[place], time.monotonic()
    with contextlib.suppress(Exception):  # As above.
        function.compile(function.ASTSource(function, *source), target, {n: _tuples(v) for n, v in options.items()})
    return time.monotonic() - start


def _tuples(value: object) -> object:
    """Options are part of the cache's key, and JSON has made lists of their tuples."""
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


COMPILES = TritonCompiles()
