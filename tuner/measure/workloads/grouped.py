"""Random grouped problems, and the peers of `grouped_gemm`."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import torch
import torch.nn.functional as F

from gemmtune.kernels.core.keys.grouped import GroupedKey
from gemmtune.kernels.dispatch.call import Tensors
from gemmtune.kernels.formats.packed.weight import PackedWeight
from gemmtune.kernels.formats.tensors import TORCH_DTYPES
from gemmtune.kernels.ops.dense.gemm import dense_gemm
from gemmtune.kernels.ops.grouped.gemm import GROUPED, Weights, grouped_gemm
from gemmtune.tuner.measure.peer import Check, Peer, Variants, activations, close_to, floor, tolerance_of
from gemmtune.tuner.measure.peers import humming
from gemmtune.tuner.measure.quantized import Quantized
from gemmtune.tuner.measure.reference import GuardedOutput, ReferenceRows
from gemmtune.tuner.measure.workload import FEW_REFERENCE_ROWS, Case, Workload, plain_weights
from gemmtune.tuner.measure.workloads.dense import random_weights

TURNS = 128


class GroupedWorkload(Workload):
    """All the products' weights lie in one buffer, as bytes."""

    key: GroupedKey

    def __init__(self, key: GroupedKey, device: torch.device, exact: bool, quantized: str = "") -> None:
        self.key, self.dtype = key, TORCH_DTYPES[key.dtype]
        self._sizes = [
            n * _padded(k) * 2 if key.bits == 16 else key.dense((n, k)).weight_bytes() for n, k in key.shapes
        ]
        self.weights = torch.empty(sum(self._sizes), dtype=torch.uint8, device=device)
        values = self._fill(exact)  # One product's at a time, since they are eight times the size.
        stacks = (([each], each.shape[2]) for each in values) if key.groups else [(values, key.k)]
        self._references = [
            ReferenceRows.of_floats(stack, (FEW_REFERENCE_ROWS, k), self.dtype, device, exact, quantized)
            for stack, k in stacks
        ]

    def case(self, m: int) -> Case:
        return self._listed_case(m) if self.key.groups else self._stacked_case(m)

    def listed(self, weights: torch.Tensor) -> list[Weights]:
        parts = zip(weights.split(self._sizes), self.key.shapes, strict=True)
        return [self._view(part, *shape) for part, shape in parts]

    def stacked(self, weights: torch.Tensor) -> Weights:
        return self._view(weights.view(self.key.experts, -1), self.key.n, self.key.k)

    def counts(self, m: int) -> torch.Tensor:
        """[turn, expert]. Each turn starts at the expert after the last one's busy experts."""
        counts, busy = torch.tensor(self.key.row_counts(m), dtype=torch.int32), self.key.products(m)
        return torch.stack([counts.roll(turn * busy) for turn in range(TURNS)]).to(self.weights.device)

    def _listed_case(self, m: int) -> Case:
        buffers = list(map(GuardedOutput, self._references, self.key.row_counts(m)))

        def inputs(weights: torch.Tensor, turn: int) -> Tensors:
            groups = ((own.x, w.data, None, None) for own, w in zip(buffers, self.listed(weights), strict=True))
            return *itertools.chain(*groups), None

        keys = tuple(self.key.dense(shape) if self.key.format else None for shape in self.key.shapes)
        return self.case_of(m, buffers, GROUPED, keys, inputs, tuple(each.out for each in buffers))

    def _stacked_case(self, m: int) -> Case:
        counts, key = self.counts(m), self.key.dense() if self.key.format else None
        buffer = GuardedOutput(self._references[0], m, torch.repeat_interleave(counts[0].long()))

        def inputs(weights: torch.Tensor, turn: int) -> Tensors:
            return buffer.x, self.stacked(weights).data, None, None, counts[turn]

        return self.case_of(m, [buffer], GROUPED, (key,), inputs, (buffer.out,))

    def _fill(self, exact: bool) -> Iterator[torch.Tensor]:
        """Makes each product's weights, and yields their values."""
        for w in self.listed(self.weights):
            if isinstance(w, PackedWeight):
                packed, values = random_weights(w.key, w.device, exact)
                w.data.copy_(packed.data)
            else:
                values = w.copy_(plain_weights(w.shape, w.dtype, w.device, exact, w.shape[1]))
            yield values[None]

    def _view(self, data: torch.Tensor, n: int, k: int) -> Weights:
        if self.key.bits == 16:
            return data.view(self.dtype).view(*data.shape[:-1], n, -1)[..., :k]
        key = self.key.dense((n, k))
        return PackedWeight.of(data.unflatten(-1, key.packed_shape), key)


workload = GroupedWorkload


def _padded(k: int) -> int:
    return k + -k % 8


def peers(key: GroupedKey, device: torch.device) -> Mapping[str, Peer]:
    own = GroupedWorkload(key, device, exact=False)
    counts = functools.lru_cache(maxsize=2)(own.counts)

    def x(m: int) -> torch.Tensor:
        return activations(m, key.k, own.dtype, device)

    def split(m: int, turn: int) -> list[torch.Tensor]:
        parts = x(m).split(counts(m)[0 if key.groups else turn].tolist())
        return [x[:, :k].contiguous() for x, (_, k) in zip(parts, key.shapes, strict=True)]

    def ours() -> Variants:
        weights = own.weights.clone()
        if key.groups:
            return [lambda m, turn: functools.partial(grouped_gemm, split(m, turn), own.listed(weights))]
        w = own.stacked(weights)
        return [lambda m, turn: functools.partial(grouped_gemm, x(m), w, counts(m)[turn])]

    def loop() -> Variants:
        """It is told the counts, which in a real model would cost it a wait for the device."""
        ws = own.listed(own.weights.clone())
        return [lambda m, turn: _single_calls(split(m, turn), ws)]

    def checker(values: Callable[[int], torch.Tensor]) -> Check:
        """`values` are those of one product's weights."""

        def expected(m: int) -> torch.Tensor:
            return _joined([x.float() @ values(at).T for at, x in enumerate(split(m, 0)) if len(x)])

        close = close_to(expected, tolerance_of(key))
        return lambda m, result: close(m, _joined(result))

    def inputs(m: int, turn: int) -> dict[str, torch.Tensor]:
        return {"inputs": x(m), "expert_layout": F.pad(counts(m)[turn].cumsum(0), (1, 0))}

    size, ws = own.weights.nbytes, own.listed(own.weights)
    check = checker(lambda at: w.dequantize(torch.float32) if isinstance(w := ws[at], PackedWeight) else w.float())
    found = {"gemmtune": Peer(ours, size, check), "floor": floor(key, own.weights), "loop": Peer(loop, size, check)}
    if key.format and not key.groups and humming.supports(key.dense(), device):
        stack = [Quantized.random(key.dense(), device) for _ in range(key.experts)]
        check = checker(lambda at: stack[at].values())
        layer = functools.partial(humming.Layer, stack, "grouped_contiguous", key.batch_invariant)
        found["humming"] = Peer(lambda: layer().variants(inputs), size, check)
    return found


def _joined(results: Iterable[torch.Tensor] | torch.Tensor) -> torch.Tensor:
    return results.flatten() if isinstance(results, torch.Tensor) else torch.cat([each.flatten() for each in results])


def _single_calls(xs: Sequence[torch.Tensor], ws: Sequence[Weights]) -> Callable[[], object]:
    busy = [(x, w) for x, w in zip(xs, ws, strict=True) if len(x)]
    return lambda: [dense_gemm(x, w) if isinstance(w, PackedWeight) else F.linear(x, w) for x, w in busy]
