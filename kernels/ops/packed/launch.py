"""How packed weights reach the families.

A launch takes (x, x's row stride, packed weights, bias or None, out). x holds M contiguous rows that each start on
16 bytes; the other tensors are contiguous and aligned.
"""

import functools
import struct

import torch

from gemmtune.kernels.core.keys.dense import TILE_K, TILE_N, DenseKey
from gemmtune.kernels.core.problem import Problem, ceil_div
from gemmtune.kernels.families.binding import Binding, Kernel, Matrix, Tile
from gemmtune.kernels.families.cpu import Multiply, Reader
from gemmtune.kernels.families.instance import Launch
from gemmtune.kernels.formats.packed.layout import dequantize_tiles

_ARGUMENTS = struct.Struct("Q Qii QQii")  # scratch, Weights and Output


@functools.lru_cache(maxsize=256)  # Every footprint asks.
def packed_tile(key: DenseKey) -> Tile:
    return Tile(TILE_K, key.tile_bytes, TILE_K * 2, registers=3 * key.tile_groups * (1 + key.zero_points) - 3)


def packed_constants(key: DenseKey) -> dict[str, int]:
    return {
        "BITS": key.bits,
        "BF16": int(key.dtype == "bf16"),
        "TILE_GROUPS": key.tile_groups,
        "ZERO_POINTS": int(key.zero_points),
        "EVEN_N": int(key.n % 2 == 0),
    }


class PackedBinding(Binding[DenseKey]):
    tile = staticmethod(packed_tile)
    constants = staticmethod(packed_constants)

    def launch(self, problem: Problem[DenseKey], kernel: Kernel) -> Launch:
        key, m, call = problem.key, problem.m, kernel.call

        def pack(x: int, stride: int, w: int, bias: int, out: int, scratch: int = 0) -> bytes:
            rest = _ARGUMENTS.pack(scratch, w, key.n_tiles, key.k_tiles, out, bias, m, key.n)
            return kernel.activations(Matrix(x, stride * 2, key.k * 2, m)) + rest + kernel.schedule

        def launch(x: torch.Tensor, stride: int, w: torch.Tensor, bias: torch.Tensor | None, out: torch.Tensor) -> None:
            call(pack, x.data_ptr(), stride, w.data_ptr(), 0 if bias is None else bias.data_ptr(), out.data_ptr())

        return launch


def reader(tiles: torch.Tensor, key: DenseKey) -> Reader:
    def read(n: slice, k: slice) -> torch.Tensor:
        rows, columns = slice(n.start // TILE_N, ceil_div(n.stop, TILE_N)), slice(k.start // TILE_K, k.stop // TILE_K)
        return dequantize_tiles(tiles[rows, columns], key)

    return read


def on_cpu(key: DenseKey, multiply: Multiply) -> Launch:
    return lambda x, stride, w, bias, out: multiply(x.reshape(-1, key.k), reader(w, key), out.view(-1, key.n), bias)
