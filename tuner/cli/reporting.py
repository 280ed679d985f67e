"""The commands that show people what was tuned, and what changed. They never import torch."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from gemmtune import reports
from gemmtune.db import store
from gemmtune.db.connection import DEFAULT_LOCATION, Database
from gemmtune.kernels.core.errors import NotTunedError
from gemmtune.reports import history, wording
from gemmtune.reports.diffs import STYLES
from gemmtune.tuner.cli import options


def report(
    db: options.Db = DEFAULT_LOCATION,
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="The page to write.")] = Path("report.html"),
    op: options.OnlyOp = None,
    device: options.OnlyDevice = None,
    dtype: options.OnlyDtype = None,
    group_size: options.OnlyGroupSize = None,
    zero_points: options.OnlyZeroPoints = None,
    fields: options.Fields = None,
) -> None:
    """Write charts, changes and failures as one HTML file."""
    reports.report(output, db, op=op, device=device, **options.key_fields(dtype, group_size, zero_points, fields))


def diff(
    old: Annotated[str | None, Argument(metavar="[OLD]", help="A table file, or the start of a run's uuid.")] = None,
    new: Annotated[str | None, Argument(metavar="[NEW]", help="The same.")] = None,
    db: options.Db = DEFAULT_LOCATION,
    format: Annotated[str, Option(help=f"{' or '.join(STYLES)}.")] = "text",
) -> None:
    """Compare two tables or runs; by default the last two runs."""
    print(reports.diff(old, new, db, format), end="")


def runs(db: options.Db = DEFAULT_LOCATION) -> None:
    """List the runs that put rows in force, oldest first."""
    database = Database(db)
    found = history.runs(store.acceptances(database))
    if not found:
        raise NotTunedError(f"{database.name} has nothing tuned")
    for run in found:
        devices = wording.printable(", ".join(run.devices))
        print(f"{run.uuid}  {run.at:%Y-%m-%d %H:%M} UTC  {wording.count(run.entries, 'shape')} on {devices}")
