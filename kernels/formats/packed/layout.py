"""The packed weight layout, which every family reads.

Weights are a uint8 tensor [N / 64, K / 128, tile bytes], padded with zero codes and zero scales. A tile is

    | codes: 64 x 128 | scales: [groups][64] | zero points, if any: [groups][64] bytes |

with 4, 2 or 1 groups; a per-channel scale is repeated in each tile of its row. So a tile is one contiguous copy that
brings all that is needed to dequantise it. The codes are in MMA-fragment order, low nibble first. As [N, K] they have
these ten axes, which a format's `code_order` permutes:

    n = (n tile, quarter 4, pair 8, next n 2)       k = (k tile, load, mma, far k 2, quad 4, next k 2)
         0       1          2       3                    4       5     6    7        8       9

A thread is (quarter, pair, quad), and each of its loads is 16 bytes. `next k` tells the halves of a 32-bit word apart,
so one mask turns a word into a pair of values.

The FP4 formats have a byte for each scale, as [32 pairs][groups][next n 2], so that one load brings all of a thread's.
Those are factors of a float32 scale for each row, and the 64 of these follow each row of tiles:

    | tile | tile | ... | row scales |        as a tensor [N / 64, 1, bytes]
"""

import torch
import torch.nn.functional as F

from gemmtune.kernels.core.keys.dense import PER_CHANNEL, ROW_SCALE_BYTES, TILE_K, TILE_N, DenseKey
from gemmtune.kernels.formats.tensors import TORCH_DTYPES

LAYOUT_VERSION = 1  # Saved layers record it. Any change to the bytes of a released format needs a new one.


def scale_dtype(key: DenseKey) -> torch.dtype:
    name = key.format.scale_type.torch_name
    return TORCH_DTYPES[key.dtype] if name is None else getattr(torch, name)


def pack_tiles(
    codes: torch.Tensor,
    scales: torch.Tensor,
    zeros: torch.Tensor | None,
    key: DenseKey,
    row_scales: torch.Tensor | None = None,
) -> torch.Tensor:
    """Any number of the key's rows."""
    codes = F.pad(codes.to(torch.uint8), (0, -key.k % TILE_K, 0, -len(codes) % TILE_N))
    codes = codes.reshape(_axes(key, len(codes) // TILE_N, key.k_tiles)).permute(key.format.code_order)
    if key.bits == 4:
        codes = codes[..., 0] | codes[..., 1] << 4
    parts = [codes.flatten(2), _tile_groups(scales.detach(), key)]
    if zeros is not None:
        parts.append(_tile_groups(zeros.to(torch.uint8), key))
    tiles = torch.cat(parts, 2)
    if row_scales is None:
        return tiles
    ends = F.pad(row_scales, (0, -len(row_scales) % TILE_N), value=1).view(-1, TILE_N).view(torch.uint8)
    return torch.cat([tiles.flatten(1), ends], 1)[:, None]


def split_rows(data: torch.Tensor, key: DenseKey) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Views of any rows of packed data: the tiles [rows, K / 128, tile bytes], and any row scales [rows, 64]."""
    if not key.format.has_row_scales:
        return data, None
    tiles, ends = data[:, 0, :-ROW_SCALE_BYTES], data[:, 0, -ROW_SCALE_BYTES:]
    return tiles.unflatten(1, (-1, key.tile_bytes)), ends.view(torch.float32)


def group_scales(stored: torch.Tensor, row_scales: torch.Tensor | None, key: DenseKey) -> torch.Tensor:
    """[rows, groups] in float32, with any row scales multiplied in."""
    if row_scales is None or (decode := key.format.scale_type.decode) is None:
        return stored.float()
    return decode(stored).mul_(row_scales.reshape(-1, 1)).float()


def dequantize_tiles(data: torch.Tensor, key: DenseKey, k_tiles: slice = slice(None)) -> torch.Tensor:
    """Some `k_tiles` of any rows of packed data, as a float32 matrix with its padding."""
    tiles, row_scales = split_rows(data, key)
    tiles = tiles[:, k_tiles]
    (rows, columns, _), span, order = tiles.shape, key.scale_span, key.format.code_order

    def by_group(values: torch.Tensor) -> torch.Tensor:
        runs = values.reshape(rows, columns, -1, key.tile_groups, _scale_run(key))
        return runs.permute(0, 2, 4, 1, 3).reshape(rows * TILE_N, -1)

    codes, axes = tiles[..., : span.start], _axes(key, rows, columns)
    if key.bits == 4:
        codes = torch.stack([codes & 0xF, codes >> 4], 3)
    codes = codes.reshape([axes[axis] for axis in order]).permute([order.index(axis) for axis in range(len(axes))])
    values = key.format.decode(codes.reshape(rows * TILE_N, columns * key.tile_groups, -1))
    if key.zero_points:
        values -= key.format.decode(by_group(tiles[..., span.stop :]))[..., None]
    scales = group_scales(by_group(tiles[..., span].view(scale_dtype(key))), row_scales, key)
    return values.mul_(scales[..., None]).flatten(1)


def code_offsets(key: DenseKey) -> torch.Tensor:
    """Where each of a tile's [TILE_N, TILE_K] codes lies, counted in codes."""
    order = torch.arange(TILE_N * TILE_K).reshape(_axes(key, 1, 1)).permute(key.format.code_order)
    return order.flatten().argsort().view(TILE_N, TILE_K)


def _axes(key: DenseKey, n_tiles: int, k_tiles: int) -> tuple[int, ...]:
    return n_tiles, 4, 8, 2, k_tiles, key.bits // 2, 16 // key.bits, 2, 4, 2


def _scale_run(key: DenseKey) -> int:
    """The rows whose scales for one group lie together."""
    return 2 if key.format.has_row_scales else TILE_N


def _tile_groups(values: torch.Tensor, key: DenseKey) -> torch.Tensor:
    """[rows, groups] as the bytes that end each tile."""
    if key.group_size == PER_CHANNEL:
        values = values.expand(-1, key.k_tiles)
    values = F.pad(values, (0, -values.shape[1] % key.tile_groups, 0, -len(values) % TILE_N))
    tiled = values.reshape(len(values) // TILE_N, -1, _scale_run(key), key.k_tiles, key.tile_groups)
    return tiled.permute(0, 3, 1, 4, 2).contiguous().flatten(2).view(torch.uint8)
