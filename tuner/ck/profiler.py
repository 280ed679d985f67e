"""ckProfiler's command lines, to run here or to print for another machine."""

import shlex
import subprocess
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from gemmtune.kernels.core.errors import InputError, TuningError
from gemmtune.kernels.core.keys.ck import CkKey
from gemmtune.kernels.core.problem import Problem, ceil_div
from gemmtune.kernels.families.ck import instances
from gemmtune.tuner.ck import log
from gemmtune.tuner.shapes.document import Document

_INT4, _B_IS_N_BY_K, _GROUPS_OF_128, _DECIMAL_INPUTS, _NO_DUMP, _TIMED, _PACKED = 8, 1, 1, 2, 0, 1, -1
WARMUPS, ROTATING_MIB = 20, 512  # Rotating through copies keeps the weights out of the cache.
MIN_ITERATIONS, MAX_ITERATIONS = 50, 8192


def iterations(key: CkKey) -> int:
    """ckProfiler makes at most one copy for each iteration, so small weights need many to fill the rotation."""
    return min(max(MIN_ITERATIONS, ceil_div(ROTATING_MIB << 20, key.weight_bytes())), MAX_ITERATIONS)


@dataclass(frozen=True)
class Profiler:
    program: str
    verify: bool = False

    def commands(self, problem: Problem[CkKey]) -> list[list[str]]:
        """One for each KBatch, since CK's own sweep misses legal values and tries some that read the wrong scales."""
        kind = ("gemm_b_scale", _INT4, _B_IS_N_BY_K, _GROUPS_OF_128)
        mode = (int(self.verify), _DECIMAL_INPUTS, _NO_DUMP, _TIMED)
        sizes = (problem.m, problem.key.n, problem.key.k, _PACKED, _PACKED, _PACKED)
        return [
            [self.program, *map(str, (*kind, *mode, *sizes, kbatch, WARMUPS, iterations(problem.key), ROTATING_MIB))]
            for kbatch in instances.kbatches(problem.key)
        ]

    def script(self, problems: Iterable[Problem[CkKey]]) -> str:
        """For a POSIX shell. Its output is a log that names the GPU."""
        commands = [command for problem in problems for command in self.commands(problem)]
        lines = [
            "#!/bin/sh",
            "# Run `sh THIS_FILE > sweep.log` beside the GPU, then `gemmtune ck import sweep.log` anywhere.",
            "exec 2>&1  # Only its place among the times tells which instance a verification error is about.",
            f"echo '{log.ANNOUNCEMENT} {len(commands)}'",
            "rocminfo",
            # `command` keeps the shell from reading a program's name as an assignment or a keyword.
            *(f'command -- {shlex.join(command)}; echo "{log.EXIT_STATUS} $?"' for command in commands),
        ]
        return "\n".join(lines) + "\n"

    def profile(self, problem: Problem[CkKey]) -> list[log.Invocation]:
        return [each for command in self.commands(problem) for each in _invoke(command)]


def execute(command: Sequence[str]) -> subprocess.CompletedProcess[str]:
    """Both streams share one pipe, which keeps their order."""
    return subprocess.run(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
    )


def _invoke(command: Sequence[str]) -> list[log.Invocation]:
    try:
        done = execute(command)
    except OSError as error:
        raise InputError(f"cannot run {command[0]!r}: {error.strerror}; name ckProfiler with --profiler") from None
    name = f"`{shlex.join(command)}`"
    # A failed verification gives 1 too, but only after a whole report.
    if done.returncode and not (done.returncode == 1 and "Best Perf" in done.stdout):
        last_words = done.stdout.strip().rpartition("\n")[2][:200]
        raise TuningError(f"{name} ended with status {done.returncode} after printing {last_words!r}")
    return log.read(Document(f"the output of {name}", f"{done.stdout}\n{log.EXIT_STATUS} {done.returncode}"))
