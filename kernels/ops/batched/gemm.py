"""`batched_gemm`."""

from collections.abc import Sequence

from torch import Tensor

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.keys.batched import BatchedKey
from gemmtune.kernels.core.problem import Config, Key, Problem
from gemmtune.kernels.dispatch import custom_ops
from gemmtune.kernels.dispatch.call import Operation, Output, Tensors, call
from gemmtune.kernels.dispatch.operands import check
from gemmtune.kernels.formats.tensors import dtype_name, require_tensor


def batched_gemm(a: Tensor, b: Tensor, *, out: Tensor | None = None, config: Config | None = None) -> Tensor:
    """`torch.bmm` for fp16 or bf16, without a gradient: a [B, M, K] times b [B, K, N].

    Either may be a transposed view, with any batch stride. `config` overrides the tables.
    """
    return call(BATCHED, (a, b), None, config, () if out is None else (out,))[0]


class Batched(Operation[None]):
    def outputs(self, inputs: Tensors, form: None) -> Sequence[Output]:
        a, b = inputs
        require_tensor(a, "a")
        require_tensor(b, "b")
        if a.dim() != 3 or b.dim() != 3:
            raise InputError(f"a and b must be [B, M, K] and [B, K, N], not {list(a.shape)} and {list(b.shape)}")
        (batch, m, k), n = a.shape, b.shape[2]
        check(b, "b", (batch, k, n), a)
        return [Output("out", (batch, m, n), a.dtype)]

    def problem(self, inputs: Tensors, form: None) -> Problem[Key] | None:
        a, b = inputs
        (batch, m, k), n, dtype = a.shape, b.shape[2], dtype_name(a.dtype, "a")
        if 0 in (batch, m, n, k):
            return None
        return Problem(BatchedKey(n, k, dtype, batch, _is_transposed(a), _is_transposed(b)), m)

    def traced(self, inputs: Tensors, form: None, instance: str | None, kbatch: int) -> Sequence[Tensor]:
        return [_op(*inputs, instance, kbatch)]


def _is_transposed(stack: Tensor) -> bool:
    _, row_stride, value_stride = stack.stride()
    return row_stride == 1 and value_stride != 1


def _run(a: Tensor, b: Tensor, instance: str | None, kbatch: int) -> Tensor:
    return batched_gemm(a, b, config=custom_ops.config_of(instance, kbatch))


BATCHED = Batched()
_op = custom_ops.define("batched_gemm", _run, lambda a, b, *rest: a.new_empty(*a.shape[:2], b.shape[2]))
