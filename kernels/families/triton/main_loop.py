"""The triton family's kernels. They read the tiles that formats/packed/layout.py draws."""

# mypy: allow-untyped-decorators
import triton
import triton.language as tl


@triton.jit
def _nibbles(words: tl.tensor, shift: tl.constexpr) -> tl.tensor:
    """The four codes of one column in each word, along two new axes (next k, far k)."""
    near = tl.join((words >> shift) & 15, (words >> (shift + 16)) & 15)
    far = tl.join((words >> (shift + 8)) & 15, (words >> (shift + 24)) & 15)
    return tl.join(near, far)


@triton.jit
def _dequantize(
    tiles: tl.tensor, dtype: tl.constexpr, BLOCK_N: tl.constexpr, TILE_GROUPS: tl.constexpr, ZERO_POINTS: tl.constexpr
) -> tl.tensor:
    """[BLOCK_N, 128] weights from pointers to BLOCK_N / 64 tiles."""
    COUNT: tl.constexpr = BLOCK_N // 64
    words = tl.load(tiles.to(tl.pointer_type(tl.int32))[:, None] + tl.arange(0, 1024)[None, :])
    # The axes are (tile, half, quarter and pair, quad, word, next k, far k, next n).
    codes = tl.join(_nibbles(words, 0), _nibbles(words, 4)).reshape(COUNT, 2, 32, 4, 4, 2, 2, 2)
    codes = codes.permute(0, 2, 7, 1, 4, 6, 3, 5).reshape(BLOCK_N, TILE_GROUPS, 128 // TILE_GROUPS)

    places = tl.arange(0, 64)[None, :, None] + tl.arange(0, TILE_GROUPS)[None, None, :] * 64
    scales = tl.load((tiles + 4096).to(tl.pointer_type(dtype))[:, None, None] + places)
    if ZERO_POINTS:
        zeros = tl.load((tiles + 4096 + 128 * TILE_GROUPS)[:, None, None] + places)
        codes -= zeros.reshape(BLOCK_N, TILE_GROUPS, 1).to(tl.int32)
    else:
        codes -= 8
    weights = codes.to(tl.float32) * scales.reshape(BLOCK_N, TILE_GROUPS, 1).to(tl.float32)
    return weights.to(dtype).reshape(BLOCK_N, 128)


@triton.jit(do_not_specialize=["m"])
def gemm(
    x: tl.tensor,
    w: tl.tensor,
    bias: tl.tensor,
    sums: tl.tensor,
    m: tl.int32,
    x_stride: tl.int32,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    TILE_GROUPS: tl.constexpr,
    ZERO_POINTS: tl.constexpr,
) -> None:
    """Writes part program_id(2) of the product to sums[part, m, N]."""
    K_TILES: tl.constexpr = (K + 127) // 128
    TILE_BYTES: tl.constexpr = 4096 + TILE_GROUPS * (192 if ZERO_POINTS else 128)
    part, parts = tl.program_id(2), tl.num_programs(2)
    tokens = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    columns = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    # Past the edge this repeats the last tile, whose products are never stored.
    n_tiles = tl.minimum(tl.program_id(1) * (BLOCK_N // 64) + tl.arange(0, BLOCK_N // 64), (N - 1) // 64)

    total = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for k_tile in range(K_TILES * part // parts, K_TILES * (part + 1) // parts):
        tiles = w + (n_tiles.to(tl.int64) * K_TILES + k_tile) * TILE_BYTES
        weights = _dequantize(tiles, x.dtype.element_ty, BLOCK_N, TILE_GROUPS, ZERO_POINTS)
        depth = k_tile * 128 + tl.arange(0, 128)
        inside = (tokens[None, :] < m) & (depth[:, None] < K)
        total = tl.dot(weights, tl.load(x + tokens[None, :] * x_stride + depth[:, None], inside, 0.0), total)

    if bias is not None:
        total += tl.load(bias + columns, columns < tl.where(part == 0, N, 0), 0.0).to(tl.float32)[:, None]
    places = (part.to(tl.int64) * m + tokens[None, :]) * N + columns[:, None]
    tl.store(sums + places, total.to(sums.dtype.element_ty), (tokens[None, :] < m) & (columns[:, None] < N))


@triton.jit
def reduce(sums: tl.tensor, out: tl.tensor, count: tl.int64, PARTS: tl.constexpr, BLOCK: tl.constexpr) -> None:
    places = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for _ in tl.static_range(PARTS):  # Fixed order keeps equal calls bit-equal.
        total += tl.load(sums + places, places < count)
        sums += count
    tl.store(out + places, total.to(out.dtype.element_ty), places < count)
