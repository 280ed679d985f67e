"""The commands that change what is in force without tuning. Only `pin` runs a kernel."""

import warnings
from typing import Annotated

from typer import Argument, Option

from gemmtune.db import overrides, query, store
from gemmtune.db.connection import DEFAULT_LOCATION, Database
from gemmtune.db.editor import Changes
from gemmtune.db.merging import merge as merge_databases
from gemmtune.db.selectors import Selectors, describe
from gemmtune.kernels.core.problem import Config
from gemmtune.reports import fields, wording
from gemmtune.tuner.cli import options
from gemmtune.tuner.cli.options import selecting
from gemmtune.tuner.shapes.operation import DEFAULT_OP, operation
from gemmtune.tuner.shapes.presets import parse_shape

Run = Annotated[str, Argument(metavar="RUN", help="The start of a run's uuid; `gemmtune runs` lists them.")]
Shape = Annotated[str, Argument(metavar="NxK", help="The weights' shape, such as 8192x29696.")]
OnlyShape = Annotated[str | None, Option("--shape", metavar="NxK", help="Only this shape.")]
Reason = Annotated[str, Option(metavar="TEXT", help="Why, for whoever reads `gemmtune rules` later.")]


@selecting
def rollback(run: Run, selectors: Selectors, shape: OnlyShape = None, db: options.Db = DEFAULT_LOCATION) -> None:
    """Put the table back as an earlier run left it.

    Name the last good run, not the bad one. What it undoes is not tuned again until the software or the kernels change.
    """
    _print(overrides.rollback(Database(db), run, _narrowed(selectors, shape)))


@selecting
def accept(run: Run, selectors: Selectors, shape: OnlyShape = None, db: options.Db = DEFAULT_LOCATION) -> None:
    """Put in force the rows that the gate held back.

    They are the very rows that `gemmtune diff` and `gemmtune export --run RUN` show. Nothing is tuned again.
    """
    _print(overrides.accept(Database(db), run, _narrowed(selectors, shape)))


@selecting
def import_table(
    table: Annotated[str, Argument(metavar="TABLE", help="A table file, or `shipped`.")],
    selectors: Selectors,
    shape: OnlyShape = None,
    db: options.Db = DEFAULT_LOCATION,
) -> None:
    """Put a table file's entries in force.

    Other entries stay. Tuning may still replace a row by beating it; `gemmtune pin` keeps one for good.
    """
    entries = query.select(db, _narrowed(selectors, shape), table=table)
    _print(overrides.import_table(Database(db, create=True), entries))


@selecting
def pin(
    shape: Shape,
    m: Annotated[str, Option("--m", metavar="RANGE", help="One range of M, such as 16, 1-16 or 129+.")],
    instance: Annotated[str, Option(metavar="NAME", help="`gemmtune run M N K --list` names them.")],
    selectors: Selectors,
    kbatch: Annotated[int, Option(help="The most parts to split K into.")] = 1,
    kernel: options.Kernel = None,
    reason: Reason = "",
    db: options.Db = DEFAULT_LOCATION,
) -> None:
    """Keep a config of your choice in force.

    It is first checked and timed on this machine's device. `gemmtune explain` then shows what it costs.
    """
    from gemmtune.tuner.tuning import pinning

    if kernel is not None:
        selectors = Selectors(selectors.values | {"op": operation(str(selectors.values.get("op", DEFAULT_OP)), kernel)})
    _print(pinning.pin(db, _narrowed(selectors, shape), m, Config(instance, kbatch), reason))


@selecting
def deny(
    pattern: Annotated[str, Argument(metavar="PATTERN", help="An instance's name, where * stands for any text.")],
    selectors: Selectors,
    shape: OnlyShape = None,
    reason: Reason = "",
    db: options.Db = DEFAULT_LOCATION,
) -> None:
    """Bar some instances from every row.

    Rows that use one get their runner-up at once, and the next nightly run tunes them again.
    """
    changes = overrides.deny(Database(db), pattern, _narrowed(selectors, shape), reason)
    if changes.added and not changes.entries:
        warnings.warn(f"no row in force has an instance whose whole name fits {pattern!r}", stacklevel=1)
    _print(changes)


@selecting
def forget(shape: Shape, selectors: Selectors, reason: Reason = "", db: options.Db = DEFAULT_LOCATION) -> None:
    """Take a shape's entries out of force.

    Their history stays. They are not tuned or merged in again until the rule is lifted, which brings them back.
    """
    _print(overrides.forget(Database(db), _narrowed(selectors, shape), reason))


def rules(
    remove: Annotated[
        list[str] | None, Option(metavar="ID", help="Lift this rule, or all that this run set; may be repeated.")
    ] = None,
    db: options.Db = DEFAULT_LOCATION,
    as_json: options.Json = False,
) -> None:
    """List or lift what pin, deny, forget and rollback have set."""
    if remove:
        changes = overrides.lift(Database(db), remove)
        print(fields.dumps(changes.lifted)) if as_json else _print(changes)
    elif as_json:
        print(fields.dumps(store.rules(Database(db)).stored))
    else:
        lines = [f"{each}, since {each.since:%Y-%m-%d}" for each in store.rules(Database(db))]
        print(*map(wording.printable, lines or ["No rule stands"]), sep="\n")


def merge(
    sources: Annotated[list[str], Argument(metavar="DATABASE...", help="Files or URLs, which are only read.")],
    db: options.Db = DEFAULT_LOCATION,
) -> None:
    """Copy other databases' history and rules into --db.

    Their rows come into force where --db has none, or where they were measured to be faster.
    """
    added = merge_databases(sources, db)
    counts = map(wording.count, (added.runs, added.measurements, added.selections), ("run", "measurement", "selection"))
    print("Added {}, {} and {}".format(*counts))
    for place in dict.fromkeys(added.kept):
        print(wording.printable(f"Kept rows that the merged ones did not beat: {describe(*place)}"))
    if added.changes:
        _print(added.changes)


def _narrowed(selectors: Selectors, shape: str | None) -> Selectors:
    if shape is None:
        return selectors
    n, k = parse_shape(shape)
    return Selectors(selectors.values | {"n": n, "k": k})


def _print(changes: Changes) -> None:
    lines = [
        *(f"Lifted {each}" for each in changes.lifted),
        *(f"Set {each}" for each in changes.added),
        *(f"{'Changed' if entry else 'Out of force'}: {describe(*place)}" for place, entry in changes.entries.items()),
    ]
    advice = "; `gemmtune export` or the next nightly run writes the table file" if changes.entries else ""
    print(*map(wording.printable, lines), f"Run {changes.run}{advice}" if changes else "Nothing changed", sep="\n")
