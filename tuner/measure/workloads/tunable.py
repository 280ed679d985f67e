"""The problems of a `@tunable` kernel."""

import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch.utils._pytree import tree_leaves

from gemmtune.kernels.core.errors import CompileError
from gemmtune.kernels.core.problem import Config, Key, Problem, ceil_div
from gemmtune.kernels.cuda.devices import describe
from gemmtune.kernels.dispatch import catalog, dispatcher
from gemmtune.kernels.dispatch.fallback import fallbacks
from gemmtune.kernels.families.instance import Launch
from gemmtune.kernels.ops.tunable.declaration import Arguments, arguments_of, declaration_of, summary
from gemmtune.kernels.ops.tunable.plans import plan
from gemmtune.tuner.measure import results, timer
from gemmtune.tuner.measure.floor import read_only
from gemmtune.tuner.measure.peer import Peer
from gemmtune.tuner.measure.samples import Sample, duplicate
from gemmtune.tuner.measure.triton_compiles import COMPILES
from gemmtune.tuner.measure.workload import Call, Case, Workload, part

KEPT_SHARE, KEPT_HOST_BYTES = 1 / 8, 1 << 28  # of memory, for the samples of M that a search comes back to


class TunableWorkload(Workload):
    """A kernel has any number of weights, so `weights` is only a token. A call on the token itself is checked, and a
    call on any copy of it is timed, on the next of this workload's own copies.
    """

    def __init__(self, key: Key, device: torch.device, exact: bool) -> None:
        """Only the kernel's author knows inputs with exact results, so `exact` gives just other random ones."""
        self.key, self.weights = key, torch.zeros(16, dtype=torch.uint8, device=device)
        self._declared, self._device = declaration_of(key), device
        self._samples: dict[int, Sample] = {}
        self._copies: tuple[list[torch.Tensor], list[list[torch.Tensor]]] = [], []

    def case(self, m: int) -> Case:
        sample = self._sample(m)
        returned = results.Returned(sample.expected, self._declared.tolerance_of(self.key))

        def direct(config: Config) -> Call:
            COMPILES.wait(sample.problem, config)
            return self._call(sample, self._launch(sample, config), returned)

        def served(serving: dispatcher.Dispatcher) -> Call:
            return self._call(sample, plan(self._declared, sample.arguments, {}, serving), returned)

        return Case([returned], direct, served, self._declared.deterministic)

    def compile_ahead(self, m: int, configs: Sequence[Config]) -> None:
        if self._declared.compile:
            return
        for config in configs:
            if COMPILES.is_wanted(Problem(self.key, m), config):
                sample = self._sample(m)
                call = functools.partial(self._launch(sample, config), *self._with_own_activations(sample))
                COMPILES.start(sample.problem, config, call)

    def baseline(self, m: int) -> Call:
        if not self.key.is_memory_bound(m):
            return super().baseline(m)
        ballast, turns = self._ballast, itertools.count()
        return lambda weights, turn=0: read_only(part(ballast, self.key.read_bytes(m), next(turns)))

    def _launch(self, sample: Sample, config: Config) -> Launch:
        return catalog.instances(self.key)[config.instance].bind(sample.problem, config.kbatch, sample.arguments)

    def _call(self, sample: Sample, launch: Launch, returned: results.Returned) -> Call:
        cold = self._cold(sample)

        def call(weights: torch.Tensor, turn: int = 0) -> object:
            if weights is not self.weights:
                return launch(*next(cold))
            arguments = self._with_own_activations(sample)
            with _blaming_the_config(self._device), torch.no_grad(), results.poisoned_allocations():
                found = launch(*arguments)
            returned.take(arguments_of(found))
            return found

        return call

    def _with_own_activations(self, sample: Sample) -> Arguments:
        """A kernel may write into an argument, which must not help or harm the next config."""
        places = self._weight_places
        return sample.with_leaves([each if at in places else duplicate(each) for at, each in enumerate(sample.leaves)])

    def _cold(self, sample: Sample) -> Iterator[Arguments]:
        places = self._weight_places
        weights, (copied, copies) = [sample.leaves[at] for at in places], self._copies
        if list(map(id, weights)) != list(map(id, copied)):
            self._copies = weights, (copies := [weights])
        read = sum(each.nbytes for each in weights) * self.key.read_bytes(sample.problem.m) // self.key.weight_bytes()
        between = timer.CACHES_BETWEEN_USES * timer.cache_bytes(self._device)
        count = min(timer.MAX_CALLS, 1 + ceil_div(between, max(read, 1))) if self._device.type == "cuda" else 1
        copies += (list(map(duplicate, weights)) for _ in range(count - len(copies)))
        leaves = dict(enumerate(tree_leaves(self._with_own_activations(sample))))
        variants = (leaves | dict(zip(places, copy, strict=True)) for copy in copies[:count])
        return itertools.cycle([sample.with_leaves(list(each.values())) for each in variants])

    @functools.cached_property
    def _weight_places(self) -> list[int]:
        """The weights are the tensors whose shapes do not change with M."""
        m = next(iter(self._samples))
        own, other = self._sample(m).leaves, self._sample(2 * m if m < 64 else m // 2).leaves
        pairs = enumerate(zip(own, other, strict=False))
        return [at for at, (a, b) in pairs if isinstance(a, torch.Tensor) and a.shape == getattr(b, "shape", None)]

    @functools.cached_property
    def _ballast(self) -> torch.Tensor:
        between = timer.CACHES_BETWEEN_USES * timer.cache_bytes(self._device)
        return torch.ones(ceil_div(self.key.weight_bytes() + between, 16) * 4, dtype=torch.int32, device=self._device)

    def _sample(self, m: int) -> Sample:
        self._samples[m] = self._samples.pop(m) if m in self._samples else Sample(Problem(self.key, m), self._device)
        limit = KEPT_HOST_BYTES
        if self._device.type == "cuda":
            limit = int(KEPT_SHARE * torch.cuda.get_device_properties(self._device).total_memory)
        while len(self._samples) > 1 and _bytes(self._samples) > limit:
            del self._samples[next(iter(self._samples))]
        return self._samples[m]


workload = TunableWorkload


def peers(key: Key, device: torch.device) -> Mapping[str, Peer]:
    own, lock = TunableWorkload(key, device, False), threading.Lock()
    token = own.weights.clone()

    def peer(bind: Callable[[Case, int], Call]) -> Peer:
        call_at = functools.lru_cache(maxsize=1)(lambda m: bind(own.case(m), m))

        def for_m(m: int, turn: int) -> Callable[[], object]:
            with lock:
                return functools.partial(call_at(m), token)

        def check(m: int, result: object) -> float:
            bind(case := own.case(m), m)(own.weights)
            return case.error()

        return Peer(lambda: [for_m], key.weight_bytes(), check)

    return {
        "gemmtune": peer(lambda case, m: case.served(dispatcher.current)),
        "default": peer(lambda case, m: case.direct(fallbacks(Problem(key, m), describe(device))[0])),
    }


def _bytes(samples: Mapping[int, Sample]) -> int:
    return sum({address: size for each in samples.values() for address, size in each.storages().items()}.values())


@contextlib.contextmanager
def _blaming_the_config(device: torch.device) -> Iterator[None]:
    """A config that only raises leaves the worker sound, which saves starting another."""
    try:
        yield
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        if device.type == "cuda":
            torch.cuda.synchronize(device)  # Raises if the device has faulted.
        raise CompileError(summary(error)) from error
