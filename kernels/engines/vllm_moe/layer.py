"""A random layer of experts in vLLM's layouts, and what it should compute."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from gemmtune.kernels.core.keys import routing
from gemmtune.kernels.core.keys.dense import PER_CHANNEL
from gemmtune.kernels.core.keys.vllm_moe import VllmMoeKey
from gemmtune.kernels.formats.tensors import TORCH_DTYPES

FP8 = torch.float8_e4m3fnuz if torch.version.hip else torch.float8_e4m3fn
FP8_BLOCK, INT4_ZERO, INT4_SPREAD = 128, 8, 4.6


class Layer(NamedTuple):
    x: Tensor  # [M, K]
    w1: Tensor  # [E, 2N, K], gate first; for int4, two values of K to a byte, the even one low
    w2: Tensor  # [E, K, N]
    topk_weights: Tensor
    topk_ids: Tensor
    w1_scale: Tensor | None = None
    w2_scale: Tensor | None = None


def random_layer(key: VllmMoeKey, m: int, device: torch.device) -> Layer:
    (w1, w1_scale), (w2, w2_scale) = _weights(key, device)
    x = torch.randn(m, key.k, device=device)
    if key.weights == "fp8":  # vLLM then quantises x exactly, which leaves the check less rounding to allow for.
        top = torch.finfo(FP8).max
        x = (
            x.mul_(128)
            .clamp_(-top, top)
            .to(FP8)
            .float()
            .index_fill_(1, torch.arange(0, key.k, FP8_BLOCK, device=device), top)
            / 128
        )
    picks = torch.tensor(routing.skewed(key.experts, key.top_k), dtype=torch.int32, device=device)
    topk_ids = picks[torch.arange(m, device=device) % len(picks)]
    topk_weights = torch.rand(m, key.top_k, device=device).softmax(1)
    return Layer(x.to(TORCH_DTYPES[key.dtype]), w1, w2, topk_weights, topk_ids, w1_scale, w2_scale)


def sizes(*arguments: Tensor | None) -> tuple[int, int, int, torch.dtype, int, int, str, int]:
    """M and the key's fields."""
    x, w1, _, _, topk_ids, scale, _ = Layer(*arguments)  # type: ignore[arg-type]
    weights = "" if scale is None else "int4" if w1.dtype is torch.uint8 else "fp8"
    group_size = x.shape[1] // scale.shape[2] if scale is not None and scale.ndim == 3 else PER_CHANNEL
    return x.shape[0], w1.shape[1] // 2, x.shape[1], x.dtype, w1.shape[0], topk_ids.shape[1], weights, group_size


def reference(*arguments: Tensor | None) -> Tensor:
    layer = Layer(*arguments)  # type: ignore[arg-type]
    result = torch.zeros_like(layer.x, dtype=torch.float32)
    for expert in layer.topk_ids.unique().tolist():
        tokens, slots = torch.where(layer.topk_ids == expert)
        gate, up = (layer.x[tokens].float() @ _values(layer.w1, layer.w1_scale, expert).T).chunk(2, 1)
        down = (torch.nn.functional.silu(gate) * up) @ _values(layer.w2, layer.w2_scale, expert).T
        result[tokens] += down * layer.topk_weights[tokens, slots, None]
    return result


@functools.lru_cache(maxsize=1)
def _weights(key: VllmMoeKey, device: torch.device) -> list[tuple[Tensor, Tensor | None]]:
    return [_matrices(key, n, k, device) for n, k in ((2 * key.n, key.k), (key.k, key.n))]


def _matrices(key: VllmMoeKey, n: int, k: int, device: torch.device) -> tuple[Tensor, Tensor | None]:
    """Scaled to keep values near 1."""
    dtype, experts, group = TORCH_DTYPES[key.dtype], key.experts, key.group_size
    if key.weights == "int4":
        codes = torch.randint(256, (experts, n, k // 2), dtype=torch.uint8, device=device)
        return codes, (_near_one((experts, n, k // group), device) * k**-0.5 / INT4_SPREAD).to(dtype)
    values = torch.empty(experts, n, k, dtype=dtype, device=device)
    if key.weights == "fp8":
        shape = (experts,) if group == PER_CHANNEL else (experts, n // group, k // group)
        return values.normal_().to(FP8), _near_one(shape, device) * k**-0.5
    return values.normal_(std=k**-0.5), None


def _near_one(shape: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.empty(shape, device=device).uniform_(0.9, 1.1)


def _values(matrices: Tensor, scales: Tensor | None, expert: int) -> Tensor:
    own = matrices[expert]
    values: Tensor = (
        torch.stack([own & 15, own >> 4], 2).flatten(1).float() - INT4_ZERO if own.dtype is torch.uint8 else own.float()
    )
    if scales is None:
        return values
    rows, columns = (scale := torch.atleast_2d(scales[expert])).shape
    blocks = values.view(rows, len(values) // rows, columns, -1)
    return torch.mul(blocks, scale[:, None, :, None]).view(values.shape)
