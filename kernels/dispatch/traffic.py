"""Records the problems that the dispatcher serves, as a CSV file that `gemmtune tune --shapes` reads."""

import atexit
import collections
import csv
import functools
import io
import multiprocessing.util
import os
import threading
import time
import warnings
from pathlib import Path

import torch

from gemmtune.kernels.core.problem import Key, Problem
from gemmtune.kernels.families.instance import Launch

FLUSH_INTERVAL_S = 60
COLUMNS = ("op", "n", "k", "fields", "m", "count", "misses", "captured")


@functools.cache
def recorder(path: str) -> "Recorder":
    return Recorder(Path(path))


class Recorder:
    """Appends what it has counted since the last time: for a new problem, once a minute, and at exit.

    Each append is one write, so any number of processes may share a file.
    """

    _counts: collections.Counter[tuple[Problem[Key], bool, bool]]

    def __init__(self, path: Path) -> None:
        self._path = path.absolute()
        self._start_afresh()
        os.register_at_fork(after_in_child=self._start_afresh)
        atexit.register(self.flush)

    def counting(self, launch: Launch, problem: Problem[Key], is_tuned: bool, on_gpu: bool) -> Launch:
        def counted(*operands: object, **keywords: object) -> object:
            self._count((problem, is_tuned, on_gpu and torch.cuda.is_current_stream_capturing()))
            return launch(*operands, **keywords)

        return counted

    def flush(self) -> None:
        with self._lock:
            counts, self._counts, self._due = self._counts, collections.Counter(), time.monotonic() + FLUSH_INTERVAL_S
        lines = [
            [at.key.op, at.key.n, at.key.k, at.key.settings, at.m, count, 0 if is_tuned else count, captured]
            for (at, is_tuned, captured), count in counts.items()
        ]
        if not lines:
            return
        text = io.StringIO()
        writer = csv.writer(text, lineterminator="\n")
        try:
            with self._path.open("ab", buffering=0) as file:
                if file.tell() == 0:
                    writer.writerow(COLUMNS)
                writer.writerows(lines)
                file.write(text.getvalue().encode())
        except OSError as error:  # Serving matters more than its statistics.
            warnings.warn(f"gemmtune cannot record traffic: {error}", stacklevel=1)

    def _count(self, event: tuple[Problem[Key], bool, bool]) -> None:
        with self._lock:
            self._counts[event] += 1
            is_first, is_new = not self._seen, event not in self._seen
            self._seen.add(event)
        if is_first:  # multiprocessing's children skip atexit.
            multiprocessing.util.Finalize(None, self.flush, exitpriority=0)
        if is_new or time.monotonic() > self._due:
            self.flush()

    def _start_afresh(self) -> None:
        self._lock, self._due = threading.Lock(), 0.0
        self._counts = collections.Counter()
        self._seen: set[tuple[Problem[Key], bool, bool]] = set()
