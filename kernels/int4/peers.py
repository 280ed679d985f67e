"""What `gemmtune bench` compares `int4_gemm` with."""

import functools
import importlib.util
import json
from collections.abc import Callable, Mapping

import torch

from gemmtune.kernels.cuda.floor import read_only
from gemmtune.kernels.int4.gemm import int4_gemm
from gemmtune.kernels.int4.key import PER_CHANNEL, Int4Key
from gemmtune.kernels.int4.packing import Int4Weight
from gemmtune.kernels.int4.workload import random_weights
from gemmtune.kernels.operation import Peer

Variants = list[Callable[[int], Callable[[], object]]]


def peers(key: Int4Key, where: torch.device) -> Mapping[str, Peer]:
    """gemmtune itself first, then each peer that is installed and supports the format."""
    packed, values = random_weights(key, where)
    dense = values.to(packed.dtype)

    @functools.lru_cache(maxsize=2)
    def activations(m: int, dtype: torch.dtype = packed.dtype) -> torch.Tensor:
        return torch.randn(m, key.k, device=where).to(dtype)

    def ours() -> Variants:
        w = Int4Weight(packed.data.clone(), key.n, key.k, packed.dtype, key.group_size, key.zero_points)
        return [lambda m: functools.partial(int4_gemm, activations(m), w)]

    def floor() -> Variants:
        data = packed.data.clone()
        return [lambda m: functools.partial(read_only, data)]

    def blas() -> Variants:
        w = dense.clone().T
        return [lambda m: functools.partial(torch.mm, activations(m), w)]

    def torch_int4() -> Variants:
        """torch's kernel takes only bf16, and always has zero points."""
        codes = torch.randint(256, (key.n, key.k // 2), device=where, dtype=torch.uint8)
        w = torch._convert_weight_to_int4pack(codes, 8)
        scales = torch.rand(key.k // key.group_size, key.n, 2, device=where).div(100).bfloat16()
        multiply = torch._weight_int4pack_mm
        return [lambda m: functools.partial(multiply, activations(m, torch.bfloat16), w, key.group_size, scales)]

    def humming() -> Variants:
        from humming.layer import HummingLayer
        from humming.tune import get_heuristics_config

        weight_format = {"dtype": "int4", "group_size": max(key.group_size, 0), "has_zero_point": key.zero_points}
        layer = HummingLayer(key.n, key.k, weight_format, torch_dtype=packed.dtype).to(where)
        layer.load_from_unquantized(dense)
        layer.transform()

        def tuned(m: int, **changes: bool) -> Callable[[], object]:
            # Left to itself, Humming picks the same config, but first compiles those of every other M too.
            (default,) = (each for low, high, each in get_heuristics_config(layer.humming_config) if low < m <= high)
            return functools.partial(layer, activations(m), tuning_config=json.dumps(default | changes))

        return [tuned, functools.partial(tuned, evict_weights_first=True)]

    size, on_gpu = key.weight_bytes(), where.type == "cuda"
    found = {"gemmtune": Peer(ours, size), "floor": Peer(floor, size)}
    found["cublas" if on_gpu else "dense"] = Peer(blas, dense.nbytes)
    if on_gpu and key.n % 64 == key.k % 128 == 0:
        if key.group_size != PER_CHANNEL:
            found["torch"] = Peer(torch_int4, size, largest_m=128)  # Its time grows with M from 8 on.
        if importlib.util.find_spec("humming"):
            found["humming"] = Peer(humming, size)
    return found
