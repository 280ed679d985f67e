"""What a saved layer says about its packed bytes. It is a tensor, since safetensors keeps nothing else."""

import torch

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.formats.fp4.packing import Fp4Weight
from gemmtune.kernels.formats.int4.packing import Int4Weight
from gemmtune.kernels.formats.int8.packing import Int8Weight
from gemmtune.kernels.formats.packed.layout import LAYOUT_VERSION
from gemmtune.kernels.formats.packed.weight import PackedWeight

# Files hold positions in these tuples.
_DTYPES = (torch.float16, torch.bfloat16)
_FORMATS = (("int4", Int4Weight), ("int8", Int8Weight), ("mxfp4", Fp4Weight), ("nvfp4", Fp4Weight))


def layout_of(w: PackedWeight) -> torch.Tensor:
    fields = [LAYOUT_VERSION, w.n, w.k, _DTYPES.index(w.dtype), w.group_size, w.zero_points]
    if position := _FORMATS.index((w.format, type(w))):  # An int4 layer leaves its format out.
        fields.append(position)
    return torch.tensor(fields, dtype=torch.int32, device="cpu")


def restore(packed: torch.Tensor | None, layout: torch.Tensor | None) -> PackedWeight:
    if packed is None or layout is None or layout.dim() != 1 or layout.is_floating_point() or not len(layout):
        raise InputError("a saved layer needs both `packed` and `layout`, as its state_dict gave them")
    version, *fields = layout.tolist()
    if version != LAYOUT_VERSION:
        raise InputError(f"the weights are in packed layout {version}, not {LAYOUT_VERSION}; upgrade gemmtune")
    if len(fields) == 5:
        fields.append(0)
    if len(fields) != 6 or fields[2] not in range(len(_DTYPES)) or fields[5] not in range(len(_FORMATS)):
        raise InputError(f"the layout {layout.tolist()} is damaged; pack the weights again from the original model")
    n, k, dtype, group_size, zero_points, position = fields
    format, kind = _FORMATS[position]
    return kind(packed, n, k, _DTYPES[dtype], group_size, bool(zero_points), format)


def check_order(order: torch.Tensor | None, w: PackedWeight) -> None:
    """On a GPU, an index out of range would end the process's use of the device."""
    if order is None:
        return
    inputs = torch.arange(w.k, device=order.device).expand(*w.shape[:-2], -1)
    if order.dtype != torch.int64 or not torch.equal(order.sort().values, inputs):
        raise InputError(f"`order` must hold each of the {w.k} inputs once, as int64; pack the weights again")
