"""A Triton split-K matmul, tuned by gemmtune.

gemmtune tune --kernel examples/kernels/split_k.py:split_k --shape 4096x4096 --m 1-128 -o table.json
"""

import torch
import triton
import triton.language as tl

from gemmtune.kernels import tunable


@triton.jit(do_not_specialize=["m"])  # One compile then serves every M.
def _multiply(x, w, parts, m, n, k, depth, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr):
    rows = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    columns = tl.program_id(1).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    ks = tl.program_id(2) * depth + tl.arange(0, BLOCK_K)
    a, b = x + rows * k + ks[None, :], w + columns * k + ks[:, None]
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for step in range(0, depth, BLOCK_K):
        total = tl.dot(tl.load(a + step, rows < m, 0), tl.load(b + step, columns < n, 0), total)
    tl.store(parts + (tl.program_id(2) * m + rows) * n + columns, total, (rows < m) & (columns < n))


@triton.jit
def _add_up(parts, out, size, COUNT: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * 512 + tl.arange(0, 512)
    tl.store(
        out + at,
        tl.sum(tl.load(parts + tl.arange(0, COUNT)[:, None].to(tl.int64) * size + at, at < size), 0),
        at < size,
    )


def fits(config, n, k):
    height, width, depth = config["BLOCK_M"], config["BLOCK_N"], config["BLOCK_K"]
    return (
        k % (depth * config["kbatch"]) == 0
        and (config["num_stages"] - 1) * (height + width) * depth * 2 <= 227 * 1024  # shared memory
        and height * width <= 128 * 32 * config["num_warps"]  # registers
    )


@tunable(
    space={
        "BLOCK_M": [16, 32, 64, 128, 256],
        "BLOCK_N": [32, 64, 128, 256],
        "BLOCK_K": [32, 64, 128, 256],
        "kbatch": [1, 2, 4, 8],
        "num_warps": [4, 8],
        "num_stages": [2, 3, 4, 5],
    },
    fields={"dtype": torch.float16},
    inputs=lambda m, n, k, device, dtype: [torch.randn(rows, k, device=device, dtype=dtype) for rows in (m, n)],
    reference=lambda x, w: x.float() @ w.float().T,
    sizes=lambda x, w: (x.shape[0], *w.shape, x.dtype),
    valid=fits,
    default={"BLOCK_M": 64, "BLOCK_N": 64, "BLOCK_K": 32, "kbatch": 1, "num_warps": 4, "num_stages": 3},
)
def split_k(x, w, *, kbatch, **config):
    """x @ w.T, for contiguous x and w."""
    (m, k), n = x.shape, w.shape[0]
    out = x.new_empty(m, n)
    parts = out if kbatch == 1 else x.new_empty(kbatch, m, n, dtype=torch.float32)
    grid = triton.cdiv(m, config["BLOCK_M"]), triton.cdiv(n, config["BLOCK_N"]), kbatch
    _multiply[grid](x, w, parts, m, n, k, k // kbatch, **config)
    if kbatch > 1:
        _add_up[(triton.cdiv(m * n, 512),)](parts, out, m * n, kbatch)
    return out
