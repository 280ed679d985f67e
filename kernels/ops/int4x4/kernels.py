"""The int4x4 operation's kernels. Their operands are a and b, as bytes, and a contiguous output."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from gemmtune.kernels.core.keys.int4x4 import Int4x4Key
from gemmtune.kernels.core.problem import Problem
from gemmtune.kernels.core.weight_format import CudaType
from gemmtune.kernels.cuda.launch_spec import SCRATCH, Pointer, Struct
from gemmtune.kernels.families.ampere import instances as ampere
from gemmtune.kernels.families.binding import PLAIN_DECODER, Binding, MainLoop, Matrix, WeightTile
from gemmtune.kernels.families.cpu import instances as cpu
from gemmtune.kernels.families.instance import Kernels, Launch, Operands
from gemmtune.kernels.families.strides import Layout, aligned, as_rows, row_stride
from gemmtune.kernels.ops.int4x4.nibbles import unpack

_HEADER = Path(__file__).with_name("nibble_mma.cuh")
# Nothing here is transposed, so BLOCK_M may be any multiple of 16. Wider warps widen fewer nibbles for each MMA.
_LAYOUTS = (
    *ampere.PLAIN,
    (128, 1, 4, (48, 80, 96)),
    (128, 1, 3, (112,)),
    (192, 1, 3, (32, 48, 64, 80)),
    (256, 2, 4, (48, 80, 96, 112, 128)),
)


class Int4x4Binding(Binding[Int4x4Key]):
    decoder, epilogue = PLAIN_DECODER, CudaType("NibbleEpilogue", _HEADER)
    mmas: Mapping[str, CudaType] = {"ampere": CudaType("NibbleMma", _HEADER)}

    def tile(self, key: Int4x4Key) -> WeightTile:
        return WeightTile.plain(4)

    def constants(self, key: Int4x4Key) -> dict[str, int]:
        return {"BITS": 4, "BF16": 0, "TRANSPOSED_W": 0}

    def layouts(self, key: Int4x4Key) -> Sequence[Layout | None]:
        return as_rows, aligned

    def argument(self, problem: Problem[Int4x4Key], operands: Operands, loop: MainLoop) -> Struct:
        key, (a, b, _) = problem.key, operands
        return {
            "x": loop.activations(Matrix(0, row_stride(a), key.k // 2, problem.m)),
            "scratch": SCRATCH,
            "w": Matrix.of(1, b).struct(),
            "out": {"values": Pointer(2), "m": problem.m, "n": key.n},
        }


def _on_cpu(key: Int4x4Key, multiply: cpu.Multiply) -> Launch:
    """The limit on K keeps every sum exact in float32."""

    def launch(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor) -> None:
        rows = unpack(a).reshape(-1, key.k)
        multiply(rows, lambda n, k: unpack(b[n, k.start // 2 : k.stop // 2]).float(), out.view(-1, key.n))

    return launch


_KERNELS = Kernels(
    ampere.family(Int4x4Binding(), WeightTile.plain(4).depth, _LAYOUTS), cpu.family(_on_cpu), is_exact=True
)


def kernels(key: Int4x4Key) -> Kernels:
    return _KERNELS
