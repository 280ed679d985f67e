"""The host's half of stream_k.cuh and cluster_k.cuh: which block computes what."""

from typing import NamedTuple

from gemmtune.kernels.core.problem import ceil_div

MAX_HELPERS_OF_A_TILE = 31  # A lane watches each helper's flag, and one more the owner's.
FLAG_BYTES = 128


class ClusterSchedule(NamedTuple):
    kbatch: int
    steps: int
    longer_parts: int
    reciprocal: int
    n_blocks: int

    @classmethod
    def plan(cls, n_blocks: int, steps: int, kbatch: int) -> "ClusterSchedule":
        kbatch = min(kbatch, steps)
        return cls(kbatch, *divmod(steps, kbatch), ceil_div(1 << 16, kbatch), n_blocks)


class StreamSchedule(NamedTuple):
    m_blocks: int
    n_blocks: int
    steps: int
    whole_tiles: int
    split_tiles: int
    owner_steps: int
    helper_steps: int

    @classmethod
    def plan(
        cls, m_blocks: int, n_blocks: int, steps: int, slots: int, kbatch: int, handover: float
    ) -> "StreamSchedule":
        """Shares the last wave of a grid of `slots` blocks among at most `kbatch` blocks for each tile.

        `handover` is the time that a helper takes to post a partial sum, in steps.
        """
        tiles = m_blocks * n_blocks
        split = tiles % slots
        helpers = min(slots - split, split * (kbatch - 1))
        # The longest tail for which a helper, handovers included, is done when the owners are.
        for tail in range(steps * helpers // (split + helpers) if helpers else 0, 0, -1):
            share = ceil_div(split * tail, helpers)
            segments = ceil_div(share, tail) + (share % tail > 0 and tail % share > 0)
            if share + segments * handover <= steps - tail and ceil_div(tail, share) < MAX_HELPERS_OF_A_TILE:
                return cls(m_blocks, n_blocks, steps, tiles - split, split, steps - tail, share)
        return cls(m_blocks, n_blocks, steps, tiles, 0, steps, 0)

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

    def scratch_bytes(self, tile_values: int, warps: int) -> int:
        """At most two tiles of fp32 for each block, however large the problem."""
        return (2 * self.split_tiles + self.helpers) * (tile_values * 4 + warps * FLAG_BYTES)
