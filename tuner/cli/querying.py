"""The commands that need only a database. They never import torch."""

import dataclasses
import json
from typing import Annotated

from typer import Argument, Option

from gemmtune import db as database
from gemmtune import reports
from gemmtune.db.connection import DEFAULT_LOCATION
from gemmtune.db.merging import merge as merge_databases
from gemmtune.reports.cpp_header import DEFAULT_NAMESPACE
from gemmtune.reports.exporters import FORMATS
from gemmtune.tuner.cli import options


def best(
    m: Annotated[int, Argument(metavar="M")],
    n: Annotated[int, Argument(metavar="N")],
    k: Annotated[int, Argument(metavar="K")],
    db: options.Db = DEFAULT_LOCATION,
    op: options.OnlyOp = None,
    device: options.OnlyDevice = None,
    dtype: options.OnlyDtype = None,
    group_size: options.OnlyGroupSize = None,
    zero_points: options.OnlyZeroPoints = None,
    fields: options.Fields = None,
    as_json: options.Json = False,
) -> None:
    """Print the best config for one problem."""
    found = database.best_config(
        m, n, k, db, op=op, device=device, **options.key_fields(dtype, group_size, zero_points, fields)
    )
    if as_json:
        print(json.dumps(dataclasses.asdict(found)))
    elif found.time_us is None:
        print(f"{found.config} on {found.device}: the default, since this M was not tuned")
    else:
        print(f"{found.config} on {found.device}: {found.time_us} us at M={found.measured_m}")


def export(
    db: options.Db = DEFAULT_LOCATION,
    output: options.Output = None,
    format: Annotated[str | None, Option(help=f"One of {', '.join(FORMATS)}. By default the file's suffix.")] = None,
    run: Annotated[str | None, Option(help="The table as this run left it; `gemmtune runs` lists them.")] = None,
    namespace: Annotated[str | None, Option(help=f"A C++ header's; by default {DEFAULT_NAMESPACE}.")] = None,
    op: options.OnlyOp = None,
    device: options.OnlyDevice = None,
    dtype: options.OnlyDtype = None,
    group_size: options.OnlyGroupSize = None,
    zero_points: options.OnlyZeroPoints = None,
    fields: options.Fields = None,
) -> None:
    """Write the chosen rows as a table or a C++ header, to a file or to standard output."""
    selectors = options.key_fields(dtype, group_size, zero_points, fields)
    text = reports.export(output, db, format, run, namespace, op=op, device=device, **selectors)
    if output is None:
        print(text, end="")


def merge(sources: Annotated[list[str], Argument(metavar="DATABASE...")], db: options.Db = DEFAULT_LOCATION) -> None:
    """Copy into --db whatever it lacks from other databases."""
    added = merge_databases(sources, db)
    print(f"Added {added.runs} runs, {added.measurements} measurements and {added.selections} selections")
