"""Joins databases from machines that share nothing."""

from collections.abc import Iterable
from datetime import datetime

import sqlalchemy as sa

from gemmtune.db import decisions, rows, schema
from gemmtune.db.connection import DEFAULT_LOCATION, Database, Location, sqlite_path
from gemmtune.db.copying import Added, Copier
from gemmtune.db.decisions import IS_ACCEPTED, IS_OWN, Decision
from gemmtune.db.editor import Editor
from gemmtune.db.rules import Rules
from gemmtune.db.run import Run
from gemmtune.db.selectors import Place
from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.table import aligned


def merge(sources: Iterable[Location], db: Location = DEFAULT_LOCATION) -> Added:
    """Copies into `db` the history and the rules that it lacks, and takes those rows that beat its own."""
    locations = list(sources)
    if any((sqlite_path(each) or each) == (sqlite_path(db) or db) for each in locations):
        raise InputError("a database cannot be merged into itself")
    # A source's machine may still run an older release.
    databases = [Database(each, upgrade=False) for each in locations]
    run = Run(Database(db, create=True), "merge")
    added = Added(changes=run.changes)
    for database in databases:
        with database.reading() as source, run.editing() as editor:
            (copier := Copier(source, editor.connection, added)).copy()
            _copy_rules(source, editor, copier)
            added.kept += _take_rows(source, editor, copier)
            _take_unknown_keys(source, editor, copier)
            editor.apply_rules()
    return added


def _copy_rules(source: sa.Connection, editor: Editor, copier: Copier) -> None:
    """A rule that was lifted in either database is lifted."""
    table, target = schema.rules, editor.connection
    known = {row.uuid: row.id for row in target.execute(sa.select(table.c.uuid, table.c.id))}
    lifted, before = set(), {each.id for each in editor.rules}
    for row in source.execute(sa.select(table).order_by(table.c.id)).all():
        if row.uuid not in known:
            ids = {name: copier.translate(schema.runs, getattr(row, name)) for name in ("run_id", "lifted_by")}
            rows.add(target, table, uuid=row.uuid, body=row.body, since=editor.at, until=row.until and editor.at, **ids)
        elif row.until:
            lifted.add(known[row.uuid])
    editor.rules = Rules.read(target)
    editor.changes.added += (each for each in editor.rules if each.id not in before)
    editor.lift(each for each in editor.rules if each.id in lifted)


def _take_rows(source: sa.Connection, editor: Editor, copier: Copier) -> list[Place]:
    def seen(connection: sa.Connection, ids: Iterable[int]) -> dict[Place, Decision]:
        """The last of that database's own decisions that the other had."""
        shared = set(ids)
        return decisions.by_place(each for each in decisions.read(connection, IS_ACCEPTED, IS_OWN) if each.id in shared)

    def rows_of(decision: Decision | None) -> int | None:
        return copier.translate(schema.selections, decision.chosen_id) if decision else None

    bases, ours_seen = seen(source, copier.shared_decisions), seen(editor.connection, copier.shared_decisions.values())
    ours, kept = decisions.standing(editor.connection), []
    for place, theirs in decisions.standing(source).items():
        if theirs.id in copier.shared_decisions:
            continue
        new, base, old = (
            editor.entry(rows_of(theirs)),
            editor.entry(rows_of(bases.get(place))),
            editor.state(place).chosen,
        )
        if new is None:  # It was rolled back out of being.
            editor.choose(place, None if old == base else old)
            continue
        superseded = editor.state_after(ours_seen.get(place)).chosen
        is_later = place not in ours or theirs.at >= _made_at(editor, ours[place])
        chosen = editor.merged(new, base, is_later, None if superseded in (old, base) else superseded)
        editor.choose(place, chosen)
        if any(
            a and a.timing and not (b and a.config == b.config)
            for a, b in aligned(new.rows, chosen.rows if chosen else ())
        ):
            kept.append(place)
    return kept


def _made_at(editor: Editor, decision: Decision) -> datetime:
    """When its rows were first chosen, which for merged rows is before they came here."""
    same = schema.decisions.c.chosen_id == decision.chosen_id
    return decisions.read(editor.connection, decisions.about(*decision.place), same)[0].at


def _take_unknown_keys(source: sa.Connection, editor: Editor, copier: Copier) -> None:
    """A later release's rows cannot be compared here. They are taken where there are none, so that none is lost."""
    table, target = schema.accepted, editor.connection
    for row in source.execute(sa.select(table, *schema.keys.c["op", "fields"]).join(schema.keys)).all():
        key_id, device_id = copier.translate(schema.keys, row.key_id), copier.translate(schema.devices, row.device_id)
        place = {"key_id": key_id, "device_id": device_id}
        if rows.key_of(row) is None and not target.execute(sa.select(table).filter_by(**place)).first():
            number = copier.translate(schema.selections, row.selection_id)
            outcome = {"decided_at": editor.at, "verdict": "accepted", "reasons": [], "is_merged": False}
            rows.add(
                target, schema.decisions, run_id=editor.run_id(), chosen_id=number, result_id=number, **place, **outcome
            )
            rows.add(target, table, selection_id=number, **place)
