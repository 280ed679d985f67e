"""The triton family's instances for grouped and MoE calls."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from gemmtune.kernels.core.keys.dense import DenseKey
from gemmtune.kernels.core.problem import Problem, ceil_div
from gemmtune.kernels.families.instance import Family, K, Launch, Operands, python_source_hash
from gemmtune.kernels.families.strides import aligned
from gemmtune.kernels.families.triton.instances import TILES, TritonInstance, load, on_device, runs_on


class Stack(NamedTuple):
    """One launch. The rows of `out`, or those before `scatter`, are sorted by expert."""

    key: DenseKey  # of one expert's weights
    x: Tensor
    w: Tensor
    out: Tensor
    bias: Tensor | None = None
    residual: Tensor | None = None
    counts: Tensor | None = None  # None for one matrix, which takes every row
    gather: Tensor | None = None  # each row's place in x
    scatter: Tensor | None = None  # each row's place in out
    factors: Tensor | None = None  # that scattered rows are multiplied by
    activation: str | None = None
    interleaved: bool = False


@dataclass(frozen=True, eq=False)
class StackedInstance(TritonInstance[K]):
    stacks: Callable[[K, Operands], Iterable[Stack]] = field(repr=False)

    def source_hash(self) -> str:
        return python_source_hash(*map(Path(__file__).with_name, ("main_loop.py", "stacked_loop.py")))

    def bind(self, problem: Problem[K], kbatch: int, operands: Operands) -> Launch:
        from gemmtune.kernels.families.triton.stacked_loop import stacked_gemm

        def launch(*given: Tensor) -> None:
            with on_device(given[0].device):
                for grid, arguments, options in self._launches(problem.key, given):
                    stacked_gemm[grid](*arguments, **options)

        with on_device(operands[0].device):
            for grid, arguments, options in self._launches(problem.key, operands):
                load(stacked_gemm, grid, *arguments, **options)
        return launch

    def _launches(self, key: K, operands: Operands) -> Iterator[tuple[tuple[int, ...], list[Any], dict[str, Any]]]:
        for stack in self.stacks(key, operands):
            if not (m := len(stack.out)):
                continue
            experts, x = 1 if stack.counts is None else len(stack.counts), aligned(stack.x)
            bias, counts = (None if each is None else each.contiguous() for each in (stack.bias, stack.counts))
            residual = None if stack.residual is None else aligned(stack.residual)
            tensors = x, stack.w, stack.out, bias, residual, counts, stack.gather, stack.scatter, stack.factors
            strides = x.stride(0), stack.out.stride(0), 0 if residual is None else residual.stride(0)
            # Each expert may end on a block with one row. So may the rows that the counts leave over.
            m_blocks = min(m, (m + (experts + (counts is not None)) * (self.block_m - 1)) // self.block_m)
            epilogue = {"EXPERTS": experts, "ACTIVATION": stack.activation, "INTERLEAVED": stack.interleaved}
            yield (
                (m_blocks, ceil_div(stack.key.n, self.block_n), 1),
                [*tensors, m, *strides],
                self.options(stack.key) | epilogue,
            )


def family(stacks: Callable[[K, Operands], Iterable[Stack]]) -> Family:
    """`stacks` makes an operation's launches from its operands."""
    return Family("triton", 1, runs_on, lambda: (StackedInstance(*tile, stacks) for tile in TILES))
