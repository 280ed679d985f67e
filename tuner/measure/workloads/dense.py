"""Random problems with packed weights, and the peers of the dense operation."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace

import torch

from gemmtune.kernels.core.keys.dense import DenseKey
from gemmtune.kernels.formats.packed.weight import PackedWeight
from gemmtune.kernels.ops.dense.gemm import DENSE, dense_gemm
from gemmtune.tuner.measure.peer import Linear, Peer, Variants, activations, close_to, floor, tolerance_of
from gemmtune.tuner.measure.peers import humming, machete, marlin, torch_int4
from gemmtune.tuner.measure.quantized import Quantized
from gemmtune.tuner.measure.reference import GuardedOutput, ReferenceRows
from gemmtune.tuner.measure.workload import REFERENCE_ROWS, Case, Workload


def random_weights(key: DenseKey, device: torch.device, exact: bool = False) -> tuple[PackedWeight, torch.Tensor]:
    """Packed weights, and their values in float32 worked out without the packing."""
    weight = Quantized.random(key, device, exact)
    return weight.packed(), weight.values()


class DenseWorkload(Workload):
    key: DenseKey

    def __init__(self, key: DenseKey, device: torch.device, exact: bool) -> None:
        packed, values = random_weights(key, device, exact)
        self.key, self.weights = key, packed.data
        self._reference = ReferenceRows.of_floats(
            [values[None]], (REFERENCE_ROWS, key.k), packed.dtype, device, exact, key.activations
        )

    def case(self, m: int) -> Case:
        buffer = GuardedOutput(self._reference, m)
        return self.case_of(
            m, [buffer], DENSE, self.key, lambda weights, turn: (buffer.x, weights, None), (buffer.out,)
        )


workload = DenseWorkload


def peers(key: DenseKey, device: torch.device) -> Mapping[str, Peer]:
    """All multiply the same codes and scales."""
    weight = Quantized.random(key, device)
    packed, values, size, on_gpu = weight.packed(), weight.values(), key.weight_bytes(), device.type == "cuda"

    def x(m: int, dtype: torch.dtype = packed.dtype) -> torch.Tensor:
        return activations(m, key.k, dtype, device)

    check = close_to(lambda m: x(m, torch.float32) @ values.T, tolerance_of(key))

    def peer(build: Callable[[], Linear], size: int = size, dtype: torch.dtype = packed.dtype) -> Peer:
        def copy() -> Variants:
            linear = build()
            return [lambda m, turn: functools.partial(linear, x(m, dtype))]

        return Peer(copy, size, check)

    def blas(dtype: torch.dtype) -> Peer:
        size = values.numel() * dtype.itemsize
        return peer(lambda: functools.partial(torch.mm, mat2=values.to(dtype, copy=True).T), size, dtype)

    found = {
        "gemmtune": peer(lambda: functools.partial(dense_gemm, w=replace(packed, data=packed.data.clone()))),
        "floor": floor(key, packed.data),
        "cublas" if on_gpu else "dense": blas(packed.dtype),
    }
    if not on_gpu:  # Few CPUs multiply 16 bits as fast.
        found["fp32"] = blas(torch.float32)
    if torch_int4.supports(key):
        found["torch"] = replace(peer(lambda: torch_int4.linear(weight), dtype=torch.bfloat16), ms=torch_int4.MS)
    if humming.supports(key, device):
        layer = functools.partial(humming.Layer, [weight], "dense", key.batch_invariant)
        found["humming"] = Peer(lambda: layer().variants(lambda m, turn: {"inputs": x(m)}), size, check)
    if marlin.supports(key, device):
        found["marlin"] = peer(lambda: marlin.linear(weight))
    if machete.supports(key, device):
        found["machete"] = peer(lambda: machete.linear(weight))
    return found
