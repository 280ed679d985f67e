"""A tiled product in torch operations, for whatever the native kernel does not serve."""

import functools
import itertools
from collections.abc import Callable

import torch
import torch.nn.functional as F

from gemmtune.kernels.core.keys.dense import TILE_K
from gemmtune.kernels.core.problem import ceil_div
from gemmtune.kernels.families.cpu.schedule import Schedule

# A block of the weights [N, K] in float32. Its slices start on whole tiles, and it may come with their padding.
Reader = Callable[[slice, slice], torch.Tensor]

_ROWS_AT_ONCE = 8  # whose products are all in memory


@torch.inference_mode()
def multiply(
    schedule: Schedule, x: torch.Tensor, weights: Reader, out: torch.Tensor, addends: list[torch.Tensor]
) -> None:
    tiles, parts = ceil_div(x.shape[1], TILE_K), schedule.parts(x.shape[1])
    edges = [tiles * part // parts * TILE_K for part in range(parts + 1)]
    for rows in _blocks(0, len(x), schedule.block_m):
        sums = [_sums(schedule, x[rows].float(), weights, out.shape[1], *part) for part in itertools.pairwise(edges)]
        out[rows] = functools.reduce(torch.add, sums + [each.expand_as(out)[rows] for each in addends])


def _sums(schedule: Schedule, x: torch.Tensor, weights: Reader, n: int, first_k: int, last_k: int) -> torch.Tensor:
    sums = x.new_zeros(len(x), n)
    # The product is added in place, so that autocast leaves it in fp32.
    add_product = _add_in_fixed_order if schedule.batch_invariant else torch.Tensor.addmm_
    for columns, k in itertools.product(_blocks(0, n, schedule.block_n), _blocks(first_k, last_k, schedule.block_k)):
        block = weights(columns, k)[: columns.stop - columns.start, : x[:, k].shape[1]]
        add_product(sums[:, columns], x[:, k], block.T)
    return sums


def _add_in_fixed_order(sums: torch.Tensor, x: torch.Tensor, w: torch.Tensor) -> None:
    """torch orders the sums of a product by its shape and the threads. Elementwise operations leave it no choice."""
    padding = -len(w) % TILE_K
    x, w = F.pad(x, (0, padding)), F.pad(w, (0, 0, 0, padding)).contiguous()
    for rows, k in itertools.product(_blocks(0, len(x), _ROWS_AT_ONCE), _blocks(0, len(w), TILE_K)):
        terms = x[rows, k, None] * w[k]
        while terms.shape[1] > 1:
            terms = torch.add(*terms.chunk(2, 1))
        sums[rows] += terms[:, 0]


def _blocks(start: int, stop: int, size: int) -> list[slice]:
    return [slice(first, min(first + size, stop)) for first in range(start, stop, size)]
