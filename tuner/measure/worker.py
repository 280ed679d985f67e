"""The seam between the tuner and a device. Everything that crosses it is a plain value."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from gemmtune.db.measurement import Measurement
from gemmtune.kernels.core.problem import Config, Environment, Key, Problem
from gemmtune.kernels.core.table import Entry, Row


@dataclass(frozen=True)
class Verdict:
    key: Key
    row: Row
    fault: str | None


class Worker(Protocol):
    @property
    def environment(self) -> Environment: ...

    def prepare(self, key: Key, configs: Sequence[Config], m: int | None = None) -> None:
        """Starts compiling these in the background, in this order. Some compilers specialise on `m`."""

    def screen(self, problem: Problem[Key], configs: Sequence[Config]) -> list[Measurement]:
        """Checks every element of each config's result, and briefly times those that are right."""

    def race(self, problem: Problem[Key], configs: Sequence[Config]) -> list[Measurement]:
        """Checks the configs and times them in shuffled rounds. Sample i of each comes from the same round."""

    def audit(self, problem: Problem[Key], configs: Sequence[Config]) -> list[Measurement]:
        """Checks that each config is exact on small integers, and gives equal bits when repeated."""

    def verify(self, entry: Entry) -> list[Verdict]:
        """Checks each row through the real dispatcher."""
