"""How a config divides a product."""

from typing import NamedTuple

from gemmtune.kernels.core.keys.dense import TILE_K
from gemmtune.kernels.core.problem import ceil_div


class Schedule(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    kbatch: int
    batch_invariant: bool

    def parts(self, k: int) -> int:
        """Of K, which are summed apart. They are cut at tiles and not at blocks, so that no block size alters a sum."""
        return min(self.kbatch, ceil_div(k, TILE_K))
