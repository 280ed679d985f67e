"""What happened over time: the runs, and how each shape's speed moved."""

import statistics
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime

import sqlalchemy as sa

from gemmtune.db import decisions, schema
from gemmtune.db.connection import Database
from gemmtune.db.decisions import Decision
from gemmtune.db.rules import Rule, decode
from gemmtune.db.selectors import Place
from gemmtune.db.store import Acceptance
from gemmtune.kernels.core.table import Entry, Timing


@dataclass
class RunSummary:
    uuid: str
    command: str | None
    at: datetime  # of its last change, in UTC
    is_merged: bool = False  # It ran on another database.
    decisions: dict[Place, Decision] = field(default_factory=dict)  # its last for each entry
    added: list[Rule] = field(default_factory=list)
    lifted: list[Rule] = field(default_factory=list)

    @property
    def accepted(self) -> list[Decision]:
        return [each for each in self.decisions.values() if each.verdict == "accepted"]

    @property
    def held_back(self) -> list[Decision]:
        return [each for each in self.decisions.values() if each.verdict != "accepted"]


@dataclass(frozen=True)
class Drift:
    """One entry's ratios to the baseline over another's, at the Ms that both measured. Above 1 is slower."""

    mean: float  # geometric
    low: float
    high: float


def runs(database: Database) -> list[RunSummary]:
    """The runs that put rows in force, held them back, or changed the rules, in the order in which they ended."""
    found: dict[str, RunSummary] = {}
    with database.reading() as connection:
        for each in decisions.read(connection):
            run = found.setdefault(each.run, RunSummary(each.run, each.command, each.at, each.is_merged))
            run.at, run.decisions[each.place] = each.at, each
        rules, by = schema.rules.c, schema.runs.c
        for author, time, change in ((rules.run_id, rules.since, "added"), (rules.lifted_by, rules.until, "lifted")):
            query = sa.select(by.uuid, by.command, time, rules.body).join_from(
                schema.rules, schema.runs, by.id == author
            )
            for uuid, command, at, body in connection.execute(query.order_by(rules.id)):
                getattr(found.setdefault(uuid, RunSummary(uuid, command, at)), change).append(decode(body))
    return sorted(found.values(), key=lambda run: run.at)


def by_entry(acceptances: Iterable[Acceptance]) -> dict[Place, list[Acceptance]]:
    """For each key and device, what each run left in force, oldest first."""
    found: dict[Place, list[Acceptance]] = {}
    for each in acceptances:
        earlier = found.setdefault(each.entry.place, [])
        if earlier and earlier[-1].run == each.run:
            earlier.pop()
        earlier.append(each)
    return found


def timings(entry: Entry) -> list[Timing]:
    return [row.timing for row in entry.rows if row.timing and row.timing.time_us > 0]


def against_fallback(entry: Entry) -> list[Timing]:
    """An imported log may lack the fallback, whose time is then 0."""
    return [at for at in timings(entry) if at.fallback_us > 0]


def baseline_ratios(entry: Entry) -> dict[int, float]:
    """Time over the baseline's, by M. A race without a baseline stores 0 for it."""
    return {at.measured_m: at.time_us / at.anchor_us for at in timings(entry) if at.anchor_us > 0}


def drift(entry: Entry, base: Entry) -> Drift | None:
    """None if they share no M: the baseline is other work at another M, so those ratios do not compare."""
    before = baseline_ratios(base)
    shares = [ratio / before[m] for m, ratio in baseline_ratios(entry).items() if m in before]
    return Drift(statistics.geometric_mean(shares), min(shares), max(shares)) if shares else None
