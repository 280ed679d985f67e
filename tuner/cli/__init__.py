"""The `gemmtune` command."""

import sys

import typer

from gemmtune.kernels.errors import CompileError, InputError, NotTunedError, TuningError
from gemmtune.tuner.cli import measuring, querying

app = typer.Typer(
    help="Tunes quantized GEMM kernels, and exports the tables that their dispatcher reads.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (measuring.tune, querying.best, querying.export, measuring.bench, measuring.verify):
    app.command()(command)


def main(arguments: list[str] | None = None) -> None:
    """A user's mistake exits with 2, and a query or check that fails with 1."""
    try:
        app(arguments, prog_name="gemmtune")
    except (InputError, OSError, NotTunedError, TuningError, CompileError) as error:
        print("gemmtune:", *str(error).splitlines(), file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError | OSError) else 1)
