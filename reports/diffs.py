"""Compares two tables, runs or devices, as text, Markdown or JSON."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from gemmtune.db import decisions, query, store
from gemmtune.db.connection import DEFAULT_LOCATION, Database, Location
from gemmtune.db.decisions import Decision
from gemmtune.db.orders import order_of
from gemmtune.db.selectors import Selectors
from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.problem import Device
from gemmtune.kernels.core.table import Entry, Table
from gemmtune.reports import fields, history, wording
from gemmtune.reports.changes import EntryChange, TableChange, compare_tables
from gemmtune.reports.devices import Comparison, compare
from gemmtune.reports.styles import STYLES, Style

Side = str | os.PathLike[str]
FORMATS = (*STYLES, "json")


@dataclass(frozen=True)
class Diff:
    old: str
    new: str
    change: TableChange
    held_back: Sequence[Decision]  # by either side, whose table has those rows

    def __bool__(self) -> bool:
        return bool(self.change)


def diff(
    old: Side | None = None,
    new: Side | None = None,
    db: Location = DEFAULT_LOCATION,
    format: str = "text",
    *,
    devices: str | Sequence[str] = (),
) -> str:
    """What changed from `old` to `new`, as `text`, `markdown` or `json`.

    Each side is a table file, "shipped", or a unique start of a run's uuid. With neither, what the last run changed.
    One of `devices` narrows that. Two are compared with each other: in `old`, or else in the rows in force.
    """
    return render(difference(old, new, db, [devices] if isinstance(devices, str) else devices), format)


def difference(old: Side | None, new: Side | None, db: Location, devices: Sequence[str]) -> Diff | Comparison:
    """It is true if there is any."""
    if len(devices) > 2 or (len(devices) == 2 and new is not None):
        raise InputError("two devices are compared within one table or run; give two devices and at most one side")
    if len(devices) == 2:
        table = store.accepted_table(Database(db)) if old is None else _side(old, db)[0]
        first, second = (_device(table, name) for name in devices)
        return compare(list(table), first, second, Database(db) if old is None or _is_run(old) else None)
    if old is None and new is None:
        old, new = _last_two_runs(Database(db))
    if old is None or new is None:
        raise InputError("give two tables or runs to compare, or none for the last two runs")
    (before, held_before), (after, held_after) = _side(old, db), _side(new, db)
    selectors = Selectors.of({"device": devices[0] if devices else None})
    places = set(selectors.among(entry.place for entry in (*before, *after)))
    if devices and not places:
        raise InputError(f"neither side has a device with {devices[0]!r} in its name")
    change = compare_tables(*(Table(entry for entry in side if entry.place in places) for side in (before, after)))
    return Diff(str(old), str(new), change, [each for each in held_before + held_after if each.place in places])


def render(found: Diff | Comparison, format: str) -> str:
    if format not in FORMATS:
        raise InputError(f"there is no format {format!r}; choose from {', '.join(FORMATS)}")
    if format == "json":
        return fields.dumps(found if isinstance(found, Comparison) else _fields(found)) + "\n"
    style = STYLES[format]
    return "\n\n".join(_paragraphs(found, style) if isinstance(found, Diff) else _compared(found, style)) + "\n"


def _last_two_runs(database: Database) -> tuple[str, str]:
    """The last run, and the one whose table it found. Merged runs count only where this database has no past."""
    runs = history.runs(database)
    for among in ([run for run in runs if not run.is_merged], [run for run in runs if run.command != "merge"], runs):
        if earlier := [run for run in among[:-1] if run.accepted]:
            return earlier[-1].uuid, among[-1].uuid
    count = wording.count(sum(bool(run.accepted) for run in runs), "run")
    raise InputError(f"{database.name} has {count} that put rows in force; a diff needs 2")


def _is_run(side: Side) -> bool:
    return isinstance(side, str) and bool(re.fullmatch(r"[0-9a-f][0-9a-f-]*", side)) and not Path(side).is_file()


def _side(side: Side, db: Location) -> tuple[Table, list[Decision]]:
    if _is_run(side):
        with (database := Database(db)).reading() as connection:
            held_back = decisions.run_end(connection, str(side), database.name).held_back
        return store.table_after(database, str(side)), list(held_back.values())
    path = Path(side).expanduser()
    if side != query.SHIPPED and (not path.exists() or path.is_dir()):
        raise InputError(f"{os.fspath(side)!r} is neither a table file nor a run; `gemmtune runs` lists the runs")
    return query.read_table(side), []


def _device(table: Table, name: str) -> Device:
    found = {entry.device for entry in query.among(table, Selectors.of({"device": name}))}
    if len(found) != 1:
        names = "; ".join(sorted({entry.device.name for entry in table}))
        raise InputError(f"{len(found)} devices have {name!r} in their names; choose from: {names}")
    return found.pop()


def _fields(found: Diff) -> dict[str, object]:
    change = found.change
    changed = [
        fields.of_place(*each.entry.place)
        | {"ranges": each.ranges, "versions": each.versions, "edited": each.edited}
        | ({"order": each.order} if each.order else {})
        for each in change.changed
    ]
    added, removed = ([fields.of_place(*each.place) for each in entries] for entries in (change.added, change.removed))
    listed = {"changed": changed, "added": added, "removed": removed, "unchanged": change.unchanged}
    return {"old": found.old, "new": found.new, **listed, "held_back": found.held_back}


def _paragraphs(found: Diff, style: Style) -> Iterator[str]:
    change = found.change
    counts = f"{len(change.changed)} changed, {len(change.added)} added, {len(change.removed)} removed"
    yield f"Shapes from {style.name(found.old)} to {style.name(found.new)}: {counts}, {change.unchanged} unchanged"
    if reordered := sum(bool(each.order) for each in change.changed):
        yield f"The order of summation changed for {wording.count(reordered, 'shape')}, which alters every result"
    for run in dict.fromkeys(each.run for each in found.held_back):
        yield f"{style.heading}Held back by run {run[:8]}, and shown here as if accepted"
        yield "\n".join(f"- {style.name(why)}" for each in found.held_back if each.run == run for why in each.reasons)
    for title, entries in (("Added", change.added), ("Removed", change.removed)):
        if entries:
            yield style.heading + title
            yield "\n".join(f"- {style.place(*entry.place)}{_order_note(entry, style)}" for entry in entries)
    for each in change.changed:
        yield style.heading + style.place(*each.entry.place)
        yield from _entry_paragraphs(each, style)


def _order_note(entry: Entry, style: Style) -> str:
    """Without the entry the fallback's order serves, which may be another."""
    return f", with the order of summation {style.name(order)}" if (order := order_of(entry)) else ""


