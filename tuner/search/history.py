"""Recorded screening times, as the compressed CSV in which some are shipped."""

import csv
import gzip
import io
import json
from collections.abc import Iterable
from pathlib import Path

from gemmtune.db.store import Observation
from gemmtune.kernels.core.files import write_atomically
from gemmtune.kernels.core.keys.registry import make_key
from gemmtune.kernels.core.problem import Config, Device, Problem

SHIPPED_HISTORY = Path(__file__).parent / "data" / "history.csv.gz"
_COLUMNS = ("device", "arch", "sm_count", "op", "key", "m", "instance", "kbatch", "time_us")


def read(path: Path = SHIPPED_HISTORY) -> list[Observation]:
    with gzip.open(path, "rt", newline="") as file:
        _, *rows = csv.reader(file)
    keys = {(op, key): make_key(op, json.loads(key)) for op, key in {(row[3], row[4]) for row in rows}}
    return [
        Observation(Device(name, arch, int(sms)), Problem(keys[op, key], int(m)), Config(instance, int(kb)), float(us))
        for name, arch, sms, op, key, m, instance, kb, us in rows
    ]


def write(path: Path, observations: Iterable[Observation]) -> None:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(_COLUMNS)
    for device, problem, config, time_us in observations:
        context = (device.name, device.arch, device.sm_count, problem.key.op, json.dumps(problem.key.fields))
        writer.writerow([*context, problem.m, config.instance, config.kbatch, f"{time_us:.4g}"])
    write_atomically(path, gzip.compress(text.getvalue().encode(), mtime=0))
