"""What `gemmtune bench` compares `int4_gemm` and `int8_gemm` with."""

import functools
from collections.abc import Mapping
from dataclasses import replace

import torch

from gemmtune.kernels.core.keys.dense import PER_CHANNEL, DenseKey
from gemmtune.kernels.ops.operation import Peer, Variants, floor
from gemmtune.kernels.ops.packed import humming
from gemmtune.kernels.ops.packed.workload import GEMMS, random_weights


def peers(key: DenseKey, device: torch.device) -> Mapping[str, Peer]:
    packed, values = random_weights(key, device)
    dense = values.to(packed.dtype)

    @functools.lru_cache(maxsize=2)
    def activations(m: int, dtype: torch.dtype = packed.dtype) -> torch.Tensor:
        return torch.randn(m, key.k, device=device).to(dtype)

    def ours() -> Variants:
        w = replace(packed, data=packed.data.clone())
        return [lambda m, turn: functools.partial(GEMMS[key.bits], activations(m), w)]

    def blas() -> Variants:
        w = dense.clone().T
        return [lambda m, turn: functools.partial(torch.mm, activations(m), w)]

    def torch_int4() -> Variants:
        """torch's kernel takes only bf16, and always has zero points."""
        codes = torch.randint(256, (key.n, key.k // 2), device=device, dtype=torch.uint8)
        w = torch._convert_weight_to_int4pack(codes, 8)
        scales = torch.rand(key.k // key.group_size, key.n, 2, device=device).div(100).bfloat16()
        multiply = torch._weight_int4pack_mm
        return [lambda m, turn: functools.partial(multiply, activations(m, torch.bfloat16), w, key.group_size, scales)]

    size, on_gpu = key.weight_bytes(), device.type == "cuda"
    found = {"gemmtune": Peer(ours, size), "floor": floor(key, packed.data)}
    found["cublas" if on_gpu else "dense"] = Peer(blas, dense.nbytes)
    if on_gpu and key.bits == 4 and key.n % 64 == key.k % 128 == 0 and key.group_size != PER_CHANNEL:
        found["torch"] = Peer(torch_int4, size, range(1, 129))  # Its time grows with M from 8 on.
    if humming.supports(key, device):
        found["humming"] = Peer(lambda: humming.variants(key, dense, lambda m, turn: {"inputs": activations(m)}), size)
    return found
