"""`int4_gemm`, `int8_gemm` and `fp4_gemm`: the weight formats of one operation."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.keys.dense import DenseKey
from gemmtune.kernels.core.problem import Config, Key, Problem
from gemmtune.kernels.dispatch import custom_ops
from gemmtune.kernels.dispatch.call import Operation, Output, Tensors, call
from gemmtune.kernels.dispatch.operands import check
from gemmtune.kernels.formats.fp4.packing import Fp4Weight
from gemmtune.kernels.formats.int4.packing import Int4Weight
from gemmtune.kernels.formats.int8.packing import Int8Weight
from gemmtune.kernels.formats.packed.weight import PackedWeight, check_packed, packed_key
from gemmtune.kernels.formats.tensors import TORCH_DTYPES, require_tensor


def int4_gemm(
    x: Tensor,
    w: Int4Weight,
    bias: Tensor | None = None,
    *,
    out: Tensor | None = None,
    config: Config | None = None,
    activations: str | None = None,
) -> Tensor:
    """x @ w.T + bias, for x [..., K] and packed weights [N, K]. It is for inference, and has no gradient.

    The result goes into `out`, if given. `config` overrides the tables. With `activations="fp8"`, which needs a Hopper
    GPU, each row of x is first rounded to E4M3 under a scale of its own.
    """
    if type(w) is not Int4Weight:
        raise InputError(f"w must come from pack_int4 or quantize_int4, not be a {type(w).__name__}")
    return dense_gemm(x, w, bias, out, config, activations)


def int8_gemm(
    x: Tensor, w: Int8Weight, bias: Tensor | None = None, *, out: Tensor | None = None, config: Config | None = None
) -> Tensor:
    """`int4_gemm` for 8-bit weights."""
    if type(w) is not Int8Weight:
        raise InputError(f"w must come from pack_int8 or quantize_int8, not be a {type(w).__name__}")
    return dense_gemm(x, w, bias, out, config)


def fp4_gemm(
    x: Tensor,
    w: Fp4Weight,
    bias: Tensor | None = None,
    *,
    out: Tensor | None = None,
    config: Config | None = None,
    activations: str | None = None,
) -> Tensor:
    """`int4_gemm` for MXFP4 and NVFP4 weights."""
    if type(w) is not Fp4Weight:
        raise InputError(f"w must come from pack_fp4 or quantize_fp4, not be a {type(w).__name__}")
    return dense_gemm(x, w, bias, out, config, activations)


def dense_gemm(
    x: Tensor,
    w: PackedWeight,
    bias: Tensor | None = None,
    out: Tensor | None = None,
    config: Config | None = None,
    activations: str | None = None,
) -> Tensor:
    """`int4_gemm` for any weight format."""
    key = w.key if activations is None else w.key_for(activations)
    outs, shorthand = () if out is None else (out,), ((w.signature, w.data.get_device(), activations), (x, bias))
    return call(DENSE, (x, w.data, bias), key, config, outs, None, shorthand)[0]


class Dense(Operation[DenseKey]):
    """The inputs are x, the packed bytes and the bias."""

    def outputs(self, inputs: Tensors, key: DenseKey) -> Sequence[Output]:
        x, data, bias = inputs
        require_tensor(x, "x")
        if data.dim() != 3:
            raise InputError("w holds stacked experts; use grouped_gemm")
        if x.dtype != TORCH_DTYPES[key.dtype]:
            raise InputError(f"x is {x.dtype}, but the weights were packed for {TORCH_DTYPES[key.dtype]}")
        if x.device != data.device:
            raise InputError(f"x is on {x.device}, but the weights are on {data.device}")
        if x.dim() == 0 or x.shape[-1] != key.k:
            raise InputError(f"x must have the shape [..., {key.k}] for these weights, not {list(x.shape)}")
        check(bias, "bias", (key.n,), x)
        return [Output("out", (*x.shape[:-1], key.n), x.dtype)]

    def problem(self, inputs: Tensors, key: DenseKey) -> Problem[Key] | None:
        check_packed(inputs[1], key)
        return Problem(key, m) if (m := inputs[0].numel() // key.k) else None

    def traced(self, inputs: Tensors, key: DenseKey, instance: str | None, kbatch: int) -> Sequence[Tensor]:
        return [_op(*inputs, key.n, key.group_size, key.zero_points, instance, kbatch, key.op, key.activations)]


def _define_op(name: str, default_format: str) -> Any:
    def op(
        x: Tensor,
        data: Tensor,
        bias: Tensor | None,
        n: int,
        group_size: int,
        zero_points: bool,
        instance: str | None,
        kbatch: int,
        format: str = default_format,
        activations: str = "",
    ) -> Tensor:
        key = packed_key(format, n, x.shape[-1], x.dtype, group_size, zero_points, activations)
        return call(DENSE, (x, data, bias), key, custom_ops.config_of(instance, kbatch))[0]

    return custom_ops.define(name, op, lambda x, data, bias, n, *rest: x.new_empty(*x.shape[:-1], n))


DENSE = Dense()
_op = _define_op("dense_gemm", "int4")
for _format in ("int4", "int8"):  # Saved graphs name these.
    _define_op(f"{_format}_gemm", _format)
