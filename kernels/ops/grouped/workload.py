"""Random grouped problems."""

from collections.abc import Iterator

import torch

from gemmtune.kernels.core.keys.grouped import GroupedKey
from gemmtune.kernels.formats.int4.packing import Int4Weight
from gemmtune.kernels.formats.tensors import TORCH_DTYPES
from gemmtune.kernels.ops.grouped.gemm import Weights, grouped_gemm
from gemmtune.kernels.ops.grouped.launch import Group
from gemmtune.kernels.ops.packed.workload import random_weights
from gemmtune.kernels.ops.reference import Sheet, Stock
from gemmtune.kernels.ops.workload import FEW_STOCK_ROWS, Case, Workload, plain_weights

TURNS = 128


class GroupedWorkload(Workload):
    """All the products' weights lie in one buffer, as bytes."""

    key: GroupedKey

    def __init__(self, key: GroupedKey, device: torch.device, exact: bool) -> None:
        self.key, self.dtype = key, TORCH_DTYPES[key.dtype]
        self._sizes = [n * _padded(k) * 2 if key.bits == 16 else key.int4((n, k)).weight_bytes() for n, k in key.shapes]
        self.weights = torch.empty(sum(self._sizes), dtype=torch.uint8, device=device)
        values = self._fill(exact)  # One product's at a time, since they are eight times the size.
        stacks = (([each], each.shape[2]) for each in values) if key.groups else [(values, key.k)]
        self._stocks = [Stock.of_floats(stack, (FEW_STOCK_ROWS, k), self.dtype, device, exact) for stack, k in stacks]

    def case(self, m: int) -> Case:
        return self._listed_case(m) if self.key.groups else self._stacked_case(m)

    def listed(self, weights: torch.Tensor) -> list[Weights]:
        parts = zip(weights.split(self._sizes), self.key.shapes, strict=True)
        return [self._view(part, *shape) for part, shape in parts]

    def stacked(self, weights: torch.Tensor) -> Weights:
        return self._view(weights.view(self.key.experts, -1), self.key.n, self.key.k)

    def counts(self, m: int) -> torch.Tensor:
        """[turn, expert]. Each turn starts at the expert after the last one's busy experts."""
        counts, busy = torch.tensor(self.key.row_counts(m), dtype=torch.int32), self.key.products(m)
        return torch.stack([counts.roll(turn * busy) for turn in range(TURNS)]).to(self.weights.device)

    def _listed_case(self, m: int) -> Case:
        sheets = [Sheet(stock, rows) for stock, rows in zip(self._stocks, self.key.row_counts(m), strict=True)]
        xs, outs = [sheet.x for sheet in sheets], [sheet.out for sheet in sheets]

        def operands(weights: torch.Tensor, turn: int) -> tuple[object, ...]:
            parts = zip(xs, self.listed(weights), outs, strict=True)
            return [Group(x, w.data, None, None, out) for x, w, out in parts], None

        return Case(sheets, operands, lambda weights: grouped_gemm(xs, self.listed(weights), out=outs))

    def _stacked_case(self, m: int) -> Case:
        counts = self.counts(m)
        sheet = Sheet(self._stocks[0], m, torch.repeat_interleave(counts[0].long()))
        return Case(
            [sheet],
            lambda weights, turn: ([Group(sheet.x, self.stacked(weights).data, None, None, sheet.out)], counts[turn]),
            lambda weights: grouped_gemm(sheet.x, self.stacked(weights), counts[0], out=sheet.out),
        )

    def _fill(self, exact: bool) -> Iterator[torch.Tensor]:
        """Makes each product's weights, and yields their values."""
        for w in self.listed(self.weights):
            if isinstance(w, Int4Weight):
                packed, values = random_weights(w.key, w.device, exact)
                w.data.copy_(packed.data)
            else:
                values = w.copy_(plain_weights(w.shape, w.dtype, w.device, exact, w.shape[1]))
            yield values[None]

    def _view(self, data: torch.Tensor, n: int, k: int) -> Weights:
        if self.key.bits == 16:
            return data.view(self.dtype).view(*data.shape[:-1], n, -1)[..., :k]
        key = self.key.int4((n, k))
        tiles = data.unflatten(-1, (key.n_tiles, key.k_tiles, -1))
        return Int4Weight(tiles, n, k, self.dtype, key.group_size, key.zero_points)


def _padded(k: int) -> int:
    return k + -k % 8
