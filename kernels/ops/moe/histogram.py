"""Records how many rows each expert gets, as a file that the tuner's `routing` field reads."""

import functools
import json
import os
from pathlib import Path

import torch
from torch import Tensor

from gemmtune.kernels.dispatch.operands import is_traced
from gemmtune.kernels.dispatch.recording import Recording

VARIABLE = "GEMMTUNE_RECORD_ROUTING"


def record(weights: Tensor, counts: Tensor) -> None:
    """A layer is known by its weights."""
    if not is_traced(counts) and (path := os.environ.get(VARIABLE)) and not counts.is_meta:
        recorder(path).add(weights.data_ptr(), counts)


@functools.cache
def recorder(path: str) -> "Recorder":
    return Recorder(Path(path))


class Recorder(Recording):
    """The totals stay on the device until the process exits, so no call waits, and a CUDA graph counts its replays."""

    subject = "the routing"

    @torch.inference_mode()
    def add(self, layer: int, counts: Tensor) -> None:
        if (totals := self._totals.get(place := (layer, counts.device, len(counts)))) is not None:
            totals.add_(counts)
        elif not (counts.is_cuda and torch.cuda.is_current_stream_capturing()):  # Each replay would start afresh.
            if not self._totals:
                self._flush_when_a_child_exits()
            self._totals[place] = counts.long()

    def _start_afresh(self) -> None:
        self._totals: dict[tuple[int, torch.device, int], Tensor] = {}

    @torch.inference_mode()
    def _take_lines(self) -> str:
        layers = [each.tolist() for each in self._totals.values()]
        for each in self._totals.values():
            each.zero_()
        return "".join(json.dumps(counts) + "\n" for counts in layers if any(counts))
