"""The `gemmtune` command."""

import contextlib
import functools
import io
import logging
import signal
import sys
import warnings
from collections.abc import Iterator
from typing import Any, NoReturn

import typer

from gemmtune.db.connection import hide_passwords
from gemmtune.kernels.core.errors import CompileError, InputError, NotTunedError, TuningError
from gemmtune.reports import wording
from gemmtune.tuner.cli import ck, measuring, nightly, querying, reporting, running, shapes

app = typer.Typer(
    help="Tunes quantized GEMM kernels, and exports the tables that their dispatcher reads.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    shapes.shapes,
    measuring.tune,
    querying.best,
    querying.export,
    running.run,
    measuring.bench,
    measuring.verify,
    nightly.nightly,
    reporting.report,
    reporting.diff,
    reporting.runs,
    querying.merge,
):
    app.command()(command)
app.add_typer(ck.app)


@app.callback()
def _before_any_command(context: typer.Context) -> None:
    context.with_resource(_plain_warnings())


# Typer does not export the class, and its releases differ in where it lives.
UsageError: Any = typer.BadParameter.__base__


def main(arguments: list[str] | None = None) -> NoReturn:
    """A user's mistake exits with 2, and a query or check that fails with 1."""
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))  # Unwind, as for Ctrl-C.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        sys.exit(app(arguments or sys.argv[1:] or ["--help"], prog_name="gemmtune", standalone_mode=False) or 0)
    except UsageError as error:
        _fail(error.format_message(), 2)
    except (InputError, OSError) as error:
        _fail(str(error), 2)
    except (NotTunedError, TuningError, CompileError) as error:
        _fail(str(error), 1)


@contextlib.contextmanager
def _plain_warnings() -> Iterator[None]:
    """Prints each distinct warning once, as one line, without Python's source location."""
    log, handler = logging.getLogger("gemmtune"), _WarningLines(logging.WARNING)
    say_once = functools.cache(_say)
    with warnings.catch_warnings():
        warnings.simplefilter("always", UserWarning)
        warnings.showwarning = lambda message, *_, **__: say_once(f"warning: {message}")
        log.addHandler(handler)
        try:
            yield
        finally:
            log.removeHandler(handler)


class _WarningLines(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _say(f"warning: {record.getMessage()}")


def _fail(message: str, status: int) -> NoReturn:
    _say(message)
    sys.exit(status)


def _say(message: str) -> None:
    print("gemmtune:", *map(wording.printable, hide_passwords(message).splitlines()), file=sys.stderr)
