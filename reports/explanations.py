"""Why a row is in force."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime

import sqlalchemy as sa

from gemmtune.db import decisions, query, races, rows
from gemmtune.db.connection import Database, Location
from gemmtune.db.decisions import Decision
from gemmtune.db.races import RecordedRace
from gemmtune.db.rules import Pin, Rules, StoredRule
from gemmtune.db.selectors import Selectors, describe
from gemmtune.kernels.core.problem import Config, Environment, Key
from gemmtune.kernels.core.table import Entry, Row
from gemmtune.reports import wording
from gemmtune.reports.styles import STYLES


@dataclass(frozen=True)
class Rival:
    instance: str
    kbatch: int
    time_us: float
    margin: float  # 0.05 if it took 5% longer than the winner


@dataclass(frozen=True)
class Displaced:
    """The row that a pin or a denial covers."""

    rule: StoredRule
    instance: str
    kbatch: int
    cost: float | None  # 0.05 if the row in force takes 5% longer than this one; None if they were never raced


@dataclass(frozen=True)
class Explanation:
    key: Key
    m: int
    environment: Environment
    winner: Row
    run: str  # the first that put this row in force
    command: str | None
    date: datetime
    raced_m: int | None  # the nearest M at which it met its rivals
    time_us: float | None  # in that race
    rivals: Sequence[Rival]  # fastest first
    displaced: Displaced | None
    rules: Sequence[StoredRule]  # on this key and device
    held_back: Decision | None  # since the entry last changed


def explain(db: Location, m: int, selectors: Selectors) -> Explanation:
    entry = query.only_answer(list(query.select(db, selectors)))
    m, row = max(m, 1), entry.row(m)
    with Database(db).reading() as connection:
        log, rules = decisions.read(connection, decisions.about(*entry.place)), Rules.read(connection).on(*entry.place)
        rules = rules.in_order_of(entry)
        origin = _origin(connection, log, entry, m)
        pin = next((each.rule for each in [rules.pin(m)] if each and isinstance(each.rule, Pin)), None)
        recorded = races.read(connection, (pin or entry).environment, entry.key)
        chosen_id = decisions.standing(connection, decisions.about(*entry.place))[entry.place].chosen_id or 0
        beneath = rows.entries(connection, [chosen_id])[chosen_id].row(m).config
    race = _nearest([each for each in recorded if each.at <= origin.at] or recorded, row, m)
    own = race.results[row.config] if race else None
    others = [each for each in race.results.values() if each is not own] if race else []
    rivals = [
        Rival(each.config.instance, each.config.kbatch, each.time_us, each.over(own) - 1) for each in others if own
    ]
    rule = rules.pin(m) or rules.denial(beneath)
    return Explanation(
        *(entry.key, m, entry.environment, row, origin.run, origin.command, origin.at),
        raced_m=race.m if race else None,
        time_us=own.time_us if own else None,
        rivals=sorted(rivals, key=lambda each: each.margin),
        displaced=Displaced(rule, beneath.instance, beneath.kbatch, _cost(recorded, row, beneath, m)) if rule else None,
        rules=rules.stored,
        held_back=None if log[-1].verdict == "accepted" else log[-1],
    )


def _origin(connection: sa.Connection, log: Sequence[Decision], entry: Entry, m: int) -> Decision:
    accepted = {each.result_id: each for each in reversed(log) if each.verdict == "accepted" and each.result_id}
    alike = (
        accepted[number]
        for number, past in rows.entries(connection, list(accepted)).items()
        if past.environment == entry.environment and past.row(m).is_like(entry.row(m))
    )
    return min(alike, key=lambda each: each.at)


def _nearest(recorded: Sequence[RecordedRace], row: Row, m: int) -> RecordedRace | None:
    """The first M at or above `m`, where its bucket is tuned. Of that M's latest run, the race with most entrants."""
    if not (own := [race for race in recorded if row.covers(race.m) and row.config in race.results]):
        return None
    contested = [race for race in own if len(race.results) > 1] or own
    nearest = min((race.m for race in contested), key=lambda raced: (raced < m, abs(raced - m)))
    at_m = [race for race in contested if race.m == nearest]
    return max((race for race in reversed(at_m) if race.run == at_m[-1].run), key=lambda race: len(race.results))


def _cost(recorded: Sequence[RecordedRace], row: Row, beneath: Config, m: int) -> float | None:
    """From a race between the two, or else from the latest of each."""
    if race := _nearest([each for each in recorded if beneath in each.results], row, m):
        return race.results[row.config].over(race.results[beneath]) - 1
    ours, theirs = races.latest(recorded, row.config), races.latest(recorded, beneath)
    shared = min(filter(row.covers, ours.keys() & theirs.keys()), key=lambda raced: abs(raced - m), default=None)
    return None if shared is None else ours[shared].over(theirs[shared]) - 1


def lines(found: Explanation) -> Iterator[str]:
    style, row = STYLES["text"], found.winner
    yield wording.printable(f"{describe(found.key, found.environment.device)}, {row}: {row.config}")
    if at := row.timing:
        yield f"It took {at.time_us} us at M={at.measured_m} (95% between {at.low_us} and {at.high_us})"
    else:
        yield "It has no time: it is a default, replaces a denied instance, or was measured with other software"
    yield f"Put in force on {found.date:%Y-%m-%d %H:%M} UTC by {found.command or 'run'} {found.run}"
    if displaced := found.displaced:
        cost = "unknown" if displaced.cost is None else wording.change(1 + displaced.cost)
        tuned = Config(displaced.instance, displaced.kbatch)
        yield wording.printable(
            f"Without rule {displaced.rule.id} it would be {tuned}; the rule's cost in time: {cost}"
        )
    if found.rivals:
        table = [["config", "us", "margin"], [style.config(row.config), f"{found.time_us:.1f}", "winner"]]
        for each in found.rivals:
            name = style.config(Config(each.instance, each.kbatch))
            table.append([name, f"{each.time_us:.1f}", wording.change(1 + each.margin)])
        yield f"\nIts rivals at M={found.raced_m}:\n{style.table(table)}"
        if found.rivals[0].margin < 0 and not displaced:
            yield "A slightly faster rival does not unseat a row that is in force, or one that also serves the M below"
    else:
        yield "This database holds no race between it and a rival"
    if found.rules:
        yield "\n" + "\n".join(map(wording.printable, found.rules))
    if held := found.held_back:
        yield f"\nRun {held.run} held back newer rows:"
        yield from (f"  {wording.printable(reason)}" for reason in held.reasons)
