"""Inputs with known results.

A float64 product is too slow to repeat for every candidate, so one is made for a few reference rows. Each case then
draws its rows afresh from those.
"""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch

from gemmtune.kernels.formats.fp8 import rows as fp8

CANCELLED_COLUMNS = 16
GUARD_VALUES = 4096
CHUNK_VALUES = 1 << 25
FP8_SUMS_EPS = 2**-7  # Hopper cuts each product to about 14 bits, and a group has up to 512.


@dataclass(frozen=True)
class ReferenceRows:
    rows: torch.Tensor  # [R, width and padding]
    width: int
    products: torch.Tensor  # [matrices, R, N], in float32
    tolerances: torch.Tensor
    dtype: torch.dtype  # of the output

    @classmethod
    def of_floats(
        cls,
        weights: Iterable[torch.Tensor],
        shape: tuple[int, int],
        dtype: torch.dtype,
        device: torch.device,
        exact: bool,
        activations: str = "",
    ) -> "ReferenceRows":
        """Rows of this shape and their negation, for stacks [matrices, N, K] of weights' values."""
        count, k = shape
        # Rows are padded to 16 bytes with NaN, which a kernel that read past K would spread.
        rows = torch.full((count, k + -k % 8), math.nan, dtype=dtype, device=device)
        # A mean of zero would hide a bias in the dequantisation.
        x = rows[:, :k].random_(-1, 3) if exact else rows[:, :k].normal_(mean=0.25)
        if exact and activations:
            x[:, 0] = 3.5  # As a row's largest value, it makes the row's scale a power of two.
        weights = weights if exact else _cancelling(x, iter(weights))
        expected = (_expected(x, each, exact, activations) for each in weights)
        result, tolerance = map(torch.cat, zip(*expected, strict=True))
        return cls(torch.cat([rows, -rows]), k, torch.cat([result, -result], 1), tolerance.repeat(1, 2, 1), dtype)


def _cancelling(x: torch.Tensor, weights: Iterator[torch.Tensor]) -> Iterator[torch.Tensor]:
    """Moves `x` so that its products with a few of the first weights' rows nearly cancel. Returns the weights.

    Rounding to 16 bits hides a change in the order of summation, except where a result is far smaller than its terms.
    """
    first = next(weights)
    few = first[0, : min(CANCELLED_COLUMNS, x.shape[1] // 16)].double().cpu()
    x -= (x.double().cpu() @ torch.linalg.pinv(few) @ few).to(x)
    return itertools.chain([first], weights)


def product(x: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """x @ values.mT in float64, a piece at a time, rounded to float32."""
    chunks = values.split(max(1, CHUNK_VALUES // values[..., 0, :].numel()), dim=-2)
    return torch.cat([(x.double() @ chunk.double().mT).float() for chunk in chunks], -1)


def _expected(
    x: torch.Tensor, values: torch.Tensor, exact: bool, activations: str
) -> tuple[torch.Tensor, torch.Tensor]:
    result = product(fp8.rounded(x) if activations else x, values)
    if exact:
        return result.to(x.dtype).float(), torch.full_like(result, 1e-9)
    norms, peaks = (torch.linalg.vector_norm(values, p, dim=2, dtype=torch.float32)[:, None] for p in (2, math.inf))
    # Rounding the result costs eps / 2 of it, and rounding each weight adds up like a random walk.
    walk = x.float().norm(dim=1, keepdim=True) * norms / math.sqrt(x.shape[1])
    worst_term = x.abs().amax(1, keepdim=True).float() * peaks
    eps = FP8_SUMS_EPS if activations else torch.finfo(x.dtype).eps
    return result, eps * (result.abs() + 3 * walk + worst_term) + 1e-7


class GuardedOutput:
    """Fresh rows `x`, and an `out` for their results that is filled with NaN and lies between guard bands."""

    def __init__(
        self, reference: ReferenceRows, m: int, matrices: torch.Tensor | int = 0, picks: torch.Tensor | None = None
    ) -> None:
        """`matrices` says which of the reference's each row is to be multiplied by, and `picks` which row it is."""
        picks = torch.randint(len(reference.rows), (m,), device=reference.rows.device) if picks is None else picks
        n = reference.products.shape[2]
        self._reference, self.picks = reference, picks + matrices * len(reference.rows)
        self.x = reference.rows.index_select(0, picks)[:, : reference.width]
        self._poison = math.nan if reference.dtype.is_floating_point else torch.iinfo(reference.dtype).min
        self._guarded = self.x.new_full((m * n + 2 * GUARD_VALUES,), self._poison, dtype=reference.dtype)
        self.out = self._guarded[GUARD_VALUES:-GUARD_VALUES].view(m, n)

    def wipe(self) -> None:
        self.out.fill_(self._poison)

    def error(self) -> float:
        """The worst element's error as a share of its tolerance. Infinite for NaN or a damaged guard band."""
        products, tolerances = self._reference.products.flatten(0, 1), self._reference.tolerances.flatten(0, 1)
        rows = max(1, CHUNK_VALUES // self.out.shape[1])
        shares = [
            products.index_select(0, picks).sub_(out).div_(tolerances.index_select(0, picks)).abs_().max()
            for picks, out in zip(self.picks.split(rows), self.out.split(rows), strict=True)
            if len(picks)
        ]
        guards = self._guarded.as_strided((2, GUARD_VALUES), (len(self._guarded) - GUARD_VALUES, 1))
        is_intact = (guards.isnan() if guards.is_floating_point() else guards == self._poison).all()
        worst = float(torch.stack([products.new_zeros(()), *shares]).max().where(is_intact, math.inf))
        return math.inf if math.isnan(worst) else worst
