"""The triton family's kernel for stacked experts, whose rows only the device can count."""

# mypy: allow-untyped-decorators
import triton
import triton.language as tl

from gemmtune.kernels.families.triton.main_loop import product


@triton.jit
def _own_rows(counts: tl.tensor, m: tl.tensor, EXPERTS: tl.constexpr, BLOCK_M: tl.constexpr) -> tl.tensor:
    """This block's expert and first row, and the end of that expert's rows. Those left over go to expert EXPERTS."""
    experts = tl.arange(0, triton.next_power_of_2(EXPERTS + 1))
    wanted = tl.minimum(tl.maximum(tl.load(counts + experts, experts < EXPERTS, m), 0), m).to(tl.int64)
    # Counts are cut to the rows that exist, so that wrong ones cannot reach outside a tensor.
    sums = tl.cumsum(wanted)
    starts, ends = tl.minimum(sums - wanted, m), tl.minimum(sums, m)
    blocks = (ends - starts + BLOCK_M - 1) // BLOCK_M
    within = tl.program_id(0) - (tl.cumsum(blocks) - blocks)
    is_own = (within >= 0) & (within < blocks)  # For none, in an idle block.
    return tl.sum(experts * is_own), tl.sum((starts + within * BLOCK_M) * is_own), tl.sum(ends * is_own)


@triton.jit
def _gated(total: tl.tensor, ACTIVATION: tl.constexpr, INTERLEAVED: tl.constexpr) -> tl.tensor:
    """Halves the first axis. ops/gated/activations.py has the same in torch."""
    if INTERLEAVED:
        gate, up = total.reshape(total.shape[0] // 2, 2, total.shape[1]).permute(0, 2, 1).split()
    else:
        gate, up = total.reshape(2, total.shape[0] // 2, total.shape[1]).permute(1, 2, 0).split()
    if ACTIVATION == "silu":
        hidden = gate * tl.sigmoid(gate) * up
    else:
        gate = tl.minimum(gate, 7.0, tl.PropagateNan.ALL)
        hidden = gate * tl.sigmoid(1.702 * gate) * (tl.clamp(up, -7.0, 7.0, tl.PropagateNan.ALL) + 1)
    return hidden


@triton.jit(do_not_specialize=["m"])
def stacked_gemm(
    x: tl.tensor,
    w: tl.tensor,
    out: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    counts: tl.tensor,
    gather: tl.tensor,
    scatter: tl.tensor,
    factors: tl.tensor,
    m: tl.int32,
    x_stride: tl.int64,
    out_stride: tl.int64,
    residual_stride: tl.int64,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    FORMAT: tl.constexpr,
    TILE_GROUPS: tl.constexpr,
    ZERO_POINTS: tl.constexpr,
    TILE_BYTES: tl.constexpr,
    ROW_BYTES: tl.constexpr,
    EXPERTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> None:
    """stacked.py's `Stack` says what the tensors are."""
    if counts is None:
        expert, first, end = tl.zeros((), tl.int32), tl.program_id(0).to(tl.int64) * BLOCK_M, m
    else:
        expert, first, end = _own_rows(counts, m, EXPERTS, BLOCK_M)
    rows, is_busy = first + tl.arange(0, BLOCK_M), (expert < EXPERTS) & (first < end)
    N_TILES: tl.constexpr = (N + 63) // 64
    if ACTIVATION is None or INTERLEAVED:
        n_tiles = tl.program_id(1) * (BLOCK_N // 64) + tl.arange(0, BLOCK_N // 64)
    else:  # A tile of the gate, and the same tile of up.
        n_tiles = tl.program_id(1) + tl.arange(0, 2) * (N_TILES // 2)
    columns = (n_tiles[:, None] * 64 + tl.arange(0, 64)[None, :]).reshape(BLOCK_N)

    own = tl.minimum(expert, EXPERTS - 1).to(tl.int64)
    tiles = w + (own * N_TILES + tl.minimum(n_tiles, N_TILES - 1)) * ROW_BYTES
    sources = rows if gather is None else tl.load(gather + rows, rows < end, 0).to(tl.int64)
    last = tl.where(is_busy, (K + 127) // 128, 0)
    total = product(x + sources * x_stride, rows < end, tiles, 0, last, K, FORMAT, TILE_GROUPS, ZERO_POINTS, TILE_BYTES)

    if bias is not None:
        total += tl.load(bias + own * N + columns, columns < tl.where(is_busy, N, 0), 0.0).to(tl.float32)[:, None]
    if ACTIVATION is not None:
        total = _gated(total, ACTIVATION, INTERLEAVED)
        columns = tl.program_id(1) * (BLOCK_N // 2) + tl.arange(0, BLOCK_N // 2)
    inside = (rows[None, :] < end) & (columns[:, None] < (N if ACTIVATION is None else N // 2))
    if residual is not None:
        total += tl.load(residual + rows[None, :] * residual_stride + columns[:, None], inside, 0.0).to(tl.float32)
    if scatter is not None:
        total *= tl.load(factors + rows, rows < end, 0.0)[None, :]
        rows = tl.load(scatter + rows, rows < end, 0).to(tl.int64)
    tl.store(out + rows[None, :] * out_stride + columns[:, None], total.to(out.dtype.element_ty), inside)
