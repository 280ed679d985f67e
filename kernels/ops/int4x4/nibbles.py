"""Two signed values to a byte, in two's complement, the first in the low nibble."""

import torch
import torch.nn.functional as F

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.formats.tensors import holds_integers, require_values


def pack_int4x4(values: torch.Tensor) -> torch.Tensor:
    """Integers from -8 to 7, [..., K], as uint8 [..., K / 2]. An odd K gets one more zero."""
    require_values(values, "values")
    if values.dim() == 0 or (values.numel() and not holds_integers(values, -8, 7)):
        raise InputError("values must be [..., K], and hold integers from -8 to 7")
    nibbles = F.pad(values.to(torch.int8), (0, values.shape[-1] % 2)).view(torch.uint8) & 0xF
    return (nibbles[..., ::2] | nibbles[..., 1::2] << 4).contiguous()


def unpack(packed: torch.Tensor) -> torch.Tensor:
    """As int8."""
    signed = packed.view(torch.int8)
    return torch.stack([signed << 4 >> 4, signed >> 4], -1).flatten(-2)
