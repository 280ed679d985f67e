"""Keeps a command from replacing a file that holds the only copy of something."""

import os
import re
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path

from gemmtune.db import store
from gemmtune.db.connection import Database, Location, sqlite_path
from gemmtune.db.selectors import describe
from gemmtune.kernels.core import table_file
from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.table import Entry, Table
from gemmtune.reports import history

SQLITE_HEADER = b"SQLite format 3\0"
_FORMAT_FIELD = re.compile(rf'"format"\s*:\s*"{table_file.FORMAT}"'.encode())
ANY_M = 0  # stands for an entry that has no measured row


def checked_output(output: str | os.PathLike[str], db: Location) -> Path:
    """Refuses a path that cannot or must not be replaced, before any work is spent on it."""
    path = Path(output).expanduser()
    if path.resolve() == sqlite_path(db):
        raise InputError(f"the output {path} would overwrite the database")
    if path.exists() and not path.is_file():
        raise InputError(f"the output {path} is not a regular file")
    if not os.access(path.parent, os.W_OK | os.X_OK):
        raise InputError(f"the folder of the output {path} does not exist or cannot be written")
    if _start(path).startswith(SQLITE_HEADER):
        raise InputError(f"the output {path} would overwrite a database; name another file")
    try:
        table_file.read_known(path)
    except table_file.NewerTableError:
        raise
    except (InputError, OSError):
        pass  # Whether anything else may be replaced depends on what replaces it.
    return path


def is_among(output: Path, inputs: Iterable[Path]) -> bool:
    """A model's folder stands for its config."""
    return output.resolve() in {(each / "config.json" if each.is_dir() else each).resolve() for each in inputs}


def is_table(path: Path) -> bool:
    """Also one that is damaged."""
    return bool(_FORMAT_FIELD.search(_start(path).replace(b"\0", b"")))  # UTF-16 has the zeros.


def table_in(path: Path, force: bool = False) -> Table:
    """Empty if the file is missing or no table. One that cannot be read whole is refused, since rows would be lost."""
    if not is_table(path):
        return Table()
    try:
        table, unknown_ops = table_file.read_known(path)
    except InputError as error:
        if force:
            return Table()
        raise InputError(f"{error}. Mend or remove that table, or replace it with --force") from None
    if unknown_ops and not force:
        raise InputError(f"{path} has entries of the unknown operation {min(unknown_ops)!r}; drop them with --force")
    return table


def foreign_entries(path: Path, new: Table, database: Database | None) -> list[Entry]:
    """Those in the file that are neither in the table that replaces it nor in the database's history."""
    kept = {entry.place: entry for entry in new}
    others = [entry for entry in table_in(path) if kept.get(entry.place) != entry]
    return store.unknown_entries(database, others) if database else others


def check_nothing_lost(
    path: Path,
    new: Table,
    database: Database | None,
    will_tune: Callable[[Entry, int], bool] | None = None,
    way_out: str = "drop them with --force",
) -> None:
    """Foreign entries may be replaced, but not dropped, nor the M that they measured left unmeasured."""
    kept = {entry.place: entry for entry in new}

    def is_replaced(entry: Entry, m: int) -> bool:
        is_kept = entry.place in kept and (m == ANY_M or kept[entry.place].row(m).timing)
        return bool(is_kept or (will_tune and will_tune(entry, m)))

    foreign = foreign_entries(path, new, database)
    measured = ((entry, [at.measured_m for at in history.timings(entry)] or [ANY_M]) for entry in foreign)
    if lost := [entry for entry, ms in measured if not all(is_replaced(entry, m) for m in ms)]:
        raise refusal(path, lost, way_out)
    if foreign and not will_tune:
        warnings.warn(f"{path} had other rows for {_some(foreign)}, which are replaced", stacklevel=1)


def warn_of_idle_routings(table: Table) -> None:
    """A call names no routing, so of several recordings only one serves, and not always the latest."""
    for entry in table:
        serving = table.entries_for(entry.key.as_called, entry.device)[0]
        if entry.key not in (entry.key.as_called, serving.key):
            shape, routing = f"{entry.key.n}x{entry.key.k}", serving.key.fields["routing"]
            way_out = f"`gemmtune forget {shape} --field routing={routing}` removes that one"
            warnings.warn(f"{describe(*entry.place)} will not serve, as another routing does; {way_out}", stacklevel=1)


def refusal(path: Path, lost: list[Entry], way_out: str) -> InputError:
    cause = f"{path} has rows that this database never held, for {_some(lost)}"
    return InputError(f"{cause}; keep them with `gemmtune import {path}`, or {way_out}")


def _some(entries: list[Entry]) -> str:
    return describe(*entries[0].place) + (f" and {len(entries) - 1} more" if entries[1:] else "")


def _start(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(table_file.MAX_FILE_MB << 20)
    except OSError:
        return b""
