"""Turns what users need into tasks, and shares out the time among them."""

import collections
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from gemmtune.kernels.core.buckets import bucket_below
from gemmtune.kernels.core.problem import Key, Problem
from gemmtune.tuner.shapes.counted import CountedShape, merged

HOT_SHARE = 0.9


@dataclass(frozen=True)
class Cell:
    """One problem to tune."""

    problem: Problem[Key]
    weight: float  # about the time that is spent in it
    captured: bool = False  # in a CUDA graph, where it is counted once but replayed constantly
    counted: bool = False  # whether its weight comes from counted calls at this M


@dataclass(frozen=True)
class Task:
    key: Key
    ms: Sequence[int]
    weight: float
    cells: Sequence[Cell] = field(default=(), compare=False)  # all that are wanted of the key, in any tier

    @property
    def problems(self) -> list[Problem[Key]]:
        return [Problem(self.key, m) for m in self.ms]


def cells(shapes: Iterable[CountedShape], ms: Sequence[int] | None = None) -> list[Cell]:
    """`ms` replaces the shapes' own. Of the M that they name in one bucket, the largest is tuned."""
    listed = list(shapes)
    with_m = [(shape, shape.m) for shape in listed if shape.m and ms is None]
    tops = {(shape.key, bucket_below(m)): m for shape, m in sorted(with_m, key=lambda each: each[1])}
    counted = (
        Cell(Problem(shape.key, tops[shape.key, bucket_below(m)]), _time(shape, m), shape.captured, counted=True)
        for shape, m in with_m
    )
    spread = (
        Cell(Problem(shape.key, m), _time(shape, 1), shape.captured)
        for shape in merged(replace(shape, m=None) for shape in listed if not shape.m or ms is not None)
        for m in ms or shape.buckets
    )
    return joined([*counted, *spread])


def _time(shape: CountedShape, m: int) -> float:
    return shape.count * Problem(shape.key, m).roofline_us


def joined(repeated: Iterable[Cell]) -> list[Cell]:
    """One cell for each problem."""
    found: dict[Problem[Key], Cell] = {}
    for cell in repeated:
        if (twin := found.get(cell.problem)) is not None:
            cell = Cell(
                cell.problem, cell.weight + twin.weight, cell.captured or twin.captured, cell.counted or twin.counted
            )
        found[cell.problem] = cell
    return list(found.values())


def tiers(wanted: Sequence[Cell], has_budget: bool) -> list[list[Task]]:
    """Under a budget: captured calls, then the cells where most of the time goes, then the rest."""
    if not has_budget:
        return [_tasks(wanted, wanted)]
    eager = sorted((cell for cell in wanted if not cell.captured), key=lambda cell: -cell.weight)
    limit = HOT_SHARE * sum(cell.weight for cell in eager)
    heavier = itertools.accumulate((cell.weight for cell in eager), initial=0.0)
    cold = {cell for cell, before in zip(eager, heavier, strict=False) if cell.counted and before >= limit}
    groups = [cell for cell in wanted if cell.captured], [cell for cell in eager if cell not in cold], cold
    return [_tasks(group, wanted) for group in groups if group]


def _tasks(tier: Iterable[Cell], wanted: Iterable[Cell]) -> list[Task]:
    """One for each key, the most used first."""
    every = _by_key(wanted)
    tasks = (
        Task(key, sorted({cell.problem.m for cell in own}), sum(cell.weight for cell in own), every[key])
        for key, own in _by_key(tier).items()
    )
    return sorted(tasks, key=lambda task: -task.weight)


def _by_key(cells: Iterable[Cell]) -> dict[Key, list[Cell]]:
    found: dict[Key, list[Cell]] = collections.defaultdict(list)
    for cell in cells:
        found[cell.problem.key].append(cell)
    return found
