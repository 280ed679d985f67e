"""Writes a table in each format. Equal data gives equal bytes."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from gemmtune.db import query
from gemmtune.db.connection import DEFAULT_LOCATION, Location, existing
from gemmtune.db.selectors import Selectors
from gemmtune.kernels.core import table_file
from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.files import write_atomically
from gemmtune.kernels.core.table import Table
from gemmtune.reports.cpp_header import to_cpp
from gemmtune.reports.csv_table import to_csv
from gemmtune.reports.moe_configs import to_sglang, to_vllm
from gemmtune.reports.outputs import check_nothing_lost, checked_output, warn_of_idle_routings

# A format gives one file's text, or the files of a folder by their paths within it.
Files = Mapping[str, bytes]


def _to_cpp_library(table: Table) -> Files:
    from gemmtune.reports.cpp_library.export import to_cpp_library  # It needs torch, as no other format does.

    return to_cpp_library(table)


FORMATS: Mapping[str, Callable[..., str | Files]] = {
    "json": table_file.dumps,
    "csv": to_csv,
    "cpp": to_cpp,
    "cpp-lib": _to_cpp_library,
    "vllm-moe": to_vllm,
    "sglang-moe": to_sglang,
}
_HEADER_SUFFIXES = ("h", "hh", "hpp", "hxx", "cuh")


def export(
    output: str | os.PathLike[str] | None = None,
    db: Location = DEFAULT_LOCATION,
    format: str | None = None,
    run: str | None = None,
    namespace: str | None = None,
    *,
    table: query.TableName | None = None,
    force: bool = False,
    **selectors: Any,
) -> str:
    """The rows in force as text, which also replaces `output`, if given, atomically.

    The format is `format`, else the one that `output`'s suffix names, else JSON. One that makes a folder returns the
    paths of its files. With `run`, the rows are those that the run left or held back. `namespace` is that of a C++
    header. `force` lets rows be dropped from an `output` that came from elsewhere. `table` and the selectors are
    `best_config`'s.
    """
    name = format or format_of(Path(output or ""))
    if name not in FORMATS:
        raise InputError(f"there is no format {name!r}; choose from {', '.join(FORMATS)}")
    if namespace is not None and name != "cpp":
        raise InputError(f"only the format cpp has a namespace, and this is {name}")
    selected = query.select(db, Selectors.of(selectors), run, table)
    content = FORMATS[name](selected) if namespace is None else FORMATS[name](selected, namespace)
    if not isinstance(content, str):
        if output is None:
            raise InputError(f"the format {name} makes a folder; name it with -o")
        return _write_folder(Path(output).expanduser(), content, db)
    if output is not None:
        path = checked_output(output, db)
        if not force:
            check_nothing_lost(path, selected if name == "json" else Table(), existing(db))
        write_atomically(path, content.encode())
        warn_of_idle_routings(selected)
    return content


def format_of(path: Path) -> str:
    suffix = path.suffix[1:].lower()
    return suffix if suffix in FORMATS else "cpp" if suffix in _HEADER_SUFFIXES else "json"


def _write_folder(folder: Path, files: Files, db: Location) -> str:
    """Other files in it stay."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"the output {folder} must be a folder")
    for name in files:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
    paths = {checked_output(folder / name, db): content for name, content in files.items()}
    for path, content in paths.items():
        write_atomically(path, content)
    return "".join(f"{path}\n" for path in paths)
