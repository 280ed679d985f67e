"""What a dry run says."""

import collections
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from gemmtune.db.selectors import describe
from gemmtune.kernels.core.problem import Device, Key, Problem
from gemmtune.reports import wording
from gemmtune.tuner.shapes import plan


@dataclass(frozen=True)
class Reason:
    why: str
    ms: Sequence[int]

    def __str__(self) -> str:
        return f"{wording.count(len(self.ms), 'value')} of M: {self.why}" if self.ms else self.why


@dataclass(frozen=True)
class Step:
    action: Literal["tune", "skip", "gate"]
    key: Key
    device: Device
    reasons: Sequence[Reason]

    def __str__(self) -> str:
        return f"{self.action} {describe(self.key, self.device)}: {'; '.join(map(str, self.reasons))}"


@dataclass(frozen=True)
class Work:
    """For one device, which cells to tune and which to leave, and why."""

    wanted: Mapping[plan.Cell, str]
    skipped: Mapping[plan.Cell, str]
    has_budget: bool

    @property
    def tiers(self) -> list[list[plan.Task]]:
        return plan.tiers(list(self.wanted), self.has_budget)

    def steps(self, device: Device) -> Iterator[Step]:
        reasons = {cell.problem: why for cell, why in {**self.wanted, **self.skipped}.items()}
        for task in (task for tier in self.tiers for task in tier):
            yield Step("tune", task.key, device, _grouped(task, reasons))
        for task in plan.tiers(list(self.skipped), has_budget=False)[0]:
            yield Step("skip", task.key, device, _grouped(task, reasons))


def _grouped(task: plan.Task, reasons: Mapping[Problem[Key], str]) -> list[Reason]:
    ms = collections.defaultdict(list)
    for problem in task.problems:
        ms[reasons[problem]].append(problem.m)
    return [Reason(*each) for each in ms.items()]
