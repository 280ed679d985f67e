"""What identifies a batched problem. Its M is the rows of each product."""

from dataclasses import dataclass

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.problem import Key, ceil_div, check_dtype

MAX_BATCH = 1 << 20


@dataclass(frozen=True)
class BatchedKey(Key):
    op = operation = "batched"
    dtype: str = "fp16"
    batch: int = 1
    transpose_a: bool = False  # a [B, M, K] is a view of [B, K, M]
    transpose_b: bool = False  # b [B, K, N] is a view of [B, N, K], as a linear layer's weights are

    def __post_init__(self) -> None:
        super().__post_init__()
        check_dtype(self.dtype)
        if not 1 <= self.batch <= MAX_BATCH:
            raise InputError(f"the batch must be from 1 to {MAX_BATCH}, not {self.batch}")

    def rows(self, m: int) -> int:
        return self.batch * m

    def m_blocks(self, m: int, block_m: int) -> int:
        return self.batch * ceil_div(m, block_m)

    def weight_bytes(self) -> int:
        return 2 * self.batch * self.n * self.k
