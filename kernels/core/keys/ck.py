"""What identifies a problem of Composable Kernel's gemm_b_scale: fp16, symmetric int4, in groups of 128."""

from dataclasses import dataclass

from gemmtune.kernels.core.problem import Key

GROUP_SIZE = 128


@dataclass(frozen=True)
class CkKey(Key):
    op = operation = "ck"

    def weight_bytes(self) -> int:
        return self.n * self.k // 2 + self.n * self.k // GROUP_SIZE * 2
