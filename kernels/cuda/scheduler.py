"""Tile schedulers: the rules that give a launch its grid. The host's half of the headers named *_k.cuh.

The exported C++ library gets a translation of these classes, so they keep to what reports/cpp_library/translation.py
reads: arithmetic on numbers that are not negative, `if`, and `for` down a range.
"""

from typing import NamedTuple, Protocol, TypeVar

from gemmtune.kernels.core.problem import ceil_div

MAX_HELPERS_OF_A_TILE = 31  # A lane watches each helper's flag, and one more the owner's.
FLAG_BYTES = 128

Split = TypeVar("Split", bound=NamedTuple)


class Tiles(NamedTuple):
    """A problem's sizes, in an instance's tiles."""

    m_blocks: int
    n_blocks: int
    steps: int  # along K


class Grid(NamedTuple):
    x: int
    y: int
    cluster: int
    scratch_bytes: int


class Scheduler(Protocol[Split]):
    """It does not depend on a problem's sizes."""

    def split(self, tiles: Tiles) -> Split:
        """The members of the scheduler's struct in the kernel's argument."""

    def grid(self, tiles: Tiles, split: Split) -> Grid: ...


class ClusterSplit(NamedTuple):
    kbatch: int
    steps: int
    longer_parts: int
    reciprocal: int
    n_blocks: int


class ClusterScheduler(NamedTuple):
    """A cluster of at most `kbatch` blocks for each tile."""

    kbatch: int
    one_row: bool  # Several problems need it, so that their idle blocks come last.

    def split(self, tiles: Tiles) -> ClusterSplit:
        parts = min(self.kbatch, tiles.steps)
        return ClusterSplit(parts, tiles.steps // parts, tiles.steps % parts, ceil_div(1 << 16, parts), tiles.n_blocks)

    def grid(self, tiles: Tiles, split: ClusterSplit) -> Grid:
        across = tiles.m_blocks * split.kbatch
        if self.one_row:
            return Grid(across * tiles.n_blocks, 1, split.kbatch, 0)
        return Grid(across, tiles.n_blocks, split.kbatch, 0)


class StreamKSplit(NamedTuple):
    m_blocks: int
    n_blocks: int
    steps: int
    whole_tiles: int
    split_tiles: int
    owner_steps: int
    helper_steps: int

    def helpers(self) -> int:
        return ceil_div(self.split_tiles * (self.steps - self.owner_steps), max(self.helper_steps, 1))

    def parts(self) -> int:
        return 1 + ceil_div(self.steps - self.owner_steps, max(self.helper_steps, 1))

    def blocks(self, slots: int) -> int:
        return max(min(slots, self.whole_tiles), self.split_tiles + self.helpers())

    def longest_steps(self, slots: int) -> int:
        return ceil_div(self.whole_tiles, slots) * self.steps + (self.owner_steps if self.split_tiles else 0)


class StreamKScheduler(NamedTuple):
    """A persistent grid of `slots` blocks, which shares its last wave among at most `kbatch` blocks for each tile."""

    kbatch: int
    slots: int
    handover: float  # the time that a helper takes to post a partial sum, in steps
    partial_bytes: int  # of one tile's partial sums, with their flags

    def split(self, tiles: Tiles) -> StreamKSplit:
        count, steps = tiles.m_blocks * tiles.n_blocks, tiles.steps
        split = count % self.slots
        helpers = min(self.slots - split, split * (self.kbatch - 1))
        longest = max(steps - int(self.handover), 0) * helpers // max(split + helpers, 1)
        # The longest tail for which a helper, handovers included, is done when the owners are.
        for tail in range(longest, 0, -1):
            share = ceil_div(split * tail, helpers)
            handovers = ceil_div(share, tail) + (share % tail > 0 and tail % share > 0)
            if share + handovers * self.handover <= steps - tail and ceil_div(tail, share) < MAX_HELPERS_OF_A_TILE:
                return StreamKSplit(tiles.m_blocks, tiles.n_blocks, steps, count - split, split, steps - tail, share)
        return StreamKSplit(tiles.m_blocks, tiles.n_blocks, steps, count, 0, steps, 0)

    def grid(self, tiles: Tiles, split: StreamKSplit) -> Grid:
        partials = 2 * split.split_tiles + split.helpers()  # at most two for each block, however large the problem
        return Grid(split.blocks(self.slots), 1, 1, partials * self.partial_bytes)


class SerialSplit(NamedTuple):
    m_blocks: int
    n_blocks: int
    steps: int
    whole_tiles: int
    split_tiles: int
    owner_steps: int
    helper_steps: int
    part_steps: int
    longer_parts: int


class SerialScheduler(NamedTuple):
    """A persistent grid of `slots` blocks. Each sums, one after another, the parts that a cluster would have."""

    kbatch: int
    slots: int

    def split(self, tiles: Tiles) -> SerialSplit:
        count, steps = tiles.m_blocks * tiles.n_blocks, tiles.steps
        parts = min(self.kbatch, steps)
        return SerialSplit(tiles.m_blocks, tiles.n_blocks, steps, count, 0, steps, 0, steps // parts, steps % parts)

    def grid(self, tiles: Tiles, split: SerialSplit) -> Grid:
        return Grid(min(self.slots, split.whole_tiles), 1, 1, 0)
