"""Checks what a `@tunable` kernel returns against its reference."""

import contextlib
import math
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from gemmtune.kernels.core.errors import CompileError

# fp32 has fp16's, since Triton multiplies it as tf32. A dropped block of K is off by ten times as much.
TOLERANCES = {torch.float64: 1e-6, torch.float32: 0.01, torch.float16: 0.01, torch.bfloat16: 0.04}
NARROW_TOLERANCE = 0.15  # for 8-bit floats


class Returned:
    """What the last checked call returned."""

    def __init__(self, expected: Sequence[torch.Tensor], tolerance: float | None) -> None:
        self._expected, self._tolerance = expected, tolerance
        self._results: Sequence[torch.Tensor] = ()

    @property
    def out(self) -> torch.Tensor:
        return torch.cat([each.contiguous().view(-1).view(torch.uint8) for each in self._results])

    def take(self, results: Sequence[Any]) -> None:
        forms = ", ".join(str(list(each.shape)) if torch.is_tensor(each) else type(each).__name__ for each in results)
        if forms != (wanted := ", ".join(str(list(each.shape)) for each in self._expected)):
            raise CompileError(f"it returns {forms}, where its reference returns {wanted}")
        self._results = results

    def wipe(self) -> None:
        for each in self._results:
            each.fill_(math.nan if each.is_floating_point() else 1)

    def error(self) -> float:
        return max(error_share(*pair, self._tolerance) for pair in zip(self._results, self._expected, strict=True))


def error_share(result: torch.Tensor, expected: torch.Tensor, tolerance: float | None) -> float:
    """The worst element's error as a share of what it is allowed. Infinite for NaN. Integers must be exact."""
    if tolerance is None:
        tolerance = TOLERANCES.get(result.dtype, NARROW_TOLERANCE) if result.is_floating_point() else 0
    if not result.numel():
        return 0
    wide = torch.float32 if result.is_floating_point() and result.dtype is not torch.float64 else torch.float64
    right = expected.to(result.device, wide)
    allowed = right.abs().add_(torch.linalg.vector_norm(right) / math.sqrt(right.numel())).mul_(tolerance)
    worst = float((result.to(wide) - right).abs_().div_(allowed.clamp_(min=1e-30)).max())
    return math.inf if math.isnan(worst) else worst


@contextlib.contextmanager
def poisoned_allocations() -> Iterator[None]:
    """Fresh memory often holds the last config's result, which would hide elements that this one never writes.

    In its deterministic mode torch fills every empty tensor with NaN, an extension's too.
    """
    mode, only_warns = (
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
    )
    torch._C._set_deterministic_algorithms(True, warn_only=True)  # The public function imports Inductor.
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?i).*deterministic")
            yield
    finally:
        torch._C._set_deterministic_algorithms(mode, warn_only=only_warns)
