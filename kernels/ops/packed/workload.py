"""Random problems with packed weights."""

from collections.abc import Callable
from dataclasses import replace

import torch

from gemmtune.kernels.core.keys.dense import DenseKey
from gemmtune.kernels.formats.int4.packing import Int4Weight
from gemmtune.kernels.formats.int8.packing import Int8Weight
from gemmtune.kernels.formats.packed import packing
from gemmtune.kernels.formats.packed.weight import PackedWeight
from gemmtune.kernels.formats.tensors import TORCH_DTYPES
from gemmtune.kernels.ops.int4.gemm import int4_gemm
from gemmtune.kernels.ops.int8.gemm import int8_gemm
from gemmtune.kernels.ops.reference import Sheet, Stock
from gemmtune.kernels.ops.workload import STOCK_ROWS, Case, Workload

GEMMS: dict[int, Callable[..., torch.Tensor]] = {4: int4_gemm, 8: int8_gemm}
_WEIGHTS: dict[int, type[PackedWeight]] = {4: Int4Weight, 8: Int8Weight}


def random_weights(key: DenseKey, device: torch.device, exact: bool = False) -> tuple[PackedWeight, torch.Tensor]:
    """Packed weights, and their values in float32 worked out without the packing."""
    groups, levels = (key.n, key.row_groups), key.largest_code + 1
    q = torch.randint(levels, (key.n, key.k), device=device, dtype=torch.uint8)
    zeros = torch.randint(levels, groups, device=device, dtype=torch.uint8) if key.zero_points else None
    # Only a power of two leaves an 8-bit code exact in bf16.
    scales = 2 ** torch.randint(3, groups, device=device) / 4 if exact else torch.rand(groups, device=device) / 6 + 0.03
    scales = (scales / levels).to(TORCH_DTYPES[key.dtype])
    values = q.view(*groups, -1).float().sub_(key.symmetric_zero if zeros is None else zeros[..., None])
    return packing.pack(_WEIGHTS[key.bits], q, scales, zeros), values.mul_(scales[..., None]).flatten(1)


class PackedWorkload(Workload):
    def __init__(self, key: DenseKey, device: torch.device, exact: bool) -> None:
        self._packed, values = random_weights(key, device, exact)
        self.key, self.weights, self._gemm = key, self._packed.data, GEMMS[key.bits]
        self._stock = Stock.of_floats([values[None]], (STOCK_ROWS, key.k), self._packed.dtype, device, exact)

    def case(self, m: int) -> Case:
        sheet = Sheet(self._stock, m)
        return Case(
            [sheet],
            lambda weights, turn: (sheet.x, sheet.x.stride(0), weights, None, sheet.out),
            lambda weights: self._gemm(sheet.x, replace(self._packed, data=weights), out=sheet.out),
        )
