"""`int4x4_gemm`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.keys.int4x4 import Int4x4Key
from gemmtune.kernels.core.problem import Config, Key, Problem
from gemmtune.kernels.dispatch import custom_ops
from gemmtune.kernels.dispatch.call import Operation, Output, Tensors, call
from gemmtune.kernels.dispatch.operands import check
from gemmtune.kernels.formats.tensors import require_tensor


def int4x4_gemm(a: Tensor, b: Tensor, *, out: Tensor | None = None, config: Config | None = None) -> Tensor:
    """a @ b.T, exact in int32, for a [..., K / 2] and b [N, K / 2] as `pack_int4x4` returns them.

    The result goes into `out`, if given. `config` overrides the tables.
    """
    return call(INT4X4, (a, b), None, config, () if out is None else (out,))[0]


class Int4x4(Operation[None]):
    def outputs(self, inputs: Tensors, form: None) -> Sequence[Output]:
        a, b = inputs
        require_tensor(a, "a")
        require_tensor(b, "b")
        if (a.dtype, b.dtype, b.dim()) != (torch.uint8, torch.uint8, 2):
            found = f"{a.dtype} and {b.dtype} {list(b.shape)}"
            raise InputError(f"a and the matrix b must be uint8 from pack_int4x4, not {found}")
        check(a, "a", (*a.shape[:-1], b.shape[1]), a)
        check(b, "b", b.shape, a)
        return [Output("out", (*a.shape[:-1], b.shape[0]), torch.int32)]

    def problem(self, inputs: Tensors, form: None) -> Problem[Key] | None:
        a, b = inputs
        key, m = Int4x4Key(len(b), 2 * b.shape[1]), a.shape[:-1].numel()
        return Problem(key, m) if m else None

    def traced(self, inputs: Tensors, form: None, instance: str | None, kbatch: int) -> Sequence[Tensor]:
        return [_op(*inputs, instance, kbatch)]


def _run(a: Tensor, b: Tensor, instance: str | None, kbatch: int) -> Tensor:
    return int4x4_gemm(a, b, config=custom_ops.config_of(instance, kbatch))


INT4X4 = Int4x4()
_op = custom_ops.define(
    "int4x4_gemm", _run, lambda a, b, *rest: a.new_empty(*a.shape[:-1], b.shape[0], dtype=torch.int32)
)