def _entry_paragraphs(change: EntryChange, style: Style) -> Iterator[str]:
    notes = [f"- {each.part}: {style.name(each.old)} -> {style.name(each.new)}" for each in change.versions]
    if order := change.order:
        notes.append(
            f"- order of summation: {style.name(order.old or 'unknown')} -> {style.name(order.new or 'unknown')}"
        )
    if change.edited:
        notes.append(f"- kernel source changed: {', '.join(map(style.name, change.edited))}")
    if notes:
        yield "\n".join(notes)
    lines = [
        [
            *(each.span, style.config(each.old), style.config(each.new)),
            "" if each.slowdown is None else f"{wording.change(each.slowdown)} at M={each.measured_m}",
        ]
        for each in change.ranges
    ]
    if lines:
        yield style.table([["M", "old", "new", "time / baseline"], *lines])


def _compared(found: Comparison, style: Style) -> Iterator[str]:
    first, second = style.name(found.first.name), style.name(found.second.name)
    yield f"{second} against {first}: {wording.count(len(found.shapes), 'shape')} on both"
    for name, keys in ((first, found.only_first), (second, found.only_second)):
        if keys:
            yield f"{style.heading}Only on {name}"
            yield "\n".join(f"- {style.name(key)}" for key in keys)
    for shape in found.shapes:
        mean = f"time {wording.change(shape.ratio)}" if shape.ratio else "no M was measured on both"
        yield f"{style.heading}{style.name(shape.key)}: {mean}"
        lines = [[each.span, style.config(each.first), style.config(each.second), "", ""] for each in shape.ranges]
        for line, each in zip(lines, shape.ranges, strict=True):
            if each.ratio:
                line[3] = f"{each.first_us:.1f} -> {each.second_us:.1f}"
                line[4] = f"{wording.change(each.ratio)} at M={each.measured_m}"
        yield style.table([["M", first, second, "us", "time"], *lines])
