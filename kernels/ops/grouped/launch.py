"""How groups reach the families.

A launch takes (groups, counts): a list of groups and None, or one group of stacked experts and their row counts.
"""

import itertools
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from gemmtune.kernels.core.keys.grouped import GroupedKey
from gemmtune.kernels.core.problem import Problem, ceil_div
from gemmtune.kernels.families.binding import Binding, Kernel, Matrix, Tile
from gemmtune.kernels.families.cpu import Multiply, Reader
from gemmtune.kernels.families.instance import Launch
from gemmtune.kernels.ops.packed.launch import packed_constants, packed_tile, reader


class Group(NamedTuple):
    """Every row is contiguous. Those of x and of 16-bit weights start on 16 bytes, and of `out` on 4 if N is even."""

    x: torch.Tensor
    w: torch.Tensor  # packed, or 16-bit
    bias: torch.Tensor | None
    residual: torch.Tensor | None
    out: torch.Tensor


class _Places(NamedTuple):
    """A group as plain numbers, by which its argument is remembered. Strides are in values."""

    m: int
    n: int
    k: int
    x: int
    x_stride: int
    w: int
    w_strides: tuple[int, ...]
    bias: int
    residual: int
    residual_stride: int
    out: int
    out_stride: int

    @classmethod
    def of(cls, group: Group) -> "_Places":
        x, w, bias, residual, out = group
        (m, k), n = x.shape, out.shape[1]
        added = (0, 0) if residual is None else (residual.data_ptr(), residual.stride(0))
        inputs = x.data_ptr(), x.stride(0), w.data_ptr(), w.stride(), 0 if bias is None else bias.data_ptr()
        return cls(m, n, k, *inputs, *added, out.data_ptr(), out.stride(0))


class GroupedBinding(Binding[GroupedKey]):
    folder = Path(__file__).parent
    several_products = True
    registers, registers_a_tile = 4, 6  # found by compiling every instance in the widest format

    def tile(self, key: GroupedKey) -> Tile:
        return packed_tile(key.int4()) if key.bits == 4 else Tile.plain(key.bits)

    def constants(self, key: GroupedKey) -> dict[str, int]:
        plain = {"BITS": key.bits, "BF16": int(key.dtype == "bf16"), "TRANSPOSED_W": 0}
        return (packed_constants(key.int4()) if key.bits == 4 else plain) | {
            "EVEN_N": int(all(n % 2 == 0 for n, _ in key.shapes)),
            "LISTED": int(bool(key.groups)),
            "EXPERTS": key.experts,
        }

    def notes_bytes(self, key: GroupedKey) -> int:
        return 0 if key.groups else ceil_div(key.experts + 2, 32) * 32 * 8

    def most_m_blocks(self, problem: Problem[GroupedKey], block_m: int) -> int:
        """Each product may end on a block with one row. So may the rows that the counts leave over."""
        products = problem.key.experts + (not problem.key.groups)
        return min(problem.m, (problem.m + products * (block_m - 1)) // block_m)

    def launch(self, problem: Problem[GroupedKey], kernel: Kernel) -> Launch:
        key = problem.key

        def operands(at: _Places) -> bytes:
            """Activations, Weights and Output."""
            if key.bits == 4:
                packed = key.int4((at.n, at.k))
                weights = struct.pack("Qii", at.w, packed.n_tiles, packed.k_tiles)
            else:
                weights = Matrix(at.w, at.w_strides[-2] * 2, at.k * 2, at.n).packed()
            output = struct.pack(
                "QQii Qqq", at.out, at.bias, at.m, at.n, at.residual, at.out_stride, at.residual_stride
            )
            return kernel.activations(Matrix(at.x, at.x_stride * 2, at.k * 2, at.m)) + weights + output

        def pack_stacked(at: _Places, counts: int, count_bytes: int, scratch: int = 0) -> bytes:
            expert_bytes = at.w_strides[0] * (1 if key.bits == 4 else 2)
            return operands(at) + struct.pack("qQqQ", expert_bytes, counts, count_bytes // 4, scratch) + kernel.schedule

        def pack_listed(groups: Sequence[_Places], scratch: int = 0) -> bytes:
            records, token = [], 0
            for at in groups:
                record = operands(at) + struct.pack("ii", ceil_div(at.k, kernel.block_k), token)
                records.append(record + bytes(-len(record) % kernel.alignment))
                token += at.m + -at.m % kernel.block_m
            array = b"".join(records).ljust(key.experts * len(records[0]), b"\0")
            return array + struct.pack("Qi", scratch, len(groups)) + kernel.schedule

        def launch(groups: Sequence[Group], counts: torch.Tensor | None) -> None:
            if counts is None:
                kernel.call(pack_listed, tuple(_Places.of(group) for group in groups if len(group.x)))
            else:
                count_bytes = counts.stride(0) * counts.element_size()
                kernel.call(pack_stacked, _Places.of(groups[0]), counts.data_ptr(), count_bytes)

        return launch


def on_cpu(key: GroupedKey, multiply: Multiply) -> Launch:
    def weights(w: torch.Tensor) -> Reader:
        return reader(w, key.int4()) if key.bits == 4 else lambda n, k: w[n, k].float()

    def launch(groups: Sequence[Group], counts: torch.Tensor | None) -> None:
        for x, w, bias, residual, out in groups if counts is None else _unstacked(groups[0], counts):
            multiply(x, weights(w), out, bias, residual)

    return launch


@torch.inference_mode()
def _unstacked(experts: Group, counts: torch.Tensor) -> list[Group]:
    """Also fills the rows that the counts leave over."""
    x, w, bias, residual, out = experts
    edges = [0, *counts.clamp(0, len(x)).cumsum(0).tolist()]
    out[edges[-1] :] = 0 if residual is None else residual[edges[-1] :]
    return [
        Group(x[a:b], w[e], None if bias is None else bias[e], None if residual is None else residual[a:b], out[a:b])
        for e, (a, b) in enumerate(itertools.pairwise(edges))
    ]
