"""The grouped operation's kernels.

Their operands are x, the weights, the bias and the residual of each group, then the counts, then each group's output.
Stacked experts are one group, and a list has no counts. An output's rows are contiguous, on 4 bytes if N is even.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch

from gemmtune.kernels.core.keys import registry
from gemmtune.kernels.core.keys.dense import TILE_K, DenseKey
from gemmtune.kernels.core.keys.grouped import MAX_EXPERTS, GroupedKey
from gemmtune.kernels.core.problem import Problem, ceil_div
from gemmtune.kernels.core.weight_format import CudaType, WeightFormat
from gemmtune.kernels.cuda.launch_spec import SCRATCH, Int64, Pointer, Struct
from gemmtune.kernels.families.ampere import instances as ampere
from gemmtune.kernels.families.binding import PLAIN_DECODER, Binding, MainLoop, Matrix, WeightTile
from gemmtune.kernels.families.cpu import instances as cpu
from gemmtune.kernels.families.hopper import instances as hopper
from gemmtune.kernels.families.instance import Family, Kernels, Launch, Operands
from gemmtune.kernels.families.strides import Layout, aligned
from gemmtune.kernels.families.triton import stacked as triton
from gemmtune.kernels.ops.dense.kernels import packed_constants, packed_weights, widest_key

_HERE = Path(__file__).parent
_STACKED, _LISTED = CudaType("StackedProblems", _HERE / "stacked.cuh"), CudaType("ListedProblems", _HERE / "listed.cuh")

G = TypeVar("G", bound=GroupedKey)


def kernels(key: GroupedKey) -> Kernels:
    return _kernels(registry.format_key_type(key.format) if key.format else None, bool(key.groups))


@functools.cache
def _kernels(key_type: type[DenseKey] | None, is_listed: bool) -> Kernels:
    binding = GroupedBinding(key_type.format if key_type else None, is_listed)
    # int4 keeps the torch path that it was released with, until this kernel has run on a GPU.
    portable = [triton.family(_on_triton)] if key_type and key_type.op in ("mxfp4", "nvfp4") else []
    return Kernels(*cuda_families(binding, key_type), *portable, cpu.family(_on_cpu))


def cuda_families(binding: "ProblemsBinding[Any]", key_type: type[DenseKey] | None) -> list[Family]:
    if key_type is None:
        return [ampere.family(binding, WeightTile.plain(16).depth, ampere.PLAIN)]
    widest = GroupedKey.of(widest_key(key_type), experts=MAX_EXPERTS)
    return [hopper.family(binding, widest), ampere.family(binding, TILE_K, ampere.PACKED)]


class Group(NamedTuple):
    x: torch.Tensor
    w: torch.Tensor
    bias: torch.Tensor | None
    residual: torch.Tensor | None
    out: torch.Tensor


def _groups(operands: Operands) -> list[Group]:
    count = len(operands) // 5
    return [Group._make((*operands[4 * index : 4 * index + 4], operands[index - count])) for index in range(count)]


class ProblemsBinding(Binding[G]):
    """What does not depend on the operands. `fused_moe` shares it."""

    several_problems = True

    def __init__(self, format: WeightFormat | None, is_listed: bool = False) -> None:
        self.decoder, self.visitor = format.decoder if format else PLAIN_DECODER, _LISTED if is_listed else _STACKED
        # Found by compiling every instance in the widest format.
        self.registers, self.registers_a_tile = 4, 6 + (format.decoder_registers if format else 0)

    def tile(self, key: G) -> WeightTile:
        return WeightTile.packed(key.dense()) if key.format else WeightTile.plain(key.bits)

    def constants(self, key: G) -> dict[str, int]:
        plain = {"BITS": key.bits, "BF16": int(key.dtype == "bf16"), "TRANSPOSED_W": 0}
        even_n = all(n % 2 == 0 for n, _ in key.shapes)
        return (packed_constants(key.dense()) if key.format else plain) | {
            "EVEN_N": int(even_n),
            "EXPERTS": key.experts,
        }

    def visitor_bytes(self, key: G) -> int:
        return 0 if key.groups else ceil_div(key.experts + 2, 32) * 32 * 8

    def max_m_blocks(self, problem: Problem[G], block_m: int) -> int:
        """Each problem may end on a block with one row. So may the rows that the counts leave over."""
        rows, problems = self.all_rows(problem), problem.key.experts + (not problem.key.groups)
        return min(rows, (rows + problems * (block_m - 1)) // block_m)

    def all_rows(self, problem: Problem[G]) -> int:
        return problem.m


class GroupedBinding(ProblemsBinding[GroupedKey]):
    epilogue = CudaType("ResidualEpilogue", _HERE / "residual_epilogue.cuh")

    def layouts(self, key: GroupedKey) -> Sequence[Layout | None]:
        own = aligned, None if key.format else aligned, torch.Tensor.contiguous, _with_contiguous_rows
        return own * (key.experts if key.groups else 1)

    def argument(self, problem: Problem[GroupedKey], operands: Operands, loop: MainLoop) -> Struct:
        key, groups = problem.key, _groups(operands)
        if not key.groups:
            return {**_operands(key, groups, 0, loop), **stack_members(operands, 1, 4)}
        records, token = list[Struct](), 0
        for index, (m, k) in enumerate(group.x.shape for group in groups):
            if m:
                place = {"steps": ceil_div(k, loop.block_k), "first_token": token}
                records.append({**_operands(key, groups, index, loop), **place})
                token += m + -m % loop.block_m
        array = {str(index): records[min(index, len(records) - 1)] for index in range(key.experts)}
        return {"groups": array, "scratch": SCRATCH, "count": len(records)}


def stack_members(operands: Operands, w: int, counts: int) -> Struct:
    """Those of StackedProblems that follow its epilogue, for the operands at these positions."""
    expert_bytes, count_bytes = (operands[at].stride(0) * operands[at].element_size() for at in (w, counts))
    return {
        "expert_bytes": Int64(expert_bytes),
        "counts": Pointer(counts),
        "count_stride": Int64(count_bytes // 4),
        "scratch": SCRATCH,
    }


def weights_member(key: GroupedKey, position: int, w: torch.Tensor, shape: tuple[int, int] | None = None) -> Struct:
    return packed_weights(position, key.dense(shape)) if key.format else Matrix.of(position, w).struct()


def _operands(key: GroupedKey, groups: Sequence[Group], index: int, loop: MainLoop) -> Struct:
    """One group's Activations, Weights and Epilogue."""
    (x, w, _, residual, out), first = groups[index], 4 * index
    (m, k), n = x.shape, out.shape[1]
    return {
        "x": loop.activations(Matrix.of(first, x)),
        "w": weights_member(key, first + 1, w, (n, k)),
        "out": {
            "values": Pointer(4 * len(groups) + 1 + index),
            "bias": Pointer(first + 2),
            "m": m,
            "n": n,
            "residual": Pointer(first + 3),
            "stride": Int64(out.stride(0)),
            "residual_stride": Int64(0 if residual is None else residual.stride(0)),
        },
    }


