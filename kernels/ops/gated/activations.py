"""The activations that an epilogue applies, in torch."""

import torch
import torch.nn.functional as F
from torch import Tensor

OAI_LIMIT, OAI_ALPHA = 7.0, 1.702


def gated(gate_up: Tensor, activation: str, interleaved: bool) -> Tensor:
    """[rows, 2I] -> [rows, I]."""
    # A CPU rounds exp differently in a vector's body and in its tail, which would make a row depend on its place.
    values = gate_up.double() if gate_up.is_cpu else gate_up
    gate, up = (values[..., ::2], values[..., 1::2]) if interleaved else values.chunk(2, -1)
    if activation == "silu":
        return (F.silu(gate) * up).to(gate_up.dtype)
    gate, up = gate.clamp(max=OAI_LIMIT), up.clamp(-OAI_LIMIT, OAI_LIMIT)
    return (gate * torch.sigmoid(OAI_ALPHA * gate) * (up + 1)).to(gate_up.dtype)
