"""Records how many rows each expert gets, as a file that the tuner's `routing` field reads."""

import atexit
import functools
import json
import multiprocessing.util
import os
import warnings
from pathlib import Path

import torch
from torch import Tensor

from gemmtune.kernels.dispatch.operands import is_traced

VARIABLE = "GEMMTUNE_RECORD_ROUTING"


def record(weights: Tensor, counts: Tensor) -> None:
    """A layer is known by its weights."""
    if not is_traced(counts) and (path := os.environ.get(VARIABLE)) and not counts.is_meta:
        recorder(path, os.getpid()).add(weights.data_ptr(), counts)


@functools.cache
def recorder(path: str, process: int) -> "Recorder":
    return Recorder(Path(path))


class Recorder:
    """The totals stay on the device until the process exits, so no call waits, and a CUDA graph counts its replays."""

    def __init__(self, path: Path) -> None:
        self._path, self._process = path.absolute(), os.getpid()
        self._totals: dict[tuple[int, torch.device, int], Tensor] = {}
        atexit.register(self.flush)
        multiprocessing.util.Finalize(None, self.flush, exitpriority=0)  # Its children skip atexit.

    @torch.inference_mode()
    def add(self, layer: int, counts: Tensor) -> None:
        if (totals := self._totals.get(place := (layer, counts.device, len(counts)))) is not None:
            totals.add_(counts)
        elif not (counts.is_cuda and torch.cuda.is_current_stream_capturing()):  # Each replay would start afresh.
            self._totals[place] = counts.long()

    @torch.inference_mode()
    def flush(self) -> None:
        """Appends a line for each layer in one write, so any number of processes may share a file."""
        if os.getpid() != self._process:
            return
        text = "".join(json.dumps(each.tolist()) + "\n" for each in self._totals.values() if each.any())
        for each in self._totals.values():
            each.zero_()
        try:
            with self._path.open("ab", buffering=0) as file:
                file.write(text.encode())
        except OSError as error:
            warnings.warn(f"gemmtune cannot record the routing: {error}", stacklevel=1)
