"""Reads tables, and what tuning needs to know of earlier runs."""

from collections.abc import Collection, Iterable
from datetime import datetime
from typing import NamedTuple

import sqlalchemy as sa

from gemmtune.db import decisions, races, rows, schema
from gemmtune.db.connection import Database
from gemmtune.db.denials import without_denied
from gemmtune.db.measurement import Measurement
from gemmtune.db.rules import Forget, Rules, StoredRule
from gemmtune.db.selectors import Selectors
from gemmtune.kernels.core.problem import Config, Device, Environment, Key, Problem
from gemmtune.kernels.core.table import Entry, Table


class Observation(NamedTuple):
    """A screening time, for the search to learn from."""

    device: Device
    problem: Problem[Key]
    config: Config
    time_us: float


class Acceptance(NamedTuple):
    run: str  # its uuid
    at: datetime  # in UTC
    entry: Entry


class Basis(NamedTuple):
    """What a key's next tuning builds on."""

    selection_id: int | None  # of the rows that are chosen on this device
    entry: Entry | None  # those rows, or pending ones, or a like device's; with no pin, and nothing that is denied


def accepted_table(database: Database, shape: tuple[int, int] | None = None) -> Table:
    """The rows in force, for every key or for those of one (N, K)."""
    in_force = sa.select(schema.accepted.c.selection_id).correlate(None)
    if shape is not None:
        in_force = in_force.join(schema.keys).where(schema.keys.c.n == shape[0], schema.keys.c.k == shape[1])
    with database.reading() as connection:
        return Table(rows.entries(connection, in_force).values())


def serving(database: Database, key: Key, device: Device) -> Entry | None:
    """The entry in force that serves this key's calls. It may be a like device's, or tuned under another routing."""
    return next(iter(accepted_table(database, (key.n, key.k)).entries_for(key.as_called, device)), None)


def table_after(database: Database, run: str) -> Table:
    """The rows that were in force when a run ended, with those that it held back in their places."""
    with database.reading() as connection:
        end = decisions.run_end(connection, run, database.name)
        last = (end.accepted | end.held_back).values()
        return Table(rows.entries(connection, [each.result_id for each in last if each.result_id]).values())


def acceptances(database: Database) -> list[Acceptance]:
    """Every entry that has ever been in force, here or in a database that was merged. Oldest first."""
    with database.reading() as connection:
        entries = rows.entries(connection, sa.select(schema.decisions.c.result_id).where(decisions.IS_ACCEPTED))
        found = decisions.read(connection, decisions.IS_ACCEPTED)
    return [Acceptance(each.run, each.at, entries[each.result_id]) for each in found if each.result_id]


def unknown_entries(database: Database, entries: Iterable[Entry]) -> list[Entry]:
    """Those that no run here has decided on, so that they cannot be exported again."""
    unknown = []
    with database.reading() as connection:
        for entry in entries:
            past = decisions.read(connection, decisions.about(*entry.place))
            ids = [each.result_id for each in reversed(past) if each.result_id]
            if not any(entry in rows.entries(connection, some).values() for some in (ids[:2], ids[2:])):
                unknown.append(entry)
    return unknown


def rules(database: Database) -> Rules:
    with database.reading() as connection:
        return Rules.read(connection)


def forgetting(database: Database, selectors: Selectors) -> StoredRule | None:
    """A rule that keeps a selected entry out of force."""
    with database.reading() as connection:
        standing = Rules.read(connection).of_kind(Forget)
        places = selectors.among(decisions.standing(connection)) if standing.stored else ()
    return next((rule for place in places for rule in standing.on(*place)), None)


def basis(database: Database, environment: Environment, key: Key, or_pending: bool = False) -> Basis:
    with database.reading() as connection:
        found = decisions.standing(connection, rows.is_key(key))
        chosen = {device: each.chosen_id for (_, device), each in found.items() if each.chosen_id}
        table = Table(rows.entries(connection, list(chosen.values())).values())
        number, entry = chosen.get(environment.device), next(iter(table.entries_for(key, environment.device)), None)
        if or_pending and (waiting := _pending(connection, environment, key)):
            number = connection.scalar(sa.select(schema.selections.c.base_id).filter_by(id=waiting[0]))
            entry = waiting[1]
        own_rules = Rules.read(connection).on(key, environment.device)
        return Basis(number, entry and without_denied(connection, entry, own_rules))


def pending(database: Database, environment: Environment, key: Key) -> tuple[int, Entry] | None:
    """The key's last selection on this device with its id, if it was made in this environment and awaits the gate."""
    with database.reading() as connection:
        return _pending(connection, environment, key)


def _pending(connection: sa.Connection, environment: Environment, key: Key) -> tuple[int, Entry] | None:
    place, log = decisions.about(key, environment.device), schema.decisions.c
    query = sa.select(sa.func.max(schema.selections.c.id)).select_from(rows.with_context(schema.selections))
    if (last := connection.scalar(query.where(place))) is None:
        return None
    if decisions.read(connection, place, (log.proposal_id == last) | (log.chosen_id == last) | (log.result_id == last)):
        return None
    entry = rows.entries(connection, [last])[last]
    return (last, entry) if entry.environment == environment else None


def unfinished_runs(database: Database, request: str) -> list[str]:
    with database.reading() as connection:
        return list(connection.scalars(sa.select(schema.runs.c.uuid).filter_by(unfinished=request)))


def standing_failures(database: Database, environment: Environment, key: Key) -> set[tuple[Config, str]]:
    with database.reading() as connection:
        return races.failed(connection, environment, key)


def screenings(database: Database, environment: Environment, key: Key, runs: Collection[str]) -> list[Measurement]:
    """Those that passed, in these runs."""
    table = schema.measurements.c
    query = (
        sa.select(*table["m", "instance", "kbatch", "source", "samples_us", "anchor_us", "error"])
        .select_from(rows.with_context(schema.measurements).join(schema.runs))
        .where(rows.is_key(key), rows.is_environment(environment), schema.runs.c.uuid.in_(runs))
        .where(table.stage == "screen", table.failure.is_(None))
    )
    with database.reading() as connection:
        return [
            Measurement(Problem(key, m), Config(instance, kbatch), source, "screen", tuple(samples), *rest)
            for m, instance, kbatch, source, samples, *rest in connection.execute(query)
        ]


def recent_observations(database: Database, op: str, limit: int) -> list[Observation]:
    table = schema.measurements
    query = (
        sa.select(*table.c["m", "instance", "kbatch", "time_us"], *rows.CONTEXT)
        .select_from(rows.with_context(table))
        .where(schema.keys.c.op == op, table.c.stage == "screen", table.c.failure.is_(None))
        .order_by(table.c.id.desc())
        .limit(limit)
    )
    with database.reading() as connection:
        return [
            Observation(rows.device_of(r), Problem(key, r.m), Config(r.instance, r.kbatch), r.time_us)
            for r in connection.execute(query)
            if (key := rows.key_of(r))
        ]


def version(database: Database) -> list[object]:
    """It changes whenever rows are proposed or decided on, or a rule is set or lifted."""
    ends = (
        schema.selections.c.id,
        schema.decisions.c.id,
        schema.decisions.c.decided_at,
        *schema.rules.c["id", "until"],
    )
    with database.reading() as connection:
        return [connection.scalar(sa.select(sa.func.max(column))) for column in ends]
