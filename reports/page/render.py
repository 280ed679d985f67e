"""The report: one HTML file that needs nothing else."""

import os
import statistics
from typing import Any

from gemmtune.db.connection import DEFAULT_LOCATION, Database, Location
from gemmtune.kernels.core.files import write_atomically
from gemmtune.kernels.core.problem import MEMORY_BOUND_ROWS
from gemmtune.kernels.core.table import Table
from gemmtune.reports import wording
from gemmtune.reports.outputs import check_nothing_lost, checked_output
from gemmtune.reports.page import charts, roofline
from gemmtune.reports.page.findings import Findings, gather


def report(output: str | os.PathLike[str], db: Location = DEFAULT_LOCATION, **selectors: Any) -> None:
    """Replaces `output`, atomically, with the HTML report. The selectors are `best_config`'s.

    Raises LookupError if they match neither a tuned shape nor a failure.
    """
    path = checked_output(output, db)
    findings = gather(db, selectors)
    check_nothing_lost(path, Table(), Database(db), way_out="name another file")
    write_atomically(path, _render(findings).encode())


def _render(findings: Findings) -> str:
    import jinja2  # Slow to import, and queries do not need it.

    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("gemmtune.reports"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(change=wording.change, counted=wording.count, geomean=statistics.geometric_mean)
    return templates.get_template("report.html").render(
        findings=findings,
        draw=charts.draw,
        read_only_m=MEMORY_BOUND_ROWS,
        compute_bound_m=roofline.COMPUTE_BOUND_M,
        compute_bound_flops_per_byte=roofline.COMPUTE_BOUND_FLOPS_PER_BYTE,
    )
