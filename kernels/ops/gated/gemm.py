"""The first GEMM of a dense MLP, with its activation.

It has no keys of its own. Only the epilogue differs from the plain GEMM of the same weights, whose rows so serve it.
"""

from collections.abc import Sequence

from torch import Tensor

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.keys.dense import DenseKey
from gemmtune.kernels.core.problem import Config
from gemmtune.kernels.dispatch import custom_ops
from gemmtune.kernels.dispatch.call import Output, Tensors, call
from gemmtune.kernels.formats.packed.weight import packed_key
from gemmtune.kernels.ops.dense.gemm import Dense
from gemmtune.kernels.ops.gated import kernels


def gated_gemm(x: Tensor, data: Tensor, key: DenseKey, config: Config | None = None) -> Tensor:
    """silu(gate) * up, for packed weights whose rows are a gate's and an up's in turn: [..., K] -> [..., N / 2]."""
    return call(GATED, (x, data, None), key, config)[0]


class Gated(Dense):
    instances = staticmethod(kernels.instances)

    def outputs(self, inputs: Tensors, key: DenseKey) -> Sequence[Output]:
        if key.n % 2 or key.activations:
            raise InputError(f"a gated GEMM needs an even N and 16-bit activations, unlike {key}")
        (plain,) = super().outputs(inputs, key)
        return [plain._replace(shape=(*plain.shape[:-1], key.n // 2))]

    def traced(self, inputs: Tensors, key: DenseKey, instance: str | None, kbatch: int) -> Sequence[Tensor]:
        return [_op(*inputs[:2], key.n, key.op, key.group_size, key.zero_points, instance, kbatch)]


def _run(
    x: Tensor, data: Tensor, n: int, format: str, group_size: int, zero_points: bool, instance: str | None, kbatch: int
) -> Tensor:
    key = packed_key(format, n, x.shape[-1], x.dtype, group_size, zero_points)
    return gated_gemm(x, data, key, custom_ops.config_of(instance, kbatch))


GATED = Gated()
_op = custom_ops.define("gated_gemm", _run, lambda x, data, n, *rest: x.new_empty(*x.shape[:-1], n // 2))
