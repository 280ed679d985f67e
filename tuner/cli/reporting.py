"""The commands that show people what was tuned, and what changed. They never import torch."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from gemmtune import reports
from gemmtune.db.connection import DEFAULT_LOCATION, Database
from gemmtune.db.decisions import Decision
from gemmtune.db.selectors import Selectors
from gemmtune.kernels.core.errors import NotTunedError
from gemmtune.reports import diffs, fields, history, wording
from gemmtune.tuner.cli import options
from gemmtune.tuner.cli.options import selecting


@selecting
def report(
    selectors: Selectors,
    db: options.Db = DEFAULT_LOCATION,
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="The page to write.")] = Path("report.html"),
) -> None:
    """Write charts, changes and failures as one HTML file."""
    reports.report(output, db, **selectors.values)


def diff(
    old: Annotated[
        str | None, Argument(metavar="OLD", help="A table file, `shipped`, or the start of a run's uuid.")
    ] = None,
    new: Annotated[str | None, Argument(metavar="NEW", help="The same.")] = None,
    db: options.Db = DEFAULT_LOCATION,
    device: Annotated[
        list[str] | None, Option(metavar="NAME", help="Only this device. Give it twice to compare two devices.")
    ] = None,
    format: Annotated[str, Option(help=f"One of {', '.join(diffs.FORMATS)}.")] = "text",
    as_json: options.Json = False,
    exit_code: Annotated[bool, Option("--exit-code", help="Exit with 1 if anything differs.")] = False,
) -> None:
    """Compare two tables, runs or devices.

    By default it shows what the last run changed, or held back.
    """
    found = diffs.difference(old, new, db, device or ())
    print(diffs.render(found, "json" if as_json else format), end="")
    if exit_code and found:
        raise Exit(1)


def runs(db: options.Db = DEFAULT_LOCATION, as_json: options.Json = False) -> None:
    """List the runs that changed or held back anything, oldest first."""
    if not (found := history.runs(database := Database(db))):
        raise NotTunedError(f"{database.name} has nothing tuned")
    if as_json:
        print("[", ",\n".join(fields.dumps(_fields(run), indent=None) for run in found), "]", sep="\n")
    else:
        print(*(wording.printable(_line(run)) for run in found), sep="\n")


def _fields(run: history.RunSummary) -> dict[str, object]:
    head = {"run": run.uuid, "command": run.command, "date": run.at, "merged": run.is_merged}
    entries = {"accepted": [fields.of_place(*each.place) for each in run.accepted], "held_back": run.held_back}
    return head | entries | {"rules_set": run.added, "rules_lifted": run.lifted}


def _line(run: history.RunSummary) -> str:
    parts = [_shapes(run.accepted)] if run.accepted else []
    parts += [f"held back {_shapes(run.held_back)}"] if run.held_back else []
    for verb, rules in (("set", run.added), ("lifted", run.lifted)):
        parts += [f"{verb}: {rules[0]}" if len(rules) == 1 else f"{verb} {len(rules)} rules"] if rules else []
    reasons = [reason for each in run.held_back for reason in each.reasons]
    parts += [reasons[0] + (f" (and {len(reasons) - 1} more reasons)" if reasons[1:] else "")] if reasons else []
    command = f"  [{run.command}]" if run.command else ""
    return f"{run.uuid}  {run.at:%Y-%m-%d %H:%M} UTC  {'; '.join(parts)}{command}"


def _shapes(decisions: Sequence[Decision]) -> str:
    return (
        f"{wording.count(len(decisions), 'shape')} on {', '.join(sorted({each.place[1].name for each in decisions}))}"
    )
