"""The two ways in: running ckProfiler here, and importing its logs."""

import itertools
from collections.abc import Iterable, Sequence
from pathlib import Path

from gemmtune.db.connection import Database, Location
from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.keys.ck import CkKey
from gemmtune.kernels.core.problem import Device, Environment, Key, Problem
from gemmtune.tuner.ck import log, machine
from gemmtune.tuner.ck.profiler import Profiler
from gemmtune.tuner.ck.results import ResultWriter
from gemmtune.tuner.ck.samples import Sample, sample
from gemmtune.tuner.shapes.document import load


def run(problems: Iterable[Problem[CkKey]], profiler: Profiler, host: machine.Machine, db: Location) -> ResultWriter:
    """If ckProfiler crashes or the user interrupts it, each M that was finished is kept."""
    writer = ResultWriter(Database(db, create=True))
    for _, own in itertools.groupby(problems, lambda problem: problem.key):
        finished: list[Sample] = []
        try:
            for problem in own:
                samples = [sample(each, host) for each in profiler.profile(problem)]
                if not any(each.measurements for each in samples):
                    writer.errors.append(f"ckProfiler gave no usable result for {problem}")
                finished += samples
        finally:
            writer.add(finished)
    return writer


def import_logs(paths: Sequence[Path], device: Device | None, db: Location) -> ResultWriter:
    """Stores nothing unless every log is sound."""
    samples = [each for path in paths for each in _read(path, device)]
    _check_comparable(samples)
    writer = ResultWriter(Database(db, create=True))
    writer.add(samples)
    return writer


def _read(path: Path, device: Device | None) -> list[Sample]:
    document = load(path)
    invocations = log.read(document)
    host = machine.described(document, device)
    samples = [(each.problem, sample(each, host)) for each in invocations]
    served = {problem for problem, each in samples if each.measurements}
    if empty := list(dict.fromkeys(problem for problem, _ in samples if problem not in served)):
        more = f" or {len(empty) - 1} more problems" if empty[1:] else ""
        cause = f"none of rtp-llm's instances has a usable result for {empty[0]}{more}"
        if not served:
            raise document.error(cause)
        document.warn(cause)
    return [each for _, each in samples if each.measurements]


def _check_comparable(samples: Sequence[Sample]) -> None:
    """Shape by shape, since each has its own number of iterations."""
    first: dict[tuple[Device, Key], Environment] = {}
    for environment, key in ((each.environment, each.measurements[0].problem.key) for each in samples):
        if (other := first.setdefault((environment.device, key), environment)) != environment:
            both = " and ".join(f"{each.compiler} on driver {each.driver}" for each in (other, environment))
            raise InputError(f"the logs mix times that do not compare, from {both}; import one kind")
