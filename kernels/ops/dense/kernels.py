"""The dense operation's kernels. Their operands are x, the packed weights, the bias and a contiguous output."""

import functools
from collections.abc import Sequence

import torch

from gemmtune.kernels.core.keys.dense import TILE_K, TILE_N, DenseKey
from gemmtune.kernels.core.problem import Problem
from gemmtune.kernels.core.weight_format import WeightFormat
from gemmtune.kernels.cuda.launch_spec import SCRATCH, Pointer, Struct
from gemmtune.kernels.families.ampere import instances as ampere
from gemmtune.kernels.families.binding import Binding, MainLoop, Matrix, WeightTile
from gemmtune.kernels.families.cpu import instances as cpu
from gemmtune.kernels.families.cublas import instances as cublas
from gemmtune.kernels.families.hopper import instances as hopper
from gemmtune.kernels.families.hopper.fp8 import Fp8Binding
from gemmtune.kernels.families.instance import Kernels, Launch, Operands
from gemmtune.kernels.families.strides import Layout, as_rows, row_stride
from gemmtune.kernels.families.triton import instances as triton


def kernels(key: DenseKey) -> Kernels:
    return _fp8_kernels(type(key)) if key.activations else _kernels(type(key))


@functools.cache
def _kernels(key_type: type[DenseKey]) -> Kernels:
    binding = DenseBinding(key_type.format)
    cuda = hopper.family(binding, widest_key(key_type)), ampere.family(binding, TILE_K, ampere.PACKED)
    portable = [triton.FAMILY] * (key_type.op in triton.FORMATS)
    return Kernels(*cuda, cublas.family(binding), *portable, cpu.family(_on_cpu))


@functools.cache
def _fp8_kernels(key_type: type[DenseKey]) -> Kernels:
    return Fp8DenseBinding(key_type.format).kernels(key_type.format, widest_key(key_type))


def widest_key(key_type: type[DenseKey]) -> DenseKey:
    """The one whose tiles take the most shared memory."""
    format = key_type.format
    return key_type(
        TILE_N, TILE_K, "fp16", min(size for size in format.group_sizes if size > 0), format.has_zero_points
    )


def packed_constants(key: DenseKey) -> dict[str, int]:
    return {
        "BITS": key.bits,
        "SCALE_BITS": key.format.scale_type.bits,
        "BF16": int(key.dtype == "bf16"),
        "TILE_GROUPS": key.tile_groups,
        "ZERO_POINTS": int(key.zero_points),
        "ROW_SCALES": int(key.format.has_row_scales),
        "EVEN_N": int(key.n % 2 == 0),
    }


def packed_weights(operand: int, key: DenseKey) -> Struct:
    return {"values": Pointer(operand), "n_tiles": key.n_tiles, "k_tiles": key.k_tiles}


class DenseBinding(Binding[DenseKey]):
    constants = staticmethod(packed_constants)

    def __init__(self, format: WeightFormat) -> None:
        self.decoder, self.registers_a_tile = format.decoder, format.decoder_registers
        self.headroom = 8 * format.has_row_scales  # Found by compiling every instance.

    def tile(self, key: DenseKey) -> WeightTile:
        return WeightTile.packed(key)

    def layouts(self, key: DenseKey) -> Sequence[Layout | None]:
        return as_rows, None, torch.Tensor.contiguous

    def argument(self, problem: Problem[DenseKey], operands: Operands, loop: MainLoop) -> Struct:
        key, m, x, size = problem.key, problem.m, operands[0], operands[0].element_size()
        return {
            "x": loop.activations(Matrix(0, row_stride(x) * size, x.shape[-1] * size, m)),
            "scratch": SCRATCH,
            "w": packed_weights(1, key),
            "out": {"values": Pointer(3), "bias": Pointer(2), "m": m, "n": key.n},
        }


class Fp8DenseBinding(Fp8Binding[DenseKey], DenseBinding):
    pass


def _on_cpu(key: DenseKey, multiply: cpu.Multiply) -> Launch:
    def launch(x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None, out: torch.Tensor) -> None:
        if x.dim() != 2:
            x, out = x.reshape(-1, key.k), out.view(-1, key.n)
        multiply(x, cpu.PackedReader(w, key), out, bias)

    return launch
