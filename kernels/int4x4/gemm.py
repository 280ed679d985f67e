"""`int4x4_gemm`."""

import functools

import torch

from gemmtune.kernels import dispatch, tensors
from gemmtune.kernels.errors import InputError
from gemmtune.kernels.int4x4.key import Int4x4Key
from gemmtune.kernels.problem import Config
from gemmtune.kernels.tensors import checked

_key = functools.lru_cache(maxsize=4096)(Int4x4Key)


def int4x4_gemm(
    a: torch.Tensor, b: torch.Tensor, *, out: torch.Tensor | None = None, config: Config | None = None
) -> torch.Tensor:
    """a @ b.T, exact in int32, for a [..., K / 2] and b [N, K / 2] as `pack_int4x4` returns them.

    The result goes into `out`, if given. `config` overrides the tables.
    """
    if (a.dtype, b.dtype, b.dim()) != (torch.uint8, torch.uint8, 2):
        raise InputError(
            f"a and the matrix b must be uint8 from pack_int4x4, not {a.dtype} and {b.dtype} {list(b.shape)}"
        )
    (n, width), shape = b.shape, (*a.shape[:-1], b.shape[0])
    checked(a, "a", (*a.shape[:-1], width), b.dtype, b.device)
    if out is not None:
        checked(out, "out", shape, torch.int32, a.device)
    if tensors.is_traced(a):
        result: torch.Tensor = _op(a, b, *tensors.config_to_op(config))
    else:
        key, m = _key(n, 2 * width), a.shape[:-1].numel()
        is_usable = out is not None and tensors.is_writable_in_place(out, a, b)
        result = out if out is not None and is_usable else a.new_empty(shape, dtype=torch.int32)
        if m:
            launch = dispatch.current.launch_for(key, m, a.device, config)
            launch(tensors.aligned(a.reshape(m, width)), tensors.aligned(b), result.view(m, n))
    return result if out is None or out is result else out.copy_(result)


@torch.library.custom_op("gemmtune::int4x4_gemm", mutates_args=())
def _op(a: torch.Tensor, b: torch.Tensor, instance: str | None, kbatch: int) -> torch.Tensor:
    return int4x4_gemm(a, b, config=tensors.config_from_op(instance, kbatch))


_op.register_fake(lambda a, b, *rest: a.new_empty(*a.shape[:-1], b.shape[0], dtype=torch.int32))
