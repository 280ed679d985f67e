"""The command for cron and CI."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from gemmtune.tuner.cli import options


def nightly(
    job_path: Annotated[Path, Argument(metavar="JOB.toml")],
    dry_run: Annotated[bool, Option("--dry-run", help="Only say what would be done, and why.")] = False,
    retry_failed: options.RetryFailed = False,
    accept_regressions: Annotated[bool, Option("--accept-regressions", help="Publish even if slower.")] = False,
    db: Annotated[str | None, Option(metavar="FILE|URL", help="In place of the job's database.")] = None,
) -> None:
    """Tune what is new or stale, gate it, and publish. Exits with 0 for success, 1 for failure, 3 for regression."""
    from gemmtune.tuner.nightly import job_file, nightly_run

    job = job_file.read(job_path, db)
    if dry_run:
        print("\n".join(nightly_run.dry_run(job, retry_failed=retry_failed)) or "Nothing is new or stale")
        return
    summary = nightly_run.run_night(
        job, retry_failed=retry_failed, accept_regressions=accept_regressions, progress=True
    )
    counts = f"{len(summary.tuned)} tuned, {len(summary.published)} published, {summary.cells_left} values of M left"
    print(f"{summary.status}: {counts}", *summary.errors, *summary.regressions, sep="\n")
    raise Exit(nightly_run.EXIT_STATUSES[summary.status])
