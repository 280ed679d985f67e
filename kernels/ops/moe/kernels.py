"""The kernels of a layer's two GEMMs, which are stacked grouped GEMMs with other ends.

Their operands are x, the weights, the bias, the Routes and a contiguous output. The way up gathers its rows from the
tokens, and leaves them sorted. The way down takes them so, and scatters them to their slots.
"""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from gemmtune.kernels.core.keys import registry
from gemmtune.kernels.core.keys.dense import TILE_N, DenseKey
from gemmtune.kernels.core.keys.grouped import MAX_EXPERTS
from gemmtune.kernels.core.keys.moe import UNFUSED, MoeKey
from gemmtune.kernels.core.problem import Problem
from gemmtune.kernels.core.weight_format import CudaType, WeightFormat
from gemmtune.kernels.cuda.launch_spec import Pointer, Struct
from gemmtune.kernels.families.binding import Binding, MainLoop, Matrix
from gemmtune.kernels.families.cpu import instances as cpu
from gemmtune.kernels.families.hopper.fp8 import Fp8Binding
from gemmtune.kernels.families.instance import Family, Instance, Kernels, Launch, Operands
from gemmtune.kernels.families.nvrtc import NvrtcInstance
from gemmtune.kernels.families.strides import Layout, aligned
from gemmtune.kernels.families.triton import stacked as triton
from gemmtune.kernels.families.triton.instances import FORMATS as TRITON_FORMATS
from gemmtune.kernels.ops.dense.kernels import widest_key
from gemmtune.kernels.ops.gated.activations import gated
from gemmtune.kernels.ops.gated.kernels import GATED_EPILOGUE
from gemmtune.kernels.ops.grouped import kernels as grouped
from gemmtune.kernels.ops.moe.routes import Routes

X, W, BIAS, COUNTS, TOKENS, SLOTS, WEIGHTS, OUT = range(8)
_SCATTER = CudaType("ScatterEpilogue", Path(__file__).with_name("scatter_epilogue.cuh"))


def kernels(key: MoeKey) -> Kernels:
    up = Binding.epilogue if key.activation == UNFUSED else GATED_EPILOGUE
    epilogue = _SCATTER if key.projection == "down" else up
    key_type = registry.format_key_type(key.format) if key.format else None
    return _kernels(key_type, epilogue, _pairs_tiles(key), bool(key.activations))


@functools.cache
def _kernels(key_type: type[DenseKey] | None, epilogue: CudaType, pairs_tiles: bool, is_fp8: bool) -> Kernels:
    if key_type and is_fp8:
        widest = MoeKey.of(widest_key(key_type), MAX_EXPERTS)
        found = Fp8MoeBinding(key_type.format, epilogue).kernels(key_type.format, widest)
    else:
        cuda = grouped.cuda_families(MoeBinding(key_type.format if key_type else None, epilogue), key_type)
        portable = [triton.family(_on_triton)] if key_type and key_type.op in TRITON_FORMATS else []
        found = Kernels(*cuda, *portable, cpu.family(_on_cpu))

    def suited(family: Family) -> Family:
        return replace(family, instances=lambda: (x for x in family.instances() if _suits(x, epilogue, pairs_tiles)))

    return Kernels(*map(suited, found.families), needs=found.needs)


def _pairs_tiles(key: MoeKey) -> bool:
    return key.activation != UNFUSED and not key.interleaved


def _suits(instance: Instance[MoeKey], epilogue: CudaType, pairs_tiles: bool) -> bool:
    """Paired tiles need an even number of them. The other limits leave out what would spill."""
    if not isinstance(instance, NvrtcInstance | triton.StackedInstance):
        return True
    if pairs_tiles:
        return instance.block_n % (2 * TILE_N) == 0 and instance.name != "ampere-96x256x128-w2-s3"
    return epilogue != _SCATTER or (instance.block_m < 256 and instance.name != "hopper-48x192x128-w3x1-s6-stream")


class MoeBinding(grouped.ProblemsBinding[MoeKey]):
    def __init__(self, format: WeightFormat | None, epilogue: CudaType) -> None:
        super().__init__(format)
        self.epilogue, self.gathers = epilogue, epilogue != _SCATTER
        self.headroom = 0 if self.gathers else 8  # The scatter holds slots and weights. Without, NVRTC 13.0 spills.

    def constants(self, key: MoeKey) -> dict[str, int]:
        gate = {"PAIRED_TILES": int(_pairs_tiles(key)), "SWIGLU_OAI": int(key.activation == "swigluoai")}
        return super().constants(key) | gate

    def all_rows(self, problem: Problem[MoeKey]) -> int:
        return problem.m * problem.key.top_k

    def layouts(self, key: MoeKey) -> Sequence[Layout | None]:
        return _near_rows, None if key.format else aligned, torch.Tensor.contiguous

    def argument(self, problem: Problem[MoeKey], operands: Operands, loop: MainLoop) -> Struct:
        key, x, w = problem.key, Matrix.of(X, operands[X]), operands[W]
        rows = self.all_rows(problem)
        out: Struct = {"values": Pointer(OUT), "bias": Pointer(BIAS), "m": rows, "n": key.n}
        return {
            "x": _gathered(x, rows) if self.gathers else loop.activations(x),
            "w": grouped.weights_member(key, W, w),
            "out": out if self.gathers else {**out, "slots": Pointer(SLOTS), "weights": Pointer(WEIGHTS)},
            **grouped.stack_members(operands, W, COUNTS),
        }


class Fp8MoeBinding(Fp8Binding[MoeKey], MoeBinding):
    pass


def _gathered(x: Matrix, rows: int) -> Struct:
    """As gathered_rows.cuh declares it."""
    return {
        "values": Pointer(X),
        "rows": Pointer(TOKENS),
        "stride": x.stride_bytes,
        "row_bytes": x.line_bytes,
        "count": rows,
    }


def _near_rows(x: torch.Tensor) -> torch.Tensor:
    """The gather keeps their stride in 32 bits."""
    return aligned(x if x.stride(0) < 1 << 30 else x.clone(memory_format=torch.contiguous_format))


def _on_triton(key: MoeKey, operands: Operands) -> list[triton.Stack]:
    stack = triton.Stack(key.dense(), operands[X], operands[W], operands[OUT], operands[BIAS], None, operands[COUNTS])
    if key.projection == "down":
        return [stack._replace(scatter=operands[SLOTS], factors=operands[WEIGHTS])]
    activation = None if key.activation == UNFUSED else key.activation
    return [stack._replace(gather=operands[TOKENS], activation=activation, interleaved=key.interleaved)]


def _on_cpu(key: MoeKey, multiply: cpu.Multiply) -> Launch:
    @torch.inference_mode()
    def launch(x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None, *rest: torch.Tensor) -> None:
        routes, out = Routes(*rest[:-1]), rest[-1]
        is_down, sums = key.projection == "down", x.new_zeros(len(out), key.n, dtype=torch.float32)
        rows = x if is_down else x[routes.tokens]
        for e, (a, b) in enumerate(itertools.pairwise([0, *routes.counts.cumsum(0).tolist()])):
            if a < b:
                multiply(rows[a:b], grouped.reader(key, w[e]), sums[a:b], None if bias is None else bias[e])
        if is_down:
            out[routes.slots] = sums.mul_(routes.weights[:, None]).to(out.dtype)
        else:
            out.copy_(sums if key.activation == UNFUSED else gated(sums, key.activation, key.interleaved))

    return launch
