"""The commands that look up what is in force. They never import torch."""

import json
from pathlib import Path
from typing import Annotated

from typer import Option

from gemmtune import reports
from gemmtune.db import best_config, query
from gemmtune.db.connection import DEFAULT_LOCATION
from gemmtune.db.selectors import Selectors
from gemmtune.reports import explanations, fields
from gemmtune.reports.cpp_header import DEFAULT_NAMESPACE
from gemmtune.reports.exporters import FORMATS
from gemmtune.tuner.cli import options
from gemmtune.tuner.cli.options import selecting

FromTable = Annotated[
    str | None, Option("--table", metavar="FILE|shipped", help="Read this table, in place of the database.")
]


@selecting
def best(
    m: options.M,
    n: options.N,
    k: options.K,
    selectors: Selectors,
    db: options.Db = DEFAULT_LOCATION,
    table: FromTable = None,
    as_json: options.Json = False,
) -> None:
    """Print the best config for one problem."""
    found = best_config(m, n, k, db, table=table, **selectors.values)
    if as_json:
        print(json.dumps({name: each for name, each in vars(found).items() if name != "params" or each is not None}))
    elif found.time_us is None:
        print(f"{found.config} on {found.device}: this M was not tuned, or not with today's software")
    else:
        print(f"{found.config} on {found.device}: {found.time_us} us at M={found.measured_m}")


@selecting
def explain(
    m: options.M,
    n: options.N,
    k: options.K,
    selectors: Selectors,
    db: options.Db = DEFAULT_LOCATION,
    as_json: options.Json = False,
) -> None:
    """Say why a problem has its config.

    It shows the run and the date, the rivals with their margins, and what any pin or denial costs.
    """
    m, n, k = query.sizes(m, n, k)
    found = explanations.explain(db, m, Selectors(selectors.values | {"n": n, "k": k}))
    print(fields.dumps(found) if as_json else "\n".join(explanations.lines(found)))


@selecting
def export(
    selectors: Selectors,
    db: options.Db = DEFAULT_LOCATION,
    output: Annotated[Path | None, Option("--output", "-o", metavar="PATH", help="By default standard output.")] = None,
    format: Annotated[str | None, Option(help=f"One of {', '.join(FORMATS)}. By default the file's suffix.")] = None,
    run: Annotated[str | None, Option(metavar="RUN", help="The table that this run left, or held back.")] = None,
    table: FromTable = None,
    namespace: Annotated[str | None, Option(help=f"For C++; by default {DEFAULT_NAMESPACE}.")] = None,
    force: options.Force = False,
) -> None:
    """Write the rows in force as a table, CSV, C++ or MoE configs."""
    text = reports.export(output, db, format, run, namespace, table=table, force=force, **selectors.values)
    if output is None:
        print(text, end="")
