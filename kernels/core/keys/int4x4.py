"""What identifies an int4x4 problem. K counts values, of which a byte holds two."""

from dataclasses import dataclass

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.problem import Key

MAX_K = (1 << 17) - 2  # The kernel's sums are 256 times the true ones, and a term may be 64.


@dataclass(frozen=True)
class Int4x4Key(Key):
    op = operation = "int4x4"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.k % 2 or self.k > MAX_K:
            raise InputError(f"int4x4 needs an even K of at most {MAX_K}, not {self.k}")

    def weight_bytes(self) -> int:
        return self.n * self.k // 2

    def traffic_bytes(self, m: int) -> int:
        return self.weight_bytes() + m * self.k // 2 + 4 * m * self.n
