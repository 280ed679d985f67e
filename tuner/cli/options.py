"""Options that several commands share."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from gemmtune.db.selectors import Selectors
from gemmtune.kernels.core.keys.moe import MoeKey
from gemmtune.kernels.core.keys.registry import KEY_TYPES, parse_field
from gemmtune.kernels.core.problem import FieldValue
from gemmtune.tuner.shapes.histogram import with_profile
from gemmtune.tuner.shapes.presets import PRESETS

Db = Annotated[str, Option(metavar="FILE|URL", help="The database: an SQLite file, or an SQLAlchemy URL.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Output = Annotated[Path | None, Option("--output", "-o", metavar="FILE", help="Also write the table to this file.")]
Force = Annotated[bool, Option("--force", help="Replace a table file even if it has rows that the database lacks.")]
DryRun = Annotated[bool, Option("--dry-run", help="Only say what would be done, and why.")]

M = Annotated[int, Argument(metavar="M", help="The rows of the input: the tokens of one call.")]
N = Annotated[int, Argument(metavar="N", help="The output features.")]
K = Annotated[int, Argument(metavar="K", help="The input features.")]

Preset = Annotated[str | None, Option(metavar="NAME", help=f"A set of shapes: {', '.join(PRESETS)}.")]
Shapes = Annotated[
    list[str] | None,
    Option("--shape", metavar="NxK", help="A weight shape, or a list of groups joined by +; may be repeated."),
]
Sources = Annotated[
    list[str] | None,
    Option("--shapes", metavar="FILE", help="A model, CSV or log to read shapes from; may be repeated."),
]
Tp = Annotated[str | None, Option("--tp", metavar="LIST", help="A model's tensor-parallel sizes, such as 1,2,4.")]
Unfused = Annotated[bool, Option("--unfused", help="Keep a model's q, k and v apart, and its gate and up.")]
Ms = Annotated[
    str | None,
    Option("--m", metavar="LIST", help="Values and ranges of M, the tokens of one call, such as 1,16,32-128."),
]
RunOn = Annotated[str | None, Option("--device", help="Where to run: cuda, cuda:1 or cpu. By default the GPU, if any.")]
ServeFrom = Annotated[
    Path | None, Option("--table", metavar="FILE", help="Take configs from this table file, before the shipped one.")
]
RetryFailed = Annotated[bool, Option("--retry-failed", help="Try configs again that failed in earlier runs.")]

Op = Annotated[str, Option(help=f"The operation: {', '.join(op for op in KEY_TYPES if op != 'ck')}.")]
Kernel = Annotated[
    str | None,
    Option(metavar="FILE.py:NAME", help="Import this @tunable function, also given as MODULE:NAME; or vllm-moe."),
]
Dtype = Annotated[str | None, Option(help="The activations' type: fp16 (the default) or bf16.")]
GroupSize = Annotated[
    int | None, Option(help="Integers to a scale: 32, 64, 128, or -1 for a whole row. By default 128; for int8, -1.")
]
ZeroPoints = Annotated[
    bool | None, Option("--zero-points/--symmetric", help="Whether the weights have zero points. By default not.")
]
BatchInvariant = Annotated[
    bool, Option("--batch-invariant", help="For the mode in which a row has the same bits in any batch.")
]
Fields = Annotated[
    list[str] | None,
    Option(
        "--field", metavar="NAME=VALUE", help="Any other field of the key: experts=8, activations=fp8, routing=FILE."
    ),
]

OnlyOp = Annotated[str | None, Option("--op", help="Only this operation.")]
OnlyDevice = Annotated[str | None, Option("--device", help="Only devices with this in their name.")]
OnlyDtype = Annotated[str | None, Option("--dtype", help="Only this dtype.")]
OnlyGroupSize = Annotated[int | None, Option("--group-size", help="Only this group size.")]
OnlyZeroPoints = Annotated[bool | None, Option("--zero-points/--symmetric", help="Only this kind of weights.")]
OnlyBatchInvariant = Annotated[bool | None, Option("--batch-invariant/--ordinary", help="Only this kind of rows.")]
OnlyFields = Annotated[
    list[str] | None,
    Option("--field", metavar="NAME=VALUE", help="Only keys with this field, such as experts=8; routing= means none."),
]


def key_fields(
    dtype: str | None, group_size: int | None, zero_points: bool | None, others: list[str] | None, op: str | None = None
) -> dict[str, Any]:
    given: dict[str, FieldValue | None] = {"dtype": dtype, "group_size": group_size, "zero_points": zero_points}
    return given | dict(parse_field(each, op) for each in others or ())


def _selectors(
    op: OnlyOp = None,
    device: OnlyDevice = None,
    dtype: OnlyDtype = None,
    group_size: OnlyGroupSize = None,
    zero_points: OnlyZeroPoints = None,
    batch_invariant: OnlyBatchInvariant = None,
    fields: OnlyFields = None,
) -> Selectors:
    given = {"op": op, "device": device, "batch_invariant": batch_invariant}
    unset = {each.removesuffix("="): "" for each in fields or () if each.endswith("=")}
    named = key_fields(dtype, group_size, zero_points, [each for each in fields or () if not each.endswith("=")], op)
    return Selectors.of(given | unset | with_profile(op or MoeKey.op, named))


def selecting(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command the options that pick entries, which it receives together as `selectors`."""
    own, shared = inspect.signature(command).parameters, inspect.signature(_selectors).parameters

    @functools.wraps(command)
    def with_selectors(**arguments: Any) -> None:
        selectors = _selectors(**{name: arguments.pop(name, None) for name in shared})
        command(selectors=selectors, **arguments)

    parameters = [*(each for each in own.values() if each.name != "selectors"), *shared.values()]
    with_selectors.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    with_selectors.__annotations__ = {each.name: each.annotation for each in parameters}
    return with_selectors
