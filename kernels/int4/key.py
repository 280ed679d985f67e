"""What identifies an int4 problem, and the sizes of its packed weights."""

from dataclasses import dataclass
from typing import ClassVar

from gemmtune.kernels.errors import InputError
from gemmtune.kernels.problem import Key, ceil_div

TILE_N, TILE_K = 64, 128
CODE_BYTES = TILE_N * TILE_K // 2
DTYPES = ("fp16", "bf16")
PER_CHANNEL = -1
GROUP_SIZES = (32, 64, 128, PER_CHANNEL)


@dataclass(frozen=True)
class Int4Key(Key):
    op: ClassVar[str] = "int4"
    dtype: str = "fp16"
    group_size: int = 128
    zero_points: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.dtype not in DTYPES:
            raise InputError(f"dtype must be fp16 or bf16, not {self.dtype!r}")
        if self.group_size not in GROUP_SIZES:
            raise InputError(f"the group size must be 32, 64, 128 or -1 (per channel), not {self.group_size}")
        if self.k % self.group_size:
            fitting = max(size for size in GROUP_SIZES if self.k % size == 0)
            raise InputError(f"K={self.k} is not a multiple of group size {self.group_size}; use group size {fitting}")

    @property
    def n_tiles(self) -> int:
        return ceil_div(self.n, TILE_N)

    @property
    def k_tiles(self) -> int:
        return ceil_div(self.k, TILE_K)

    @property
    def tile_groups(self) -> int:
        return 1 if self.group_size == PER_CHANNEL else TILE_K // self.group_size

    @property
    def tile_bytes(self) -> int:
        return CODE_BYTES + self.tile_groups * TILE_N * (2 + self.zero_points)

    def weight_bytes(self) -> int:
        return self.n_tiles * self.k_tiles * self.tile_bytes


LARGEST_TILES = Int4Key(TILE_N, TILE_K, group_size=32, zero_points=True)
