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
def _codes(tiles: tl.tensor, BLOCK_N: tl.constexpr, TILE_GROUPS: tl.constexpr) -> tl.tensor:
    """[BLOCK_N, groups, group size] from pointers to BLOCK_N / 64 tiles."""
    COUNT: tl.constexpr = BLOCK_N // 64
    words = tl.load(tiles.to(tl.pointer_type(tl.int32))[:, None] + tl.arange(0, 1024)[None, :])
    # The axes are (tile, half, quarter and pair, quad, word, next k, far k, next n).
    codes = tl.join(_nibbles(words, 0), _nibbles(words, 4)).reshape(COUNT, 2, 32, 4, 4, 2, 2, 2)
    return codes.permute(0, 2, 7, 1, 4, 6, 3, 5).reshape(BLOCK_N, TILE_GROUPS, 128 // TILE_GROUPS)


@triton.jit
def _int4(
    tiles: tl.tensor, dtype: tl.constexpr, BLOCK_N: tl.constexpr, TILE_GROUPS: tl.constexpr, ZERO_POINTS: tl.constexpr
) -> tl.tensor:
    codes = _codes(tiles, BLOCK_N, TILE_GROUPS)
    places = tl.arange(0, 64)[None, :, None] + tl.arange(0, TILE_GROUPS)[None, None, :] * 64
    scales = tl.load((tiles + 4096).to(tl.pointer_type(dtype))[:, None, None] + places)
    if ZERO_POINTS:
        zeros = tl.load((tiles + 4096 + 128 * TILE_GROUPS)[:, None, None] + places)
        codes -= zeros.reshape(BLOCK_N, TILE_GROUPS, 1).to(tl.int32)
    else:
        codes -= 8
    return codes.to(tl.float32) * scales.reshape(BLOCK_N, TILE_GROUPS, 1).to(tl.float32)


@triton.jit
def _fp4(tiles: tl.tensor, FORMAT: tl.constexpr, BLOCK_N: tl.constexpr, TILE_GROUPS: tl.constexpr) -> tl.tensor:
    """Without the row scales. formats/fp4/format.py says what a byte of scale means."""
    codes, rows = _codes(tiles, BLOCK_N, TILE_GROUPS), tl.arange(0, 64)[None, :, None]
    places = (rows // 2 * TILE_GROUPS + tl.arange(0, TILE_GROUPS)[None, None, :]) * 2 + rows % 2
    scales = tl.load((tiles + 4096)[:, None, None] + places).reshape(BLOCK_N, TILE_GROUPS, 1).to(tl.int32)
    # From 1 up, a code's bits are a float32's exponent and first bit of mantissa. Below are 0 and 0.5.
    magnitudes = codes & 7
    bits = tl.where(magnitudes > 1, magnitudes + 252, magnitudes * 252) << 22 | (codes & 8) << 28
    values = bits.to(tl.float32, bitcast=True)
    if FORMAT == "mxfp4":  # In two steps, so that nothing overflows or underflows on the way.
        values = values * 0.125 * (scales << 23).to(tl.float32, bitcast=True) * 2.0**-123
    else:
        values *= ((scales << 20) + (98 << 23)).to(tl.float32, bitcast=True)
    return values


@triton.jit
def product(
    tokens: tl.tensor,
    wanted: tl.tensor,
    rows: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    K: tl.constexpr,
    FORMAT: tl.constexpr,
    TILE_GROUPS: tl.constexpr,
    ZERO_POINTS: tl.constexpr,
    TILE_BYTES: tl.constexpr,
) -> tl.tensor:
    """[columns, tokens] in float32 over some tiles of K, from pointers to tokens and to rows of tiles."""
    BLOCK_N: tl.constexpr = rows.shape[0] * 64
    total = tl.zeros((BLOCK_N, tokens.shape[0]), tl.float32)
    for k_tile in range(first, last):
        if FORMAT == "int4":
            values = _int4(rows + k_tile * TILE_BYTES, tokens.dtype.element_ty, BLOCK_N, TILE_GROUPS, ZERO_POINTS)
        else:
            values = _fp4(rows + k_tile * TILE_BYTES, FORMAT, BLOCK_N, TILE_GROUPS)
        weights = values.to(tokens.dtype.element_ty).reshape(BLOCK_N, 128)
        depth = k_tile * 128 + tl.arange(0, 128)[:, None]
        total = tl.dot(weights, tl.load(tokens[None, :] + depth, wanted[None, :] & (depth < K), 0.0), total)
    if FORMAT != "int4":
        ends = (rows + (K + 127) // 128 * TILE_BYTES).to(tl.pointer_type(tl.float32))
        total *= tl.load(ends[:, None] + tl.arange(0, 64)[None, :]).reshape(BLOCK_N, 1)
    return total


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
    FORMAT: tl.constexpr,
    TILE_GROUPS: tl.constexpr,
    ZERO_POINTS: tl.constexpr,
    TILE_BYTES: tl.constexpr,
    ROW_BYTES: tl.constexpr,
) -> None:
    """Writes part program_id(2) of the product to sums[part, m, N]."""
    K_TILES: tl.constexpr = (K + 127) // 128
    part, parts = tl.program_id(2), tl.num_programs(2)
    tokens = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    columns = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    # Past the edge this repeats the last tile, whose products are never stored.
    n_tiles = tl.minimum(tl.program_id(1) * (BLOCK_N // 64) + tl.arange(0, BLOCK_N // 64), (N - 1) // 64)
    rows, first, last = w + n_tiles.to(tl.int64) * ROW_BYTES, K_TILES * part // parts, K_TILES * (part + 1) // parts
    total = product(
        x + tokens * x_stride, tokens < m, rows, first, last, K, FORMAT, TILE_GROUPS, ZERO_POINTS, TILE_BYTES
    )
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
