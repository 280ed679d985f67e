"""The only code that changes what is in force, which is always the chosen rows with the rules applied."""

import functools
import uuid
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

import msgspec
import sqlalchemy as sa

from gemmtune.db import decisions, rows, schema
from gemmtune.db.decisions import Decision, Verdict
from gemmtune.db.denials import without_denied
from gemmtune.db.rules import Forget, Rule, Rules, StoredRule
from gemmtune.db.selectors import Place
from gemmtune.db.three_way import RecordedTimes, merge_rows
from gemmtune.kernels.core.table import Entry, Row


def now() -> datetime:
    return datetime.now(UTC).replace(tzinfo=None)


def _next_time(connection: sa.Connection) -> datetime:
    """History is ordered by time, which must not run backwards when writers' clocks differ."""
    decided = sa.select(schema.decisions.c.decided_at).where(decisions.IS_OWN).order_by(schema.decisions.c.id.desc())
    ruled = connection.execute(sa.select(*map(sa.func.max, schema.rules.c["since", "until"]))).one()
    earlier = filter(None, [connection.scalar(decided.limit(1)), *ruled])
    return max([now(), *(each + timedelta(microseconds=1) for each in earlier)])


def with_rules(connection: sa.Connection, entry: Entry | None, rules: Rules) -> Entry | None:
    """A pin and a denial can clash only through a merge. The denial then wins, since it may guard a wrong result."""
    if entry is None or (rules := rules.on(*entry.place)).of_kind(Forget).stored:
        return None
    return without_denied(connection, rules.pinned(entry), rules)


class State(NamedTuple):
    chosen: Entry | None
    in_force: Entry | None


@dataclass
class Changes:
    """What a run did."""

    run: str
    entries: dict[Place, Entry | None] = field(default_factory=dict)  # now in force, or out of force
    added: list[StoredRule] = field(default_factory=list)
    lifted: list[StoredRule] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.entries or self.added or self.lifted)


