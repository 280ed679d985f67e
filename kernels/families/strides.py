"""Lays inputs out as a kernel needs them. Each function returns its argument if that will do, and else a copy."""

from collections.abc import Callable, Sequence

import torch

from gemmtune.kernels.families.instance import Launch, Operands

ALIGNMENT = 16  # bytes, for TMA and cp.async
Layout = Callable[[torch.Tensor], torch.Tensor]


def aligned(tensor: torch.Tensor) -> torch.Tensor:
    """A matrix, or a stack of them, with rows that are contiguous and start on 16 bytes."""
    width, unit = tensor.shape[-1], ALIGNMENT // tensor.element_size()
    *strides, value_stride = tensor.stride()
    is_on_units = tensor.data_ptr() % ALIGNMENT == 0 and not any(stride % unit for stride in strides)
    if value_stride == 1 and strides[-1] >= width and is_on_units:
        return tensor
    return tensor.new_empty(*tensor.shape[:-1], width + -width % unit)[..., :width].copy_(tensor.detach())


def as_rows(x: torch.Tensor) -> torch.Tensor:
    """[..., K] as aligned rows that lie `row_stride` apart."""
    if x.dim() != 2 and x.is_contiguous() and (x.data_ptr() | x.shape[-1] * x.element_size()) % ALIGNMENT == 0:
        return x
    return aligned(x if x.dim() == 2 else x.detach().reshape(-1, x.shape[-1]))


def row_stride(x: torch.Tensor) -> int:
    return x.stride(0) if x.dim() == 2 else x.shape[-1]


def with_layouts(layouts: Sequence[Layout | None], operands: Operands, bind: Callable[[Operands], Launch]) -> Launch:
    """Binds a kernel that needs these layouts of its first operands. Only the copies that these need are ever made."""
    arranged, copies = list(operands), []
    for position, (layout, operand) in enumerate(zip(layouts, operands, strict=False)):
        if layout and operand is not None and (own := layout(operand)) is not operand:
            arranged[position] = own
            copies.append((position, layout))
    launch = bind(arranged)

    def launch_on_copies(*given: torch.Tensor) -> None:
        own = list(given)
        for position, layout in copies:
            own[position] = layout(own[position])
        launch(*own)

    return launch_on_copies if copies else launch
