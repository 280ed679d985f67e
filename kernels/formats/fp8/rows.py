"""Quantises tokens for a GEMM. Each becomes a row of bytes:

    | K values in E4M3 | padding | float32 scale, padding |        the scale starts the last 128 bytes

Every 16 values are put in the order in which packed weights hold their codes, [quad 4][next k 2][far k 2], so that
the weights need no second layout.
"""

import functools
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from gemmtune.kernels.cuda import compiler, devices
from gemmtune.kernels.cuda.auxiliary import AuxiliaryKernel
from gemmtune.kernels.cuda.launch_spec import Int64, Pointer, Struct
from gemmtune.kernels.formats.tensors import dtype_name

LARGEST_E4M3 = 448.0
MIN_LARGEST = 2.0**-40  # A kernel divides the bias by a token's scale, so that must be neither zero nor tiny.
CHUNK, LINE_BYTES, THREADS = 16, 128, 256


def rounded(x: Tensor) -> Tensor:
    """The reference: the values that a GEMM takes `x` [..., K] to have, in float32."""
    largest = x.abs().amax(-1, keepdim=True).float().clamp(min=MIN_LARGEST)
    factor = torch.full_like(largest, LARGEST_E4M3) / largest  # A number on the left would round twice.
    return (x * factor).to(torch.float8_e4m3fn).float() * (largest / LARGEST_E4M3)


@functools.cache
def quantizer(dtype: str) -> AuxiliaryKernel:
    source = compiler.Source(Path(__file__).with_name("quantize.cu"))
    return AuxiliaryKernel(source, THREADS, {"BF16": int(dtype == "bf16")})


def quantize(x: Tensor, stride: int) -> Tensor:
    """A view of the rows' values, to a multiple of 16. The rows of `x` lie `stride` apart, and start on 16 bytes."""
    k = x.shape[-1]
    allocate, launch = _plan(x.numel() // k, k, stride, x.dtype, x.device)
    launch(x, rows := allocate())
    return rows.narrow(1, 0, k + -k % CHUNK)


@functools.lru_cache(maxsize=4096)
def _plan(
    m: int, k: int, stride: int, dtype: torch.dtype, device: torch.device
) -> tuple[Callable[[], Tensor], Callable[..., None]]:
    size = k + -k % LINE_BYTES + LINE_BYTES
    argument: Struct = {
        "x": Pointer(0),
        "rows": Pointer(1),
        "x_stride": Int64(stride),
        "row_bytes": Int64(size),
        "k": k,
    }
    launch = quantizer(dtype_name(dtype, "x")).bind(device, m, argument, shared_bytes=THREADS // 32 * 4)
    return devices.allocator((m, size), torch.uint8, device), launch
