"""`models.experts.routed_experts` in four Triton kernels around the two GEMMs.

vLLM keeps experts out of torch.compile, so nothing would fuse that function's twenty small operations, and at decode
they take longer than the GEMMs. A slot is one of a token's top-k choices, and its row is its place among the sorted.
"""

# mypy: allow-untyped-decorators
import torch
import triton
import triton.language as tl
from torch import Tensor

from gemmtune.kernels.core.problem import ceil_div
from gemmtune.kernels.models.experts import StackedLinear
from gemmtune.kernels.ops.grouped.gemm import grouped_gemm

BLOCK = 1024


def routed_experts(x: Tensor, up: StackedLinear, down: StackedLinear, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
    """[T, K] -> [T, K], with SwiGLU. An id that is no expert's adds nothing. No kernel is compiled for another T."""
    (tokens, top_k), slots, experts = topk_ids.shape, topk_ids.numel(), len(up.packed)
    x, ids, weights = x.contiguous(), topk_ids.contiguous(), topk_weights.contiguous()
    width, inner = up.in_features, down.in_features
    rows, counts = (x.new_empty(size, dtype=torch.int32) for size in (slots, experts))
    inputs, hidden, y = x.new_empty(slots, width), x.new_empty(slots, inner), torch.empty_like(x)

    _sort[(experts,)](ids, rows, counts, slots, BLOCK)
    _gather[slots, ceil_div(width, BLOCK)](x, ids, rows, up.order, inputs, top_k, width, BLOCK)
    gate_up = grouped_gemm(inputs, up.weight, counts)
    _swiglu[slots, ceil_div(inner, BLOCK)](gate_up, ids, rows, down.order, hidden, inner, BLOCK)
    outputs = grouped_gemm(hidden, down.weight, counts)
    _combine[tokens, ceil_div(width, BLOCK)](outputs, rows, weights, y, top_k, width, BLOCK)
    return y


@triton.jit(do_not_specialize=["slots"])
def _sort(ids: tl.tensor, rows: tl.tensor, counts: tl.tensor, slots: tl.tensor, BLOCK: tl.constexpr) -> None:
    """Each expert numbers its own slots, from the count of all lower experts'. A slot of no expert gets -1."""
    expert, lower = tl.program_id(0), tl.zeros([BLOCK], tl.int32)
    for start in range(0, slots, BLOCK):
        slot = start + tl.arange(0, BLOCK)
        chosen = tl.load(ids + slot, slot < slots, -1)
        lower += ((chosen >= 0) & (chosen < expert)).to(tl.int32)
        if expert == 0:
            tl.store(rows + slot, -1, (slot < slots) & ((chosen < 0) | (chosen >= tl.num_programs(0))))
    first = tl.sum(lower)
    row = first
    for start in range(0, slots, BLOCK):
        slot = start + tl.arange(0, BLOCK)
        is_own = (tl.load(ids + slot, slot < slots, -1) == expert).to(tl.int32)
        tl.store(rows + slot, row + tl.cumsum(is_own) - 1, is_own == 1)
        row += tl.sum(is_own)
    tl.store(counts + expert, row - first)


@triton.jit
def _locate(rows: tl.tensor, slot: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """The slot's row, this program's columns, and which of those exist."""
    row, columns = tl.load(rows + slot).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    return row, columns, columns < tl.where(row >= 0, WIDTH, 0)


@triton.jit
def _gather(
    x: tl.tensor,
    ids: tl.tensor,
    rows: tl.tensor,
    order: tl.tensor,
    out: tl.tensor,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    slot = tl.program_id(0).to(tl.int64)
    row, columns, mask = _locate(rows, slot, WIDTH, BLOCK)
    sources = columns if order is None else tl.load(order + tl.load(ids + slot) * WIDTH + columns, mask, 0)
    tl.store(out + row * WIDTH + columns, tl.load(x + slot // TOP_K * WIDTH + sources, mask), mask)


@triton.jit
def _swiglu(
    gate_up: tl.tensor,
    ids: tl.tensor,
    rows: tl.tensor,
    order: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    slot = tl.program_id(0)
    row, columns, mask = _locate(rows, slot, WIDTH, BLOCK)
    sources = columns if order is None else tl.load(order + tl.load(ids + slot) * WIDTH + columns, mask, 0)
    gate = tl.load(gate_up + 2 * row * WIDTH + sources, mask).to(tl.float32)
    up = tl.load(gate_up + (2 * row + 1) * WIDTH + sources, mask).to(tl.float32)
    tl.store(out + row * WIDTH + columns, gate * tl.sigmoid(gate) * up, mask)


@triton.jit
def _combine(
    outputs: tl.tensor,
    rows: tl.tensor,
    weights: tl.tensor,
    y: tl.tensor,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, total = tl.program_id(0).to(tl.int64), tl.zeros([BLOCK], tl.float32)
    for choice in tl.static_range(TOP_K):
        slot = token * TOP_K + choice
        row, columns, mask = _locate(rows, slot, WIDTH, BLOCK)
        total += tl.load(outputs + row * WIDTH + columns, mask, 0).to(tl.float32) * tl.load(weights + slot)
    tl.store(y + token * WIDTH + columns, total, columns < WIDTH)
