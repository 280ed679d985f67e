"""What the C++ packer is told of a weight format."""

from typing import NamedTuple

import torch

from gemmtune.kernels.core.keys.dense import ROW_SCALE_BYTES, DenseKey
from gemmtune.kernels.formats.packed.layout import code_offsets, scale_dtype
from gemmtune.kernels.formats.packed.packing import give_finite_weights


class Layout(NamedTuple):
    """As sources/src/tables.h declares it."""

    bits: int
    scale_bytes: int
    groups: int
    tile_bytes: int
    row_scale_bytes: int
    scale_magnitude: int
    max_scale: int
    row_offsets: list[int]
    column_offsets: list[int]

    @classmethod
    def of(cls, key: DenseKey) -> "Layout":
        dtype, offsets = scale_dtype(key), code_offsets(key)
        magnitudes = torch.arange(1 << 8 * dtype.itemsize - dtype.is_signed, dtype=torch.int32)
        scales = magnitudes.view(dtype)[:: 4 // dtype.itemsize]
        limits = len(magnitudes) - 1, int(magnitudes[give_finite_weights(scales, key)].max())
        sizes = key.bits, dtype.itemsize, key.tile_groups, key.tile_bytes, ROW_SCALE_BYTES * key.format.has_row_scales
        return cls(*sizes, *limits, offsets[:, 0].tolist(), offsets[0].tolist())
