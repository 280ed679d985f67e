"""Random int4x4 problems, and what `gemmtune bench` compares `int4x4_gemm` with."""

import functools
from collections.abc import Mapping

import torch
import torch.nn.functional as F

from gemmtune.kernels.core.buckets import MAX_M
from gemmtune.kernels.core.keys.int4x4 import Int4x4Key
from gemmtune.kernels.families.strides import ALIGNMENT
from gemmtune.kernels.ops.int4x4.gemm import INT4X4, int4x4_gemm
from gemmtune.kernels.ops.int4x4.nibbles import pack_int4x4
from gemmtune.tuner.measure.peer import Peer, Variants, close_to, floor
from gemmtune.tuner.measure.reference import GuardedOutput, ReferenceRows, product
from gemmtune.tuner.measure.workload import REFERENCE_ROWS, Case, Workload


class Int4x4Workload(Workload):
    """Always exact."""

    def __init__(self, key: Int4x4Key, device: torch.device, exact: bool) -> None:
        a, b = _values(2 * REFERENCE_ROWS, key.k, device), _values(key.n, key.k, device)
        products = product(a, b[None])
        self.key, self.weights = key, _padded(b)
        self._reference = ReferenceRows(_padded(a), key.k // 2, products, torch.full_like(products, 0.5), torch.int32)

    def case(self, m: int) -> Case:
        buffer, width = GuardedOutput(self._reference, m), self._reference.width
        return self.case_of(m, [buffer], INT4X4, None, lambda b, turn: (buffer.x, b[:, :width]), (buffer.out,))


workload = Int4x4Workload


def peers(key: Int4x4Key, device: torch.device) -> Mapping[str, Peer]:
    values = _values(key.n, key.k, device)
    packed, activations = _padded(values), functools.cache(lambda m: _values(m, key.k, device))
    packed_activations = functools.lru_cache(maxsize=2)(lambda m: pack_int4x4(activations(m)))

    def ours() -> Variants:
        b = packed.clone()[:, : key.k // 2]
        return [lambda m, turn: functools.partial(int4x4_gemm, packed_activations(m), b)]

    def widened() -> Variants:
        b = values.clone().T
        return [lambda m, turn: functools.partial(torch._int_mm, activations(m), b)]

    check = close_to(lambda m: product(activations(m), values), tolerance=1e-6)
    found = {"gemmtune": Peer(ours, packed.nbytes, check), "floor": floor(key, packed)}
    if key.n % 8 == key.k % 8 == 0:
        found["torch"] = Peer(widened, values.nbytes, check, range(17, MAX_M + 1))  # It takes no fewer rows.
    return found


def _values(rows: int, k: int, device: torch.device) -> torch.Tensor:
    return torch.randint(-8, 8, (rows, k), dtype=torch.int8, device=device)


def _padded(values: torch.Tensor) -> torch.Tensor:
    """Packed, with rows filled to 16 bytes with sevens, which a kernel that read past K would add."""
    return pack_int4x4(F.pad(values, (0, -values.shape[1] % (2 * ALIGNMENT)), value=7))
