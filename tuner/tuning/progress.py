"""Shows long work on standard error: a bar on a terminal, and in a log one dated line for each key."""

import contextlib
import itertools
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime
from typing import TypeVar

from rich import progress
from rich.console import Console

from gemmtune.reports import wording

T = TypeVar("T")
MAX_SILENCE_S = 15


class Progress:
    """Its methods may be called from any thread."""

    def __init__(self, total: int, shown: bool = True, transient: bool = False) -> None:
        console = Console(stderr=True)
        self._logs, self._last_line = shown and not console.is_terminal, time.monotonic()
        self._bar = progress.Progress(
            *progress.Progress.get_default_columns(),
            progress.TimeElapsedColumn(),
            console=console,
            disable=not (shown and total and console.is_terminal),
            transient=transient,
            auto_refresh=not transient,  # Its thread would disturb what is timed in this process.
            refresh_per_second=2,
        )
        self._task, self._refreshes = self._bar.add_task("", total=total), transient

    @contextlib.contextmanager
    def showing(self) -> Iterator[None]:
        done = threading.Event()
        if self._logs and not self._refreshes:
            threading.Thread(target=self._log_until, args=(done,), daemon=True).start()
        try:
            with contextlib.nullcontext() if self._bar.disable else self._bar:
                yield
        finally:
            done.set()

    def advance(self, amount: float, description: str) -> None:
        self._bar.update(self._task, advance=amount, description=description, refresh=self._refreshes)

    def log(self, line: str) -> None:
        if self._logs:
            self._last_line = time.monotonic()
            log_line(line)

    def _log_until(self, done: threading.Event) -> None:
        """One key may take minutes, and a silent log would not tell that from a hang."""
        (task,) = self._bar.tasks
        while not done.wait(self._last_line + MAX_SILENCE_S - time.monotonic()):
            if time.monotonic() >= self._last_line + MAX_SILENCE_S:
                self.log(f"{task.percentage:.0f}% done, at {task.description or 'the start'}")


def log_line(line: str) -> None:
    sys.stderr.write(f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ} {wording.printable(line)}\n")
    sys.stderr.flush()


def tracked(
    items: Iterable[T], total: int, title: str, key_of: Callable[[T], object], quiet_s: float = 0
) -> Iterator[T]:
    """For work that comes key by key. Keys that end within `quiet_s` of the start are not logged."""
    shown, start = Progress(total, transient=True), time.monotonic()
    with shown.showing():
        for key, own in itertools.groupby(items, key_of):
            for item in own:
                yield item
                shown.advance(1, title)
            if time.monotonic() - start >= quiet_s:
                shown.log(f"{title} {key}: done")
