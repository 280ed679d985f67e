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
from gemmtune.kernels.core.keys.moe import UNFUSED, MoeKey
from gemmtune.kernels.core.problem import Problem
from gemmtune.kernels.core.weight_format import CudaType, WeightFormat
from gemmtune.kernels.cuda.launch_spec import Pointer, Struct
from gemmtune.kernels.families.binding import Binding, MainLoop, Matrix
from gemmtune.kernels.families.cpu import instances as cpu
from gemmtune.kernels.families.instance import Family, Kernels, Launch, Operands, TiledInstance
from gemmtune.kernels.families.strides import Layout, aligned
from gemmtune.kernels.ops.grouped import kernels as grouped
from gemmtune.kernels.ops.moe.activations import gated
from gemmtune.kernels.ops.moe.routes import Routes

X, W, BIAS, COUNTS, TOKENS, SLOTS, WEIGHTS, OUT = range(8)
_HERE = Path(__file__).parent
_GATED = CudaType("GatedEpilogue", _HERE / "gated_epilogue.cuh")
_SCATTER = CudaType("ScatterEpilogue", _HERE / "scatter_epilogue.cuh")


def kernels(key: MoeKey) -> Kernels:
    epilogue = _SCATTER if key.projection == "down" else Binding.epilogue if key.activation == UNFUSED else _GATED
    return _kernels(registry.format_key_type(key.format) if key.format else None, epilogue, _pairs_tiles(key))


@functools.cache
def _kernels(key_type: type[DenseKey] | None, epilogue: CudaType, pairs_tiles: bool) -> Kernels:
    cuda = grouped.cuda_families(MoeBinding(key_type.format if key_type else None, epilogue), key_type)
    cuda = cuda if epilogue == _SCATTER else []  # The main loops cannot gather yet.
    return Kernels(*(map(_with_whole_pairs, cuda) if pairs_tiles else cuda), cpu.family(_on_cpu))


def _pairs_tiles(key: MoeKey) -> bool:
    return key.activation != UNFUSED and not key.interleaved


def _with_whole_pairs(family: Family) -> Family:
    def fits(instance: object) -> bool:
        return isinstance(instance, TiledInstance) and instance.block_n % (2 * TILE_N) == 0

    return replace(family, instances=lambda: filter(fits, family.instances()))


class MoeBinding(grouped.ProblemsBinding[MoeKey]):
    def __init__(self, format: WeightFormat | None, epilogue: CudaType) -> None:
        super().__init__(format)
        self.epilogue, self.gathers = epilogue, epilogue != _SCATTER

    def constants(self, key: MoeKey) -> dict[str, int]:
        gate = {"PAIRED_TILES": int(_pairs_tiles(key)), "SWIGLU_OAI": int(key.activation == "swigluoai")}
        return super().constants(key) | gate

    def all_rows(self, problem: Problem[MoeKey]) -> int:
        return problem.m * problem.key.top_k

    def layouts(self, key: MoeKey) -> Sequence[Layout | None]:
        return aligned, None if key.format else aligned, torch.Tensor.contiguous

    def argument(self, problem: Problem[MoeKey], operands: Operands, loop: MainLoop) -> Struct:
        key, x, w = problem.key, Matrix.of(X, operands[X]), operands[W]
        out: Struct = {"values": Pointer(OUT), "bias": Pointer(BIAS), "m": self.all_rows(problem), "n": key.n}
        return {
            "x": {"from": x.struct(), "rows": Pointer(TOKENS)} if self.gathers else loop.activations(x),
            "w": grouped.weights_member(key, W, w),
            "out": out if self.gathers else {**out, "slots": Pointer(SLOTS), "weights": Pointer(WEIGHTS)},
            **grouped.stack_members(operands, W, COUNTS),
        }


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
