"""`int4x4_gemm`."""

import functools

import torch

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.keys.int4x4 import Int4x4Key
from gemmtune.kernels.core.problem import Config
from gemmtune.kernels.dispatch import dispatcher
from gemmtune.kernels.formats import tensors
from gemmtune.kernels.formats.tensors import checked

_key = functools.lru_cache(maxsize=4096)(Int4x4Key)


def int4x4_gemm(
    a: torch.Tensor, b: torch.Tensor, *, out: torch.Tensor | None = None, config: Config | None = None
) -> torch.Tensor:
    """a @ b.T, exact in int32, for a [..., K / 2] and b [N, K / 2] as `pack_int4x4` returns them.

    The result goes into `out`, if given. `config` overrides the tables.
    """
    tensors.require_tensor(a, "a")
    tensors.require_tensor(b, "b")
    if (a.dtype, b.dtype, b.dim()) != (torch.uint8, torch.uint8, 2):
        raise InputError(
            f"a and the matrix b must be uint8 from pack_int4x4, not {a.dtype} and {b.dtype} {list(b.shape)}"
        )
    checked(a, "a", (*a.shape[:-1], b.shape[1]), a)
    checked(b, "b", b.shape, a)
    if out is not None:
        checked(out, "out", (*a.shape[:-1], b.shape[0]), a, torch.int32)
    result = _op(a, b, *tensors.config_to_op(config)) if tensors.is_traced(a) else _multiply(a, b, out, config)
    return tensors.deliver(result, out)


def _multiply(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor | None, config: Config | None) -> torch.Tensor:
    (n, width), m = b.shape, a.shape[:-1].numel()
    key = _key(n, 2 * width)
    if out is None or not tensors.is_writable_in_place(out, a, b):
        out = a.new_empty(*a.shape[:-1], n, dtype=torch.int32)
    if m:
        launch = dispatcher.current.launch_for(key, m, a.device, config)
        launch(tensors.aligned(a.reshape(m, width)), tensors.aligned(b), out.view(m, n))
    return out


@torch.library.custom_op("gemmtune::int4x4_gemm", mutates_args=())
def _op(a: torch.Tensor, b: torch.Tensor, instance: str | None, kbatch: int) -> torch.Tensor:
    return _multiply(a, b, None, tensors.config_from_op(instance, kbatch))


_op.register_fake(lambda a, b, *rest: a.new_empty(*a.shape[:-1], b.shape[0], dtype=torch.int32))
