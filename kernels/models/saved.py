"""What a saved layer says about its packed bytes. It is a tensor, since safetensors keeps nothing else."""

import torch

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.formats.int4.packing import Int4Weight
from gemmtune.kernels.formats.packed.layout import LAYOUT_VERSION

_DTYPES = (torch.float16, torch.bfloat16)  # Files hold a position in this tuple.


def layout_of(w: Int4Weight) -> torch.Tensor:
    fields = [LAYOUT_VERSION, w.n, w.k, _DTYPES.index(w.dtype), w.group_size, w.zero_points]
    return torch.tensor(fields, dtype=torch.int32, device="cpu")


def restore(packed: torch.Tensor | None, layout: torch.Tensor | None) -> Int4Weight:
    if packed is None or layout is None or layout.dim() != 1 or layout.is_floating_point() or not len(layout):
        raise InputError("a saved Int4Linear needs both `packed` and `layout`, as its state_dict gave them")
    version, *fields = layout.tolist()
    if version != LAYOUT_VERSION:
        raise InputError(f"the weights are in packed layout {version}, not {LAYOUT_VERSION}; upgrade gemmtune")
    if len(fields) != 5 or fields[2] not in range(len(_DTYPES)):
        raise InputError(f"the layout {layout.tolist()} is damaged; pack the weights again from the original model")
    n, k, dtype, group_size, zero_points = fields
    return Int4Weight(packed, n, k, _DTYPES[dtype], group_size, bool(zero_points))


def check_order(order: torch.Tensor | None, k: int) -> None:
    """On a GPU, an index out of range would end the process's use of the device."""
    if order is None:
        return
    if order.dtype != torch.int64 or not torch.equal(order.sort().values, torch.arange(k, device=order.device)):
        raise InputError(f"`order` must hold each of the {k} inputs once, as int64; pack the weights again")
