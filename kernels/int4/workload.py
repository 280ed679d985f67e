"""Random int4 problems with known results."""

import functools
import math
from dataclasses import replace

import torch

from gemmtune.kernels.cuda.floor import read_only
from gemmtune.kernels.family import Launch
from gemmtune.kernels.int4.gemm import int4_gemm
from gemmtune.kernels.int4.key import PER_CHANNEL, TILE_N, Int4Key
from gemmtune.kernels.int4.packing import TORCH_DTYPES, Int4Weight, pack_int4
from gemmtune.kernels.operation import Call

DISTINCT_ROWS = 128
GUARD_VALUES = 4096
CHUNK_VALUES = 1 << 25
MEMORY_BOUND_M = 64


def random_weights(key: Int4Key, where: torch.device, exact: bool = False) -> tuple[Int4Weight, torch.Tensor]:
    """Packed weights, and their values in float32 worked out without the packing."""
    groups = (key.n, 1 if key.group_size == PER_CHANNEL else key.k // key.group_size)
    q = torch.randint(16, (key.n, key.k), device=where, dtype=torch.uint8)
    zeros = torch.randint(16, groups, device=where, dtype=torch.uint8) if key.zero_points else None
    scales = torch.randint(1, 4, groups, device=where) / 64 if exact else torch.rand(groups, device=where) / 100 + 0.002
    scales = scales.to(TORCH_DTYPES[key.dtype])
    values = q.view(*groups, -1).float().sub_(8 if zeros is None else zeros[..., None]).mul_(scales[..., None])
    return pack_int4(q, scales, zeros), values.flatten(1)


class Int4Workload:
    """A float64 product is too slow to repeat for every candidate, so one is made for a stock of rows.

    Each case then draws its rows afresh from that stock and its negation.
    """

    def __init__(self, key: Int4Key, where: torch.device, exact: bool) -> None:
        self.packed, values = random_weights(key, where, exact)
        # Rows are padded to 16 bytes with NaN, which a kernel that read past K would spread.
        rows = torch.full((DISTINCT_ROWS, key.k + -key.k % 8), math.nan, device=where, dtype=self.packed.dtype)
        x = rows[:, : key.k]
        if exact:
            x.random_(-1, 3)
        else:
            x.normal_(mean=0.25)  # A mean of zero would hide a bias in the dequantisation.
        chunks = values.split(max(TILE_N, CHUNK_VALUES // key.k))
        product = torch.cat([x.double() @ chunk.double().T for chunk in chunks], 1).float()
        if exact:
            product, tolerance = product.to(x.dtype).float(), torch.full_like(product, 1e-9)
        else:
            # Rounding the result costs eps / 2 of it, and rounding each weight adds up like a random walk.
            walk = x.float().norm(dim=1)[:, None] * values.norm(dim=1) / math.sqrt(key.k)
            worst_term = x.abs().amax(1).float()[:, None] * torch.linalg.vector_norm(values, math.inf, dim=1)
            tolerance = torch.finfo(x.dtype).eps * (product.abs() + 3 * walk + worst_term) + 1e-7
        self.rows, self.products = torch.cat([rows, -rows]), torch.cat([product, -product])
        self.tolerances = tolerance.repeat(2, 1)

    @property
    def weights(self) -> torch.Tensor:
        return self.packed.data

    def case(self, m: int) -> "Int4Case":
        return Int4Case(self, m)

    def anchor(self, m: int) -> Call:
        if m <= MEMORY_BOUND_M:
            return read_only
        x, dense = self.case(m).x.to(self._dense.dtype), self._dense
        out = x.new_empty(m, self.packed.n)
        return lambda weights: torch.mm(x, dense.T, out=out)

    @functools.cached_property
    def _dense(self) -> torch.Tensor:
        # A CPU without 16-bit arithmetic would take longer over the anchor than over the race.
        return self.packed.dequantize(None if self.weights.is_cuda else torch.float32)


class Int4Case:
    def __init__(self, workload: Int4Workload, m: int) -> None:
        self._workload, w = workload, workload.packed
        self._picks = torch.randint(len(workload.rows), (m,), device=w.device)
        self.x = workload.rows.index_select(0, self._picks)[:, : w.k]
        self._guarded = self.x.new_full((m * w.n + 2 * GUARD_VALUES,), math.nan)
        self.out = self._guarded[GUARD_VALUES:-GUARD_VALUES].view(m, w.n)

    def direct(self, launch: Launch) -> Call:
        return lambda weights: launch(self.x, self.x.stride(0), weights, None, self.out)

    def served(self) -> Call:
        return lambda weights: int4_gemm(self.x, replace(self._workload.packed, data=weights), out=self.out)

    def error(self) -> float:
        products, tolerances = self._workload.products, self._workload.tolerances
        rows = max(1, CHUNK_VALUES // self.out.shape[1])
        shares = [
            products.index_select(0, picks).sub_(out).div_(tolerances.index_select(0, picks)).abs_().max()
            for picks, out in zip(self._picks.split(rows), self.out.split(rows), strict=True)
        ]
        guards = self._guarded.as_strided((2, GUARD_VALUES), (len(self._guarded) - GUARD_VALUES, 1))
        worst = float(torch.stack(shares).max().where(guards.isnan().all(), math.inf))
        return math.inf if math.isnan(worst) else worst
