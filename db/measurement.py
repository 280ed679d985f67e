"""The result of trying one config on one problem."""

import statistics
from dataclasses import dataclass
from typing import Literal

from gemmtune.kernels.core.problem import Config, Key, Problem

# Times compare only within one stage of one run: a screening is a quick look, and a race is interleaved.
Stage = Literal["screen", "race", "audit"]


@dataclass(frozen=True)
class Measurement:
    problem: Problem[Key]
    config: Config
    source: str  # the hash of the instance's source
    stage: Stage
    samples_us: tuple[float, ...] = ()  # in a race, one for each round
    anchor_us: float | None = None
    error: float | None = None  # the worst element's, as a share of its tolerance
    failure: str | None = None

    @property
    def time_us(self) -> float:
        """The lower median, since a disturbance only ever adds time."""
        return statistics.median_low(self.samples_us)
