"""What identifies a problem with packed weights, and their sizes."""

import math
from dataclasses import dataclass, field
from typing import ClassVar

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.problem import Key, ceil_div, check_dtype
from gemmtune.kernels.core.weight_format import GROUP_SIZES, WeightFormat
from gemmtune.kernels.core.weight_format import PER_CHANNEL as PER_CHANNEL

TILE_N, TILE_K = 64, 128
ROW_SCALE_BYTES = TILE_N * 4


def largest_group_in(size: int, group_sizes: tuple[int, ...] = GROUP_SIZES) -> int:
    """The largest group size that divides `size`, or else PER_CHANNEL."""
    return max((each for each in group_sizes if size % each == 0), default=PER_CHANNEL)


def check_activations(activations: object, name: str, format: WeightFormat | None) -> None:
    if activations not in ("", "fp8"):
        raise InputError(f"activations must be 'fp8', or left out for 16 bits, not {activations!r}")
    if activations and not (format and format.fp8_decoder):
        raise InputError(f"there is no kernel for {name} weights with fp8 activations; int4 and mxfp4 have one")


@dataclass(frozen=True)
class DenseKey(Key):
    """A weight format is a subclass, whose `op` is the format's name."""

    operation: ClassVar[str] = "dense"
    format: ClassVar[WeightFormat]
    dtype: str = "fp16"
    group_size: int = 128
    zero_points: bool = False
    activations: str = field(default="", kw_only=True)  # "fp8" if each token is first quantised

    def __post_init__(self) -> None:
        super().__post_init__()
        check_dtype(self.dtype)
        check_activations(self.activations, self.op, self.format)
        sizes = self.format.group_sizes
        if self.group_size == PER_CHANNEL and self.k in sizes:  # The same weights must have the same key.
            object.__setattr__(self, "group_size", self.k)
        if self.group_size not in sizes:
            names = ", ".join("-1 (per channel)" if size == PER_CHANNEL else str(size) for size in sizes)
            raise InputError(f"the group size must be {' or '.join(names.rsplit(', ', 1))}, not {self.group_size}")
        if self.k % self.group_size:
            fitting = largest_group_in(self.k, sizes)
            way_out = f"use group size {fitting}" if fitting in sizes else "pad K"
            raise InputError(f"K={self.k} is not a multiple of group size {self.group_size}; {way_out}")
        if self.zero_points and not self.format.has_zero_points:
            raise InputError(f"there is no kernel for {self.op} weights with zero points; quantise them symmetrically")

    @property
    def bits(self) -> int:
        return self.format.bits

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
    def largest_code(self) -> int:
        return (1 << self.bits) - 1

    @property
    def scale_span(self) -> slice:
        """The bytes of a tile that hold scales. Codes come before, and zero points after."""
        start = TILE_N * TILE_K * self.bits // 8
        return slice(start, start + self.tile_groups * TILE_N * self.format.scale_type.bits // 8)

    @property
    def tile_bytes(self) -> int:
        return int(self.scale_span.stop) + self.tile_groups * TILE_N * self.zero_points

    @property
    def packed_shape(self) -> tuple[int, int, int]:
        """Row scales follow a row of tiles, which then has no axis for K."""
        if self.format.has_row_scales:
            return self.n_tiles, 1, self.k_tiles * self.tile_bytes + ROW_SCALE_BYTES
        return self.n_tiles, self.k_tiles, self.tile_bytes

    def weight_bytes(self) -> int:
        return math.prod(self.packed_shape)
