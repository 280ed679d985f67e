"""What the commands print. Results go to standard output, and progress to standard error."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, TypeVar

from rich import box
from rich.console import Console
from rich.table import Column, Table

from gemmtune.kernels.core.table import Entry
from gemmtune.reports import fields, wording
from gemmtune.tuner.tuning.progress import tracked

if TYPE_CHECKING:
    from gemmtune.tuner.measure.worker import Verdict
    from gemmtune.tuner.selection.regret import Regret
    from gemmtune.tuner.tuning.steps import Step

T = TypeVar("T")
_TEXT_COLUMNS = {"shape", "instance", "range", "against", "best peer", "worst cell", "exhaustive"}


def collect(results: Iterable[T], total: int, title: str, key_of: Callable[[T], object]) -> list[T]:
    with contextlib.redirect_stdout(sys.stderr):  # Peers may print while they compile.
        return list(tracked(results, total, title, key_of))


def as_json(value: object) -> None:
    print(fields.dumps(value))


def steps(found: Sequence["Step"], in_json: bool) -> None:
    lines = [wording.printable(step) for step in found] or ["Nothing is new or stale"]
    print(fields.dumps(found) if in_json else "\n".join(lines))


def tuned(entries: Sequence[Entry]) -> None:
    for entry in entries:
        lines = [
            [
                *(row.span, row.config.instance, row.config.kbatch, at.measured_m),
                f"{at.time_us:.1f} ±{(at.high_us - at.low_us) / 2:.1f}",
                f"{entry.key.flops(at.measured_m) / at.time_us / 1e6:.3g}",
                f"{entry.key.traffic_bytes(at.measured_m) / at.time_us / 1e3:.4g}",
                f"{at.fallback_us / at.time_us:.2f}x",
            ]
            for row in entry.rows
            if (at := row.timing)
        ]
        columns = ["M", "instance", "KBatch", "at M", "us", "TFLOP/s", "GB/s", "gain"]
        print_table(f"{entry.key} on {entry.device.name}; gain is over the fallback", columns, lines)


def verdicts(found: Sequence["Verdict"], skipped_entries: int) -> None:
    faults = [each for each in found if each.fault]
    for each in faults:
        print(f"{each.key} {each.row}, {each.row.config}: {each.fault}")
    skipped = f"; entries that do not serve here, and were not checked: {skipped_entries}" if skipped_entries else ""
    print(f"{len(found) - len(faults)} of {len(found)} rows pass{skipped}")


def regrets(found: Sequence["Regret"], mean: float, worst: float) -> None:
    lines = [
        [f"{each.problem.key.n}x{each.problem.key.k}", each.problem.m, each.config, each.best, f"{each.loss:.1%}"]
        for each in found
    ]
    print_table("Loss against exhaustive search", ["shape", "M", "instance", "exhaustive", "loss"], lines)
    print(f"At {len(found)} values of M the loss is {mean:.1%} (geometric mean), and {worst:.1%} at worst")


def print_table(title: str, columns: Sequence[str], lines: Sequence[Sequence[object]]) -> None:
    if not lines:
        return
    headers = (Column(name, justify="left" if name in _TEXT_COLUMNS else "right", no_wrap=True) for name in columns)
    table = Table(*headers, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for line in lines:
        table.add_row(*map(str, line))
    console = Console(markup=False, highlight=False, emoji=False, width=200)  # A cut name would be of no use.
    console.print(title, table)
