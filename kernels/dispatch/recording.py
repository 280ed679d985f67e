"""What the recorders of calls and of routing share."""

import atexit
import multiprocessing.util
import os
import warnings
from abc import ABC, abstractmethod
from pathlib import Path


class Recording(ABC):
    """Counts that are appended to a file, at exit if not before. An append is one write, so processes may share it."""

    subject: str
    header = ""

    def __init__(self, path: Path) -> None:
        self._path = path.absolute()
        self._start_afresh()
        os.register_at_fork(after_in_child=self._start_afresh)
        atexit.register(self.flush)

    def flush(self) -> None:
        if not (text := self._take_lines()):
            return
        try:
            with self._path.open("ab", buffering=0) as file:
                file.write((self.header * (file.tell() == 0) + text).encode())
        except OSError as error:  # Serving matters more than its statistics.
            warnings.warn(f"gemmtune cannot record {self.subject}: {error}", stacklevel=1)

    def _flush_when_a_child_exits(self) -> None:
        """multiprocessing's children skip atexit. Each process calls this at its first count."""
        multiprocessing.util.Finalize(None, self.flush, exitpriority=0)

    @abstractmethod
    def _start_afresh(self) -> None: ...

    @abstractmethod
    def _take_lines(self) -> str:
        """Of what has been counted since the last time."""
