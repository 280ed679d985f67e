"""Random batched problems, and what `gemmtune bench` compares `batched_gemm` with."""

import functools
from collections.abc import Callable, Mapping

import torch

from gemmtune.kernels.core.keys.batched import BatchedKey
from gemmtune.kernels.families.strides import aligned
from gemmtune.kernels.formats import tensors
from gemmtune.kernels.ops.batched.gemm import BATCHED, batched_gemm
from gemmtune.tuner.measure.peer import Peer, Variants, close_to
from gemmtune.tuner.measure.reference import GuardedOutput, ReferenceRows
from gemmtune.tuner.measure.workload import FEW_REFERENCE_ROWS, Case, Workload, plain_weights


class BatchedWorkload(Workload):
    key: BatchedKey

    def __init__(self, key: BatchedKey, device: torch.device, exact: bool) -> None:
        self.key, dtype = key, tensors.TORCH_DTYPES[key.dtype]
        lines, width = (key.n, key.k) if key.transpose_b else (key.k, key.n)
        self.weights = plain_weights((key.batch, lines, width + -width % 8), dtype, device, exact, key.k)
        self._reference = ReferenceRows.of_floats(
            [self.b(self.weights).mT], (FEW_REFERENCE_ROWS, key.k), dtype, device, exact
        )

    def b(self, weights: torch.Tensor) -> torch.Tensor:
        return weights[..., : self.key.k].mT if self.key.transpose_b else weights[..., : self.key.n]

    def a(self, buffer: GuardedOutput) -> torch.Tensor:
        a = buffer.x.view(self.key.batch, -1, self.key.k)
        return aligned(a.mT).mT if self.key.transpose_a else a

    def buffer(self, m: int) -> GuardedOutput:
        entries = torch.arange(self.key.batch, device=self.weights.device)
        return GuardedOutput(self._reference, self.key.rows(m), entries.repeat_interleave(m))

    def case(self, m: int) -> Case:
        buffer = self.buffer(m)
        a, out = self.a(buffer), buffer.out.view(self.key.batch, m, self.key.n)
        return self.case_of(m, [buffer], BATCHED, None, lambda weights, turn: (a, self.b(weights)), (out,))


workload = BatchedWorkload


def peers(key: BatchedKey, device: torch.device) -> Mapping[str, Peer]:
    workload = BatchedWorkload(key, device, exact=False)
    activations = functools.lru_cache(maxsize=2)(lambda m: workload.a(workload.buffer(m)))
    check = close_to(lambda m: activations(m).float() @ workload.b(workload.weights).float())

    def peer(multiply: Callable[[torch.Tensor, torch.Tensor], object]) -> Peer:
        def copy() -> Variants:
            b = workload.b(workload.weights.clone())
            return [lambda m, turn: functools.partial(multiply, activations(m), b)]

        return Peer(copy, key.weight_bytes(), check)

    return {"gemmtune": peer(batched_gemm), "torch": peer(torch.bmm)}
