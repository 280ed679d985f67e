"""The `gemmtune` command."""

import contextlib
import functools
import io
import logging
import signal
import sys
import warnings
from collections.abc import Iterator
from typing import Annotated, Any, NoReturn

import typer

from gemmtune.db.connection import hide_passwords
from gemmtune.kernels.core.errors import CompileError, InputError, NotTunedError, TuningError
from gemmtune.reports import wording
from gemmtune.tuner.cli import ck, measuring, nightly, overrides, querying, reporting, running, shapes

app = typer.Typer(
    help="Tunes quantized GEMM kernels, and exports the tables that their dispatcher reads.",
    epilog="To begin, without a GPU too: gemmtune tune --preset demo -o table.json",
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
# In the order of --help: tuning, queries, overrides and checks.
for command in (
    *(shapes.shapes, measuring.tune, nightly.nightly),
    *(querying.best, querying.explain, querying.export, reporting.runs, reporting.diff, reporting.report),
    *(overrides.rollback, overrides.accept, overrides.import_table, overrides.pin, overrides.deny, overrides.forget),
    *(overrides.rules, overrides.merge),
    *(running.run, measuring.bench, measuring.verify),
):
    app.command(command.__name__.partition("_")[0])(command)
app.add_typer(ck.app)


def _print_version(is_wanted: bool) -> None:
    if is_wanted:
        from importlib import metadata

        print("gemmtune", next((each.version for each in metadata.distributions(name="gemmtune")), "(not installed)"))
        raise typer.Exit


@app.callback()
def _before_any_command(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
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
        _fail(wording.cause(error), 2)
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
