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
_ACTIVATIONS = (None, "fp8")


def layout_of(w: PackedWeight, activations: str | None = None) -> torch.Tensor:
    fields = [LAYOUT_VERSION, w.n, w.k, _DTYPES.index(w.dtype), w.group_size, w.zero_points]
    later = [_FORMATS.index((w.format, type(w))), _ACTIVATIONS.index(activations)]
    while later and not later[-1]:  # Defaults are left out, so that the first release reads an int4 layer.
        later.pop()
    return torch.tensor(fields + later, dtype=torch.int32, device="cpu")


def restore(packed: torch.Tensor | None, layout: torch.Tensor | None) -> PackedWeight:
    if packed is None or layout is None or layout.dim() != 1 or layout.is_floating_point() or not len(layout):
        raise InputError("a saved layer needs both `packed` and `layout`, as its state_dict gave them")
    version, *fields = layout.tolist()
    if version != LAYOUT_VERSION:
        raise InputError(f"the weights are in packed layout {version}, not {LAYOUT_VERSION}; upgrade gemmtune")
    if len(fields) in (5, 6):
        fields += [0] * (7 - len(fields))
    choices = {2: _DTYPES, 5: _FORMATS, 6: _ACTIVATIONS}
    if len(fields) != 7 or any(fields[at] not in range(len(each)) for at, each in choices.items()):
        raise InputError(f"the layout {layout.tolist()} is damaged; pack the weights again from the original model")
    n, k, dtype, group_size, zero_points, position, _ = fields
    format, kind = _FORMATS[position]
    return kind(packed, n, k, _DTYPES[dtype], group_size, bool(zero_points), format)


def activations_in(layout: torch.Tensor) -> str | None:
    """Of a layout that `restore` has taken."""
    return _ACTIVATIONS[int(layout[7])] if len(layout) > 7 else None


def check_order(order: torch.Tensor | None, w: PackedWeight) -> None:
    """On a GPU, an index out of range would end the process's use of the device."""
    if order is None:
        return
    inputs = torch.arange(w.k, device=order.device).expand(*w.shape[:-2], -1)
    if order.dtype != torch.int64 or not torch.equal(order.sort().values, inputs):
        raise InputError(f"`order` must hold each of the {w.k} inputs once, as int64; pack the weights again")
