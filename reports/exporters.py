"""Writes a table in each format. Equal data gives equal bytes."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path

from gemmtune.db import query
from gemmtune.db.connection import DEFAULT_LOCATION, Location, sqlite_path
from gemmtune.kernels.core import table_file
from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.files import write_atomically
from gemmtune.kernels.core.problem import FieldValue
from gemmtune.kernels.core.table import Table
from gemmtune.reports.cpp_header import to_cpp
from gemmtune.reports.csv_table import to_csv

FORMATS: Mapping[str, Callable[[Table], str]] = {"json": table_file.dumps, "csv": to_csv, "cpp": to_cpp}
_HEADER_SUFFIXES = ("h", "hh", "hpp", "hxx", "cuh")


def export(
    output: str | os.PathLike[str] | None = None,
    db: Location = DEFAULT_LOCATION,
    format: str | None = None,
    run: str | None = None,
    namespace: str | None = None,
    **selectors: FieldValue | None,
) -> str:
    """The accepted rows as text, which also replaces `output`, if given, atomically.

    The format is `format`, else the one that `output`'s suffix names, else JSON. With `run`, the rows are
    those in force when that run ended. `namespace` is that of a C++ header. The selectors are `best_config`'s.
    """
    path = None if output is None else checked_output(output, db)
    suffix = path.suffix[1:].lower() if path else ""
    name = format or (suffix if suffix in FORMATS else "cpp" if suffix in _HEADER_SUFFIXES else "json")
    if name not in FORMATS:
        raise InputError(f"there is no format {name!r}; choose from {', '.join(FORMATS)}")
    if namespace is not None and name != "cpp":
        raise InputError(f"only the format cpp has a namespace, and this is {name}")
    table = query.select(db, selectors, run=run)
    text = FORMATS[name](table) if namespace is None else to_cpp(table, namespace)
    if path:
        write_atomically(path, text.encode())
    return text


def checked_output(output: str | os.PathLike[str], db: Location) -> Path:
    """Refuses a path that cannot or must not be replaced, before any work is spent on it."""
    path = Path(output).expanduser()
    if path.resolve() == sqlite_path(db):
        raise InputError(f"the output {path} would overwrite the database")
    if path.exists() and not path.is_file():
        raise InputError(f"the output {path} is not a regular file")
    try:
        table_file.read(path)
    except table_file.NewerTableError:
        raise
    except (InputError, OSError):
        pass  # Anything else may be replaced.
    if not os.access(path.parent, os.W_OK | os.X_OK):
        raise InputError(f"the folder of the output {path} does not exist or cannot be written")
    return path
