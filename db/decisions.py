"""Reads the log of what became of each entry."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

import sqlalchemy as sa

from gemmtune.db import rows, schema
from gemmtune.db.selectors import Place
from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.problem import Device, Key

# Rows that the gate held back for a regression may still be accepted. Those with a fault may not.
Verdict = Literal["accepted", "regression", "fault"]

_TABLE = schema.decisions.c
IS_ACCEPTED, IS_OWN = _TABLE.verdict == "accepted", ~_TABLE.is_merged
_SOURCE = schema.decisions.join(schema.keys).join(schema.devices).join(schema.runs)
_QUERY = sa.select(
    *schema.keys.c["op", "fields"],
    *schema.devices.c["name", "arch", "sm_count"],
    *schema.runs.c["uuid", "command"],
    *_TABLE["id", "decided_at", "verdict", "reasons", "proposal_id", "chosen_id", "result_id", "is_merged"],
).select_from(_SOURCE)


@dataclass(frozen=True)
class Decision:
    place: Place
    run: str
    command: str | None  # None before schema 0002
    id: int
    at: datetime  # in UTC
    verdict: Verdict
    reasons: list[str]
    proposal_id: int | None
    chosen_id: int | None  # the rows beneath the rules
    result_id: int | None  # and with the rules applied
    is_merged: bool


def read(connection: sa.Connection, *conditions: sa.ColumnElement[bool]) -> list[Decision]:
    """Oldest first, less those whose key is not known."""
    found = connection.execute(_QUERY.where(*conditions).order_by(_TABLE.decided_at, _TABLE.id))
    return [
        Decision((key, Device(name, arch, sm_count)), *rest)
        for op, fields, name, arch, sm_count, *rest in found
        if (key := rows.known_key(op, fields))
    ]


def about(key: Key, device: Device) -> sa.ColumnElement[bool]:
    return rows.is_key(key) & rows.is_device(device)


def standing(connection: sa.Connection, *conditions: sa.ColumnElement[bool]) -> dict[Place, Decision]:
    """For each entry, the last that was accepted here."""
    last = sa.select(sa.func.max(_TABLE.id)).select_from(_SOURCE).where(IS_ACCEPTED, IS_OWN, *conditions)
    return by_place(read(connection, _TABLE.id.in_(last.group_by(_TABLE.key_id, _TABLE.device_id).correlate(None))))


def by_place(decisions: Iterable[Decision]) -> dict[Place, Decision]:
    """The last for each."""
    return {each.place: each for each in decisions}


@dataclass(frozen=True)
class RunEnd:
    """A run, and how it left things."""

    uuid: str
    at: datetime
    accepted: dict[Place, Decision]  # by it or before it
    held_back: dict[Place, Decision]  # by it


def run_end(connection: sa.Connection, start: str, database_name: str) -> RunEnd:
    """Any start of the run's uuid that is unique will do."""
    runs, rules = schema.runs.c, schema.rules.c
    found = connection.execute(sa.select(schema.runs).where(runs.uuid.startswith(start.lower(), autoescape=True))).all()
    if len(found) != 1 or not start:
        raise InputError(f"{len(found)} runs in {database_name} begin with {start!r}; `gemmtune runs` lists them")
    (run,) = found
    own = read(connection, _TABLE.run_id == run.id)
    ruled = sa.union(
        sa.select(rules.since).filter_by(run_id=run.id), sa.select(rules.until).filter_by(lifted_by=run.id)
    )
    at = own[-1].at if own else max([run.started_at, *connection.scalars(ruled)])
    # Another database's run is seen among all that was merged, and one of this database's without any of that.
    is_seen = sa.true() if own and own[0].is_merged else IS_OWN
    earlier = read(connection, IS_ACCEPTED, is_seen, _TABLE.decided_at <= at)
    accepted = by_place([*earlier, *(each for each in own if each.verdict == "accepted")])
    held_back = {place: each for place, each in by_place(own).items() if each.verdict != "accepted"}
    return RunEnd(run.uuid, at, accepted, held_back)
