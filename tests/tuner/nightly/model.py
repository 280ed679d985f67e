"""What should be in force after each command, for a few values of M. It shares no code with db/."""

import copy
from dataclasses import dataclass, field
from typing import NamedTuple

from gemmtune.kernels.core.problem import Config
from tests.tuner.machine import MS, contender

ANY = None  # in place of a config: a default, or whatever replaces a denied instance


class Cell(NamedTuple):
    config: Config | None = ANY
    time_us: float | None = None


class Shape(NamedTuple):
    driver: int
    cells: dict[int, Cell]  # by M


class Rule(NamedTuple):
    kind: str
    n: int = 0
    ms: tuple[int, ...] = ()
    what: object = None  # a pin's config, a denial's instance, or a hold's driver and cells


@dataclass
class Model:
    tuned: dict[int, Shape] = field(default_factory=dict)  # by N
    rules: list[Rule] = field(default_factory=list)

    def copy(self):
        return copy.deepcopy(self)

    def of_kind(self, kind, n=0):
        return [rule for rule in self.rules if (rule.kind, rule.n) == (kind, n)]

    def lift(self, rules):
        self.rules = [rule for rule in self.rules if rule not in rules]

    def is_denied(self, config):
        return config is not ANY and Rule("deny", what=config.instance) in self.rules

    def pin(self, n, m):
        return next((rule.what for rule in reversed(self.of_kind("pin", n)) if m in rule.ms), None)

    def is_held(self, n, m, driver):
        return any(m in rule.ms and rule.what[0] == driver for rule in self.of_kind("hold", n))

    def in_force(self):
        """The config for each N and M."""
        found = {}
        for n in (n for n in self.tuned if not self.of_kind("forget", n)):
            configs = {m: self.pin(n, m) or cell.config for m, cell in self.tuned[n].cells.items()}
            found[n] = {m: ANY if self.is_denied(config) else config for m, config in configs.items()}
        return found

    def is_stale(self, n, m, driver):
        shape = self.tuned.get(n)
        return (
            not shape or shape.driver != driver or not shape.cells[m].time_us or self.is_denied(shape.cells[m].config)
        )

    def tuning(self, machine, n, ms, substitutes):
        """The rows that it would choose, or None if the rules leave it no M to tune."""
        if not (ms := [m for m in ms if not (self.of_kind("forget", n) or self.is_held(n, m, machine.driver))]):
            return None
        old = self.tuned.get(n, Shape(machine.driver, dict.fromkeys(MS, Cell())))
        cells = {m: cell if old.driver == machine.driver else Cell(cell.config) for m, cell in old.cells.items()}
        for m in ms:
            incumbent = substitutes.get(m) if self.is_denied(cells[m].config) else cells[m].config
            entrants = filter(None, [contender(machine.finds, m), incumbent])
            time_us, winner = min((machine.time_us(n, m, config), config) for config in entrants)
            cells[m] = Cell(winner, time_us)
        return Shape(machine.driver, cells)

    def regresses(self, machine, n):
        """Whether a config that is measured and serves has become slower."""
        cells = self.tuned[n].cells.items() if n in self.tuned else ()
        served = [
            (m, cell) for m, cell in cells if cell.time_us and not (self.pin(n, m) or self.is_denied(cell.config))
        ]
        return any(machine.time_us(n, m, cell.config) > 2 * cell.time_us for m, cell in served)

    def override(self, n, shape):
        """These rows come into force, whatever was forgotten or rolled back."""
        self.tuned[n] = shape
        cells = set(shape.cells.items())
        holds = [rule for rule in self.of_kind("hold", n) if rule.what[0] == shape.driver and cells & rule.what[1]]
        self.lift(holds + self.of_kind("forget", n))

    def hold(self, n, restored):
        """The rule that keeps out what a rollback undoes, if any."""
        if not (undone := self.tuned.get(n)):
            return None
        kept = restored.cells if restored and restored.driver == undone.driver else {}
        cells = {m: cell for m, cell in undone.cells.items() if cell.time_us and cell != kept.get(m)}
        return Rule("hold", n, tuple(cells), (undone.driver, frozenset(cells.items()))) if cells else None
