"""Records the problems that the dispatcher serves, as a CSV file that `gemmtune tune --shapes` reads."""

import collections
import csv
import functools
import io
import threading
import time
from pathlib import Path

import torch

from gemmtune.kernels.core.problem import Key, Problem
from gemmtune.kernels.dispatch.recording import Recording
from gemmtune.kernels.families.instance import Launch

FLUSH_INTERVAL_S = 60
COLUMNS = ("op", "n", "k", "fields", "m", "count", "misses", "captured")


@functools.cache
def recorder(path: str) -> "Recorder":
    return Recorder(Path(path))


class Recorder(Recording):
    """It also appends for a new problem, and once a minute."""

    subject, header = "traffic", ",".join(COLUMNS) + "\n"
    _counts: collections.Counter[tuple[Problem[Key], bool, bool]]

    def counting(self, launch: Launch, problem: Problem[Key], is_tuned: bool, on_gpu: bool) -> Launch:
        def counted(*operands: object, **keywords: object) -> object:
            self._count((problem, is_tuned, on_gpu and torch.cuda.is_current_stream_capturing()))
            return launch(*operands, **keywords)

        return counted

    def _take_lines(self) -> str:
        with self._lock:
            counts, self._counts, self._due = self._counts, collections.Counter(), time.monotonic() + FLUSH_INTERVAL_S
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows(
            [at.key.op, at.key.n, at.key.k, at.key.settings, at.m, count, 0 if is_tuned else count, captured]
            for (at, is_tuned, captured), count in counts.items()
        )
        return text.getvalue()

    def _count(self, event: tuple[Problem[Key], bool, bool]) -> None:
        with self._lock:
            self._counts[event] += 1
            is_first, is_new = not self._seen, event not in self._seen
            self._seen.add(event)
        if is_first:
            self._flush_when_a_child_exits()
        if is_new or time.monotonic() > self._due:
            self.flush()

    def _start_afresh(self) -> None:
        self._lock, self._due = threading.Lock(), 0.0
        self._counts = collections.Counter()
        self._seen: set[tuple[Problem[Key], bool, bool]] = set()
