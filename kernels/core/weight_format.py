"""What a weight format declares. The dense and grouped operations need nothing else of it."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor

PER_CHANNEL = -1
GROUP_SIZES = (32, 64, 128, PER_CHANNEL)


class CudaType(NamedTuple):
    """A C++ type, and the header that defines it."""

    name: str
    header: Path


class ScaleType(NamedTuple):
    torch_name: str | None  # None for the activations' dtype
    bits: int
    # For scales that are factors of a float32 scale for each row: the stored bytes to those factors, in float64.
    decode: Callable[["Tensor"], "Tensor"] | None = None


@dataclass(frozen=True, eq=False)
class WeightFormat:
    """A weight is (decode(code) - decode(zero point, if any)) * scale."""

    bits: int
    code_order: tuple[int, ...]  # the permutation of formats/packed/layout.py
    decode: Callable[["Tensor"], "Tensor"]  # the reference: uint8 codes to new float32 values
    decoder: CudaType  # the same on the device; formats/packed/tile.cuh says what it offers
    decoder_registers: int = 0  # that a thread needs for each tile, beyond int4's
    group_sizes: tuple[int, ...] = GROUP_SIZES
    scale_type: ScaleType = ScaleType(None, 16)  # noqa: RUF009  # It is immutable.
    has_zero_points: bool = False
    fp8_decoder: CudaType | None = None  # for fp8 activations; cuda/include/fp8_wgmma.cuh says what it offers

    @property
    def has_row_scales(self) -> bool:
        return self.scale_type.decode is not None
