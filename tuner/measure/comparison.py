"""What `gemmtune bench` finds."""

import itertools
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from gemmtune.kernels.core.problem import Config, Key, Problem

OURS, BEST_PEER, ROOFLINE = "gemmtune", "best peer", "roofline"
TUNED_PEERS = ("humming", "marlin", "machete", "triton")  # The best peer is the fastest of these.
PEERS = ("floor", "cublas", "dense", "fp32", "torch", "loop", "default", "ordinary", *TUNED_PEERS)
BANDS: Mapping[str, range] = {
    "M <= 16": range(17),
    "M <= 128": range(129),
    "M > 128": range(129, 1 << 31),
    "all": range(1 << 31),
}


@dataclass(frozen=True)
class Cell:
    problem: Problem[Key]
    config: Config
    times_us: Mapping[str, float]  # by peer, ours included
    host_us: Mapping[str, float]  # of an eager call; only at a key's first M
    roofline_us: float
    left_out: Mapping[str, str]  # the peers that failed, and how

    @property
    def best_peer(self) -> str | None:
        return min((peer for peer in self.times_us if peer in TUNED_PEERS), key=self.times_us.__getitem__, default=None)

    @property
    def speedups(self) -> dict[str, float]:
        """Our speed as a multiple of each peer's, of the best one's, and of the roofline."""
        if OURS not in self.times_us:
            return {}
        best = {BEST_PEER: self.times_us[self.best_peer]} if self.best_peer else {}
        times = {**best, **self.times_us, ROOFLINE: self.roofline_us}
        return {peer: time / times[OURS] for peer, time in times.items() if peer != OURS}


@dataclass(frozen=True)
class Summary:
    band: str
    peer: str
    geomean: float
    worst: float
    worst_cell: str  # as MxNxK
    cells: int  # in which both ran


def summarise(cells: Sequence[Cell], bands: Mapping[str, range] = BANDS) -> list[Summary]:
    peers = dict.fromkeys(peer for cell in cells for peer in cell.speedups)
    summaries = []
    for (band, ms), peer in itertools.product(bands.items(), peers):
        if own := {
            each.problem: each.speedups[peer] for each in cells if each.problem.m in ms and peer in each.speedups
        }:
            worst, mean = min(own, key=own.__getitem__), statistics.geometric_mean(own.values())
            summaries.append(Summary(band, peer, mean, own[worst], f"{worst.m}x{worst.key.n}x{worst.key.k}", len(own)))
    return summaries