def _with_contiguous_rows(residual: torch.Tensor) -> torch.Tensor:
    return residual if residual.stride(1) == 1 else residual.contiguous()


def reader(key: GroupedKey, w: torch.Tensor) -> cpu.Reader:
    return cpu.PackedReader(w, key.dense()) if key.format else lambda n, k: w[n, k].float()


def _on_triton(key: GroupedKey, operands: Operands) -> Iterator[triton.Stack]:
    """A list takes a launch for each group."""
    for x, w, bias, residual, out in _groups(operands):
        counts = None if key.groups else operands[4]
        yield triton.Stack(key.dense((out.shape[1], x.shape[1])), x, w, out, bias, residual, counts)


def _on_cpu(key: GroupedKey, multiply: cpu.Multiply) -> Launch:
    @torch.inference_mode()
    def launch(*operands: torch.Tensor) -> None:
        groups = _groups(operands)
        for x, w, bias, residual, out in groups if key.groups else _unstacked(groups[0], operands[4]):
            multiply(x, reader(key, w), out, bias, residual)

    return launch


def _unstacked(experts: Group, counts: torch.Tensor) -> Iterator[Group]:
    """Also fills the rows that the counts leave over."""
    x, w, bias, residual, out = experts
    edges = [0, *counts.clamp(0, len(x)).cumsum(0).tolist()]
    out[edges[-1] :] = 0 if residual is None else residual[edges[-1] :]
    for e, (a, b) in enumerate(itertools.pairwise(edges)):
        yield Group(
            x[a:b], w[e], None if bias is None else bias[e], None if residual is None else residual[a:b], out[a:b]
        )