class Editor:
    """One transaction, which holds the database's write lock."""

    def __init__(self, connection: sa.Connection, run_id: Callable[[], int], changes: Changes) -> None:
        self.connection, self.changes, self.at = connection, changes, _next_time(connection)
        self.run_id = functools.cache(run_id)  # A run that changes nothing leaves no trace.
        self.rules = Rules.read(connection)
        self._entries: dict[int, Entry] = {}

    def entry(self, selection_id: int | None) -> Entry | None:
        if selection_id is not None and selection_id not in self._entries:
            self._entries |= rows.entries(self.connection, [selection_id])
        return self._entries.get(selection_id or 0)

    def state_after(self, decision: Decision | None) -> State:
        return State(self.entry(decision.chosen_id), self.entry(decision.result_id)) if decision else State(None, None)

    def state(self, place: Place) -> State:
        return self.state_after(decisions.standing(self.connection, decisions.about(*place)).get(place))

    def proposal(self, selection_id: int) -> tuple[Entry, Entry | None]:
        """With its base."""
        base_id = self.connection.scalar(sa.select(schema.selections.c.base_id).filter_by(id=selection_id))
        self.entry(selection_id)
        return self._entries[selection_id], self.entry(base_id)

    def merged(
        self, new: Entry, base: Entry | None, is_later: bool = True, superseded: Entry | None = None
    ) -> Entry | None:
        """What is chosen if `new` is offered. The rows of `superseded` were chosen here once, and do not come back."""
        old, rules = self.state(new.place).chosen, self.rules.on(*new.place)
        if old is None:
            return None if any(rules.holds_off(row, new.environment) for row in new.rows) else new

        def is_barred(was: Row, row: Row) -> bool:
            is_substitute = not row.timing and rules.denial(was.config)  # Lifting the denial must bring `was` back.
            is_old = superseded and row.is_like(superseded.row(row.m_min)) and superseded.environment == new.environment
            return bool(is_substitute or is_old) or rules.holds_off(row, new.environment)

        def beats(was: Row, row: Row) -> bool:
            """A row without a time is a default, which any measured one beats, unless a user imported it."""
            if was.timing:
                return times.beats(was, row)
            imported = self._last_import(new.place)
            return not imported or imported.row(was.m_min).config != was.config or times.beat_in_a_race(was, row)

        times = RecordedTimes(self.connection, old, new, is_later)
        return merge_rows(old, base, new, beats, is_barred, is_later)

    def choose(self, place: Place, chosen: Entry | None, proposal_id: int | None = None) -> None:
        self.put(place, State(chosen, with_rules(self.connection, chosen, self.rules)), proposal_id)

    def put(self, place: Place, state: State, proposal_id: int | None = None) -> None:
        before = self.state(place)
        if state == before and proposal_id is None:
            return
        result_id, ids = self._log(place, state, "accepted", (), proposal_id), self._ids(place)
        self.connection.execute(schema.accepted.delete().filter_by(**ids))
        if result_id is not None:
            rows.add(self.connection, schema.accepted, selection_id=result_id, **ids)
        if state.in_force != before.in_force:
            self.changes.entries[place] = state.in_force

    def hold_back(self, selection_id: int, verdict: Verdict, reasons: Sequence[str]) -> None:
        """Keeps the rows as they would have been in force, for review."""
        new, base = self.proposal(selection_id)
        chosen = self.merged(new, base)
        self._log(
            new.place, State(chosen, with_rules(self.connection, chosen, self.rules)), verdict, reasons, selection_id
        )

    def add_rule(self, rule: Rule) -> None:
        if rule not in (each.rule for each in self.rules):
            values = {"uuid": str(uuid.uuid4()), "body": msgspec.json.encode(rule).decode(), "since": self.at}
            number = rows.add(self.connection, schema.rules, run_id=self.run_id(), **values)
            self.changes.added.append(stored := StoredRule(number, rule, self.changes.run, self.at))
            self.rules = Rules([*self.rules, stored])

    def lift(self, lifted: Iterable[StoredRule]) -> None:
        for each in list(lifted):
            stamp = schema.rules.update().values(until=self.at, lifted_by=self.run_id())
            self.connection.execute(stamp.filter_by(id=each.id))
            self.changes.lifted.append(each)
            self.rules = Rules([other for other in self.rules if other.id != each.id])

    def apply_rules(self, but: Iterable[Place] = ()) -> None:
        """Again, wherever one was added or lifted."""
        changed, done = Rules([*self.changes.added, *self.changes.lifted]), set(but)
        for place, decision in decisions.standing(self.connection).items() if changed.stored else ():
            if place not in done and changed.on(*place).stored:
                self.choose(place, self.entry(decision.chosen_id))

    def _last_import(self, place: Place) -> Entry | None:
        found = decisions.standing(self.connection, decisions.about(*place), schema.runs.c.command == "import")
        return self.state_after(found.get(place)).chosen

    def _log(
        self, place: Place, state: State, verdict: Verdict, reasons: Sequence[str], proposal_id: int | None
    ) -> int | None:
        chosen_id, result_id = map(self._selection_id, state)
        values = {"proposal_id": proposal_id, "chosen_id": chosen_id, "result_id": result_id, **self._ids(place)}
        outcome = {"decided_at": self.at, "verdict": verdict, "reasons": list(reasons), "is_merged": False}
        rows.add(self.connection, schema.decisions, run_id=self.run_id(), **values, **outcome)
        return result_id

    def _selection_id(self, entry: Entry | None) -> int | None:
        """Stores the rows, unless they are among those that were read."""
        if entry is None:
            return None
        if equal := [number for number, other in self._entries.items() if other == entry]:
            return max(equal)
        self._entries[number := rows.add_selection(self.connection, self.run_id(), entry)] = entry
        return number

    def _ids(self, place: Place) -> dict[str, int]:
        key, device = place
        return {"key_id": rows.key_id(self.connection, key), "device_id": rows.device_id(self.connection, device)}
