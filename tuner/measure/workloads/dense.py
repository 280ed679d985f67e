"""Random problems with packed weights, and the peers of `int4_gemm` and `int8_gemm`."""

import functools
from collections.abc import Mapping
from dataclasses import replace

import torch

from gemmtune.kernels.core.keys.dense import PER_CHANNEL, DenseKey
from gemmtune.kernels.formats.packed.layout import pack_tiles, scale_dtype
from gemmtune.kernels.formats.packed.weight import PackedWeight
from gemmtune.kernels.ops.dense.gemm import DENSE, dense_gemm
from gemmtune.tuner.measure import humming
from gemmtune.tuner.measure.peer import Peer, Variants, floor
from gemmtune.tuner.measure.reference import GuardedOutput, ReferenceRows
from gemmtune.tuner.measure.workload import REFERENCE_ROWS, Case, Workload


def random_weights(key: DenseKey, device: torch.device, exact: bool = False) -> tuple[PackedWeight, torch.Tensor]:
    """Packed weights, and their values in float32 worked out without the packing."""
    groups, levels = (key.n, key.row_groups), key.largest_code + 1
    q = torch.randint(levels, (key.n, key.k), device=device, dtype=torch.uint8)
    zeros = torch.randint(levels, groups, device=device, dtype=torch.uint8) if key.zero_points else None
    # Only a power of two leaves an 8-bit code exact in bf16.
    sizes = 2 ** torch.randint(3, groups, device=device) / 4 if exact else torch.rand(groups, device=device) / 6 + 0.03
    scales, values = (sizes / levels).to(scale_dtype(key)), key.format.decode(q).view(*groups, -1)
    if zeros is not None:
        values -= key.format.decode(zeros)[..., None]
    return PackedWeight.of(pack_tiles(q, scales, zeros, key), key), values.mul_(scales.float()[..., None]).flatten(1)


class DenseWorkload(Workload):
    key: DenseKey

    def __init__(self, key: DenseKey, device: torch.device, exact: bool) -> None:
        packed, values = random_weights(key, device, exact)
        self.key, self.weights = key, packed.data
        self._reference = ReferenceRows.of_floats([values[None]], (REFERENCE_ROWS, key.k), packed.dtype, device, exact)

    def case(self, m: int) -> Case:
        buffer = GuardedOutput(self._reference, m)
        return self.case_of(
            m, [buffer], DENSE, self.key, lambda weights, turn: (buffer.x, weights, None), (buffer.out,)
        )


workload = DenseWorkload


def peers(key: DenseKey, device: torch.device) -> Mapping[str, Peer]:
    packed, values = random_weights(key, device)
    dense = values.to(packed.dtype)

    @functools.lru_cache(maxsize=3)
    def activations(m: int, dtype: torch.dtype = packed.dtype) -> torch.Tensor:
        return torch.randn(m, key.k, device=device).to(dtype)

    def ours() -> Variants:
        w = replace(packed, data=packed.data.clone())
        return [lambda m, turn: functools.partial(dense_gemm, activations(m), w)]

    def blas(dtype: torch.dtype = packed.dtype) -> Variants:
        w = dense.to(dtype, copy=True).T
        return [lambda m, turn: functools.partial(torch.mm, activations(m, dtype), w)]

    def torch_int4() -> Variants:
        """torch's kernel takes only bf16, and always has zero points."""
        if on_gpu:
            codes = torch.randint(256, (key.n, key.k // 2), device=device, dtype=torch.uint8)
            w = torch._convert_weight_to_int4pack(codes, 8)
        else:
            w = torch._convert_weight_to_int4pack_for_cpu(torch.randint(16, (key.n, key.k), dtype=torch.int32), 1)
        scales = torch.rand(key.k // key.group_size, key.n, 2, device=device).div(100).bfloat16()
        multiply = torch._weight_int4pack_mm if on_gpu else torch._weight_int4pack_mm_for_cpu
        return [lambda m, turn: functools.partial(multiply, activations(m, torch.bfloat16), w, key.group_size, scales)]

    size, on_gpu = key.weight_bytes(), device.type == "cuda"
    found = {"gemmtune": Peer(ours, size), "floor": floor(key, packed.data)}
    found["cublas" if on_gpu else "dense"] = Peer(blas, dense.nbytes)
    if not on_gpu:  # Few CPUs multiply 16 bits as fast.
        found["fp32"] = Peer(functools.partial(blas, torch.float32), values.nbytes)
    if key.op == "int4" and key.n % 64 == key.k % 128 == 0 and key.group_size != PER_CHANNEL:
        found["torch"] = Peer(torch_int4, size, range(1, 129))  # Its time grows with M from 8 on.
    if humming.supports(key, device):
        found["humming"] = Peer(lambda: humming.variants(key, dense, lambda m, turn: {"inputs": activations(m)}), size)
    return found
