"""What identifies a problem with packed weights, and their sizes."""

from dataclasses import dataclass
from typing import ClassVar

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.problem import Key, ceil_div, check_dtype

TILE_N, TILE_K = 64, 128
PER_CHANNEL = -1
GROUP_SIZES = (32, 64, 128, PER_CHANNEL)


def largest_group_in(size: int) -> int:
    """The largest group size that divides `size`, or else PER_CHANNEL."""
    return max(each for each in GROUP_SIZES if size % each == 0)


@dataclass(frozen=True)
class DenseKey(Key):
    bits: ClassVar[int]
    dtype: str = "fp16"
    group_size: int = 128
    zero_points: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_dtype(self.dtype)
        if self.group_size not in GROUP_SIZES:
            raise InputError(f"the group size must be 32, 64, 128 or -1 (per channel), not {self.group_size}")
        if self.k % self.group_size:
            fitting = largest_group_in(self.k)
            raise InputError(f"K={self.k} is not a multiple of group size {self.group_size}; use group size {fitting}")
        if self.group_size == PER_CHANNEL and self.k in GROUP_SIZES:  # The same weights must have the same key.
            object.__setattr__(self, "group_size", self.k)

    @property
    def n_tiles(self) -> int:
        return ceil_div(self.n, TILE_N)

    @property
    def k_tiles(self) -> int:
        return ceil_div(self.k, TILE_K)

    @property
    def row_groups(self) -> int:
        return 1 if self.group_size == PER_CHANNEL else self.k // self.group_size

    @property
    def tile_groups(self) -> int:
        return 1 if self.group_size == PER_CHANNEL else TILE_K // self.group_size

    @property
    def symmetric_zero(self) -> int:
        return 1 << self.bits - 1

    @property
    def largest_code(self) -> int:
        return (1 << self.bits) - 1

    @property
    def scale_span(self) -> slice:
        """The bytes of a tile that hold scales. Codes come before, and zero points after."""
        start = TILE_N * TILE_K * self.bits // 8
        return slice(start, start + self.tile_groups * TILE_N * 2)

    @property
    def tile_bytes(self) -> int:
        return TILE_N * (TILE_K * self.bits // 8 + self.tile_groups * (2 + self.zero_points))

    def weight_bytes(self) -> int:
        return self.n_tiles * self.k_tiles * self.tile_bytes
