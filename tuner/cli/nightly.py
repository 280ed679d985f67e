"""The command for cron and CI."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from gemmtune.reports import fields, wording
from gemmtune.tuner.cli import display, options


def nightly(
    job_path: Annotated[Path, Argument(metavar="JOB.toml", help="The shapes to tune, and the files to write.")],
    dry_run: options.DryRun = False,
    retry_failed: options.RetryFailed = False,
    accept_regressions: Annotated[bool, Option("--accept-regressions", help="Publish even if slower.")] = False,
    force: options.Force = False,
    db: Annotated[str | None, Option(metavar="FILE|URL", help="In place of the job's database.")] = None,
    as_json: options.Json = False,
) -> None:
    """Tune what is new or stale, check it, and publish it.

    Exits with 0 for success, 1 for a failure, and 3 if slower rows were held back.
    """
    from gemmtune.tuner.nightly import job_file, nightly_run
    from gemmtune.tuner.nightly.summary import EXIT_STATUSES, record_refusal

    try:
        job = job_file.read(job_path, db)
    except Exception as error:
        if not dry_run:
            record_refusal(job_file.summary_path(job_path), error)
        raise
    if dry_run:
        display.steps(nightly_run.steps(job, retry_failed=retry_failed, force=force), as_json)
        return
    summary = nightly_run.run_job(job, (), retry_failed, accept_regressions, progress=True, force=force)
    counts = [f"{len(summary.tuned)} tuned", f"{len(summary.published)} published"]
    counts += [
        f"{len(own)} {what}" for what, own in (("held back", summary.held_back), ("removed", summary.removed)) if own
    ]
    lines = [f"{summary.status}: {', '.join(counts)}, {summary.cells_left} values of M left"]
    lines += [*summary.errors, *summary.regressions]
    if summary.status == "regression":
        lines.append(f"`gemmtune diff` shows the rows, and `gemmtune accept {summary.run}` publishes them")
    print(fields.dumps(summary) if as_json else "\n".join(map(wording.printable, lines)))
    raise Exit(EXIT_STATUSES[summary.status])
