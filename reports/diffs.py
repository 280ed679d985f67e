"""Compares two tables or runs, as text or Markdown."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from gemmtune.db import store
from gemmtune.db.connection import DEFAULT_LOCATION, Database, Location
from gemmtune.kernels.core import table_file
from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.problem import Config
from gemmtune.kernels.core.table import Entry, Table
from gemmtune.reports import history, wording
from gemmtune.reports.changes import EntryChange, TableChange, compare_tables

Side = str | os.PathLike[str]
Cells = Sequence[Sequence[str]]


@dataclass(frozen=True)
class Style:
    name: Callable[[object], str]  # makes text from a user's file inert
    heading: str
    table: Callable[[Cells], str]


def diff(
    old: Side | None = None, new: Side | None = None, db: Location = DEFAULT_LOCATION, format: str = "text"
) -> str:
    """What changed from `old` to `new`, as `text` or `markdown`.

    Each side is a table file or a unique start of a run's uuid. With neither, the last two runs that put rows in force.
    """
    if format not in STYLES:
        raise InputError(f"there is no format {format!r}; choose from {', '.join(STYLES)}")
    if old is None and new is None:
        old, new = _last_two_runs(Database(db))
    if old is None or new is None:
        raise InputError("give two tables or runs to compare, or none for the last two runs")
    change = compare_tables(_table(old, db), _table(new, db))
    return "\n\n".join(_paragraphs(os.fspath(old), os.fspath(new), change, STYLES[format])) + "\n"


def _last_two_runs(database: Database) -> tuple[str, str]:
    runs = history.runs(store.acceptances(database))
    if len(runs) < 2:
        raise InputError(
            f"{database.name} has {wording.count(len(runs), 'run')} that put rows in force; a diff needs 2"
        )
    return runs[-2].uuid, runs[-1].uuid


def _table(side: Side, db: Location) -> Table:
    path = Path(side).expanduser()
    if isinstance(side, str) and re.fullmatch(r"[0-9a-f][0-9a-f-]*", side) and not path.is_file():
        return store.table_after(Database(db), side)
    if not path.exists() or path.is_dir():
        raise InputError(f"{os.fspath(side)!r} is neither a table file nor a run; `gemmtune runs` lists the runs")
    return table_file.read(path)


def _paragraphs(old: str, new: str, change: TableChange, style: Style) -> Iterator[str]:
    counts = f"{len(change.changed)} changed, {len(change.added)} added, {len(change.removed)} removed"
    yield f"Shapes from {style.name(old)} to {style.name(new)}: {counts}, {change.unchanged} unchanged"
    for title, entries in (("Added", change.added), ("Removed", change.removed)):
        if entries:
            yield style.heading + title
            yield "\n".join(f"- {_place(entry, style)}" for entry in entries)
    for each in change.changed:
        yield style.heading + _place(each.entry, style)
        yield from _entry_paragraphs(each, style)


def _entry_paragraphs(change: EntryChange, style: Style) -> Iterator[str]:
    def config(each: Config) -> str:
        return f"{style.name(each.instance)} KBatch {each.kbatch}"

    notes = [f"- {each.part}: {style.name(each.old)} -> {style.name(each.new)}" for each in change.versions]
    if change.edited:
        notes.append(f"- kernel source changed: {', '.join(map(style.name, change.edited))}")
    if notes:
        yield "\n".join(notes)
    lines = [
        [
            *(each.span, config(each.old), config(each.new)),
            "" if each.slowdown is None else f"{wording.change(each.slowdown)} at M={each.measured_m}",
        ]
        for each in change.ranges
    ]
    if lines:
        yield style.table([["M", "old", "new", "time / baseline"], *lines])


def _place(entry: Entry, style: Style) -> str:
    return f"{style.name(entry.key)} on {style.name(entry.device.name)}"


def _columns(lines: Cells) -> str:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(["", *map(str.ljust, line, widths)]).rstrip() for line in lines)


def _markdown_table(lines: Cells) -> str:
    # A bar ends a cell even inside a code span.
    head, *body = ([cell.replace("|", r"\|") for cell in line] for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in (head, ["---"] * len(head), *body))


def _code_span(name: object) -> str:
    """Unlike backslashes, a code span also keeps links, mentions and emoji from being found in the name."""
    text = wording.printable(name) or " "
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"


STYLES: Mapping[str, Style] = {
    "text": Style(wording.printable, "", _columns),
    "markdown": Style(_code_span, "### ", _markdown_table),
}
