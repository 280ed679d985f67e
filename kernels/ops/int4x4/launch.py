"""How nibbles reach the families. A launch takes (a, b, out): aligned rows of bytes, and a contiguous matrix."""

import struct
from pathlib import Path

import torch

from gemmtune.kernels.core.keys.int4x4 import Int4x4Key
from gemmtune.kernels.core.problem import Problem
from gemmtune.kernels.families.binding import Binding, Kernel, Matrix, Tile
from gemmtune.kernels.families.cpu import Multiply
from gemmtune.kernels.families.instance import Launch
from gemmtune.kernels.ops.int4x4.nibbles import unpack


class Int4x4Binding(Binding[Int4x4Key]):
    folder = Path(__file__).parent

    def tile(self, key: Int4x4Key) -> Tile:
        return Tile.plain(4)

    def constants(self, key: Int4x4Key) -> dict[str, int]:
        return {"BF16": 0, "TRANSPOSED_W": 0}

    def launch(self, problem: Problem[Int4x4Key], kernel: Kernel) -> Launch:
        def pack(a: Matrix, b: Matrix, out: int, scratch: int = 0) -> bytes:
            output = struct.pack("Qii", out, a.lines, b.lines)
            return kernel.activations(a) + struct.pack("Q", scratch) + b.packed() + output + kernel.schedule

        return lambda a, b, out: kernel.call(pack, Matrix.of(a), Matrix.of(b), out.data_ptr())


def on_cpu(key: Int4x4Key, multiply: Multiply) -> Launch:
    """The limit on K keeps every sum exact in float32."""

    def launch(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor) -> None:
        multiply(unpack(a), lambda n, k: unpack(b[n, k.start // 2 : k.stop // 2]).float(), out)

    return launch
