"""Tile schedulers: the rules that give a launch its grid. The host's half of cluster_k.cuh and stream_k.cuh."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

from gemmtune.kernels.core.problem import ceil_div

MAX_HELPERS_OF_A_TILE = 31  # A lane watches each helper's flag, and one more the owner's.
FLAG_BYTES = 128


class Grid(NamedTuple):
    blocks: tuple[int, int]
    cluster: int
    scratch_bytes: int
    fields: Mapping[str, int]  # of the scheduler's struct in the kernel's argument


class Scheduler(Protocol):
    """It does not depend on M."""

    def grid(self, m_blocks: int, /) -> Grid: ...


class ClusterScheduler(NamedTuple):
    """A cluster of `kbatch` blocks for each tile."""

    n_blocks: int
    steps: int
    kbatch: int  # at most `steps`
    one_row: bool  # Several problems need it, so that their idle blocks come last.

    def grid(self, m_blocks: int) -> Grid:
        steps, longer_parts = divmod(self.steps, self.kbatch)
        reciprocal, across = ceil_div(1 << 16, self.kbatch), m_blocks * self.kbatch
        fields = {"kbatch": self.kbatch, "steps": steps, "longer_parts": longer_parts, "reciprocal": reciprocal}
        if self.one_row:
            return Grid((across * self.n_blocks, 1), self.kbatch, 0, fields | {"n_blocks": self.n_blocks})
        return Grid((across, self.n_blocks), self.kbatch, 0, fields)


class StreamKSplit(NamedTuple):
    m_blocks: int
    n_blocks: int
    steps: int
    whole_tiles: int
    split_tiles: int
    owner_steps: int
    helper_steps: int

    @property
    def helpers(self) -> int:
        return ceil_div(self.split_tiles * (self.steps - self.owner_steps), self.helper_steps or 1)

    @property
    def parts(self) -> int:
        return 1 + ceil_div(self.steps - self.owner_steps, self.helper_steps or 1)

    def blocks(self, slots: int) -> int:
        return max(min(slots, self.whole_tiles), self.split_tiles + self.helpers)

    def longest_steps(self, slots: int) -> int:
        return ceil_div(self.whole_tiles, slots) * self.steps + (self.owner_steps if self.split_tiles else 0)


class StreamKScheduler(NamedTuple):
    """A persistent grid of `slots` blocks, which shares its last wave among at most `kbatch` blocks for each tile."""

    n_blocks: int
    steps: int
    kbatch: int
    slots: int
    handover: float  # the time that a helper takes to post a partial sum, in steps
    partial_bytes: int  # of one tile's partial sums, with their flags

    def split(self, m_blocks: int) -> StreamKSplit:
        n_blocks, steps, kbatch, slots, handover, _ = self
        tiles = m_blocks * n_blocks
        split = tiles % slots
        helpers = min(slots - split, split * (kbatch - 1))
        # The longest tail for which a helper, handovers included, is done when the owners are.
        for tail in range((steps - int(handover)) * helpers // (split + helpers) if helpers else 0, 0, -1):
            share = ceil_div(split * tail, helpers)
            handovers = ceil_div(share, tail) + (share % tail > 0 and tail % share > 0)
            if share + handovers * handover <= steps - tail and ceil_div(tail, share) < MAX_HELPERS_OF_A_TILE:
                return StreamKSplit(m_blocks, n_blocks, steps, tiles - split, split, steps - tail, share)
        return StreamKSplit(m_blocks, n_blocks, steps, tiles, 0, steps, 0)

    def grid(self, m_blocks: int) -> Grid:
        split = self.split(m_blocks)
        partials = 2 * split.split_tiles + split.helpers  # at most two for each block, however large the problem
        return Grid((split.blocks(self.slots), 1), 1, partials * self.partial_bytes, split._asdict())
