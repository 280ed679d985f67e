"""What identifies a layer of experts for vLLM's Triton MoE kernel. Its M is the tokens."""

from dataclasses import dataclass

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.keys import routing
from gemmtune.kernels.core.keys.dense import PER_CHANNEL
from gemmtune.kernels.core.keys.grouped import MAX_EXPERTS
from gemmtune.kernels.core.keys.moe import MAX_TOP_K
from gemmtune.kernels.core.params import Params
from gemmtune.kernels.core.problem import Key, ceil_div, check_dtype

BITS = {"": 16, "fp8": 8, "int4": 4}
VLLM_DTYPES = {"": None, "fp8": "fp8_w8a8", "int4": "int4_w4a16"}
GROUP_SIZES = {"": (PER_CHANNEL,), "fp8": (PER_CHANNEL, 128), "int4": (32, 64, 128)}
# While an expert averages this many rows or fewer, vLLM gives an int4 config's tile to a CUDA kernel instead.
CUDA_KERNEL_ROWS, CUDA_KERNEL_BLOCK_M = 6, 64


@dataclass(frozen=True)
class VllmMoeKey(Key):
    """N is an expert's intermediate size on one rank, as in vLLM's file names, and K is the hidden size."""

    op = "vllm-moe"
    operation = "tunable"
    dtype: str = "bf16"
    experts: int = 8
    top_k: int = 2
    weights: str = ""  # fp8 or int4; otherwise they have the activations' type
    group_size: int = PER_CHANNEL  # of int4's groups, or the side of fp8's blocks

    def __post_init__(self) -> None:
        super().__post_init__()
        check_dtype(self.dtype)
        if self.weights == self.dtype:
            object.__setattr__(self, "weights", "")
        if self.weights not in BITS:
            raise InputError(f"weights must be {self.dtype}, fp8 or int4, not {self.weights!r}")
        if self.weights == "int4" and self.group_size == PER_CHANNEL:
            object.__setattr__(self, "group_size", 128)
        if not 1 <= self.experts <= MAX_EXPERTS:
            raise InputError(f"there must be from 1 to {MAX_EXPERTS} experts, not {self.experts}")
        if not 1 <= self.top_k <= (most := min(self.experts, MAX_TOP_K)):
            raise InputError(f"top_k must be from 1 to {most}, not {self.top_k}")
        if self.group_size not in GROUP_SIZES[self.weights]:
            sizes = " or ".join(map(str, GROUP_SIZES[self.weights]))
            raise InputError(
                f"the group size of {self.weights or self.dtype} experts is {sizes}, not {self.group_size}"
            )
        if self.n % self.group_size or self.k % self.group_size:
            way_out = "use another tp or group size"
            raise InputError(f"N={self.n} and K={self.k} must be multiples of group size {self.group_size}; {way_out}")

    @property
    def block_shape(self) -> list[int] | None:
        """As vLLM has it."""
        return None if self.group_size == PER_CHANNEL else [self.group_size * (self.weights == "fp8"), self.group_size]

    @property
    def last_cuda_m(self) -> int:
        return CUDA_KERNEL_ROWS * self.experts // self.top_k if self.weights == "int4" else 0

    def runnable(self, params: Params, m: int) -> Params:
        """What vLLM is given for a config. Its CUDA kernel takes low tiles, of whole groups that divide K."""
        if m > self.last_cuda_m:
            return params | {"SPLIT_K": 1}
        wanted = int(params["BLOCK_SIZE_K"] or 0)
        depths = (self.group_size << shift for shift in range(4))
        depth = max(d for d in depths if d <= max(wanted, self.group_size) and self.n % d == self.k % d == 0)
        height = min(int(params["BLOCK_SIZE_M"] or 0), CUDA_KERNEL_BLOCK_M)
        return params | {"BLOCK_SIZE_M": height, "BLOCK_SIZE_K": depth, "SPLIT_K": 1}

    def rows(self, m: int) -> int:
        return m * self.top_k

    def m_blocks(self, m: int, block_m: int) -> int:
        return sum(ceil_div(rows, block_m) for rows in routing.skewed_counts(m, self.experts, self.top_k))

    def flops(self, m: int) -> int:
        return 3 * super().flops(m)  # gate, up and down

    def weight_bytes(self) -> int:
        return self.experts * ceil_div(3 * self.n * self.k * BITS[self.weights], 8)

    def read_bytes(self, m: int) -> int:
        return self.weight_bytes() // self.experts * self.products(m)
