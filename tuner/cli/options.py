"""Options that several commands share."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from gemmtune.kernels.core.keys.registry import parse_field
from gemmtune.kernels.core.problem import FieldValue
from gemmtune.tuner.shapes.presets import PRESETS

Db = Annotated[str, Option(metavar="FILE|URL", help="The database: an SQLite file, or an SQLAlchemy URL.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Output = Annotated[Path | None, Option("--output", "-o", metavar="FILE", help="The table to write.")]

Preset = Annotated[str | None, Option(metavar="NAME", help=f"A set of shapes: {', '.join(PRESETS)}.")]
Shapes = Annotated[
    list[str] | None,
    Option("--shape", metavar="NxK", help="A weight shape, or a list of groups joined by +; may be repeated."),
]
Ms = Annotated[str | None, Option("--m", metavar="LIST", help="Values and ranges of M, such as 1,16,32-128.")]
RunOn = Annotated[str | None, Option("--device", help="Where to run: cuda, cuda:1 or cpu. By default the GPU, if any.")]
ServeFrom = Annotated[Path | None, Option("--table", metavar="FILE", help="Serve from this table first.")]
RetryFailed = Annotated[bool, Option("--retry-failed", help="Try configs again that failed in earlier runs.")]

Op = Annotated[str, Option(help="int4, int8, grouped, batched or int4x4.")]
Dtype = Annotated[str | None, Option(help="fp16 (the default) or bf16.")]
GroupSize = Annotated[
    int | None, Option(help="32, 64, 128, or -1 for one scale a channel. By default 128, and -1 for int8.")
]
ZeroPoints = Annotated[bool | None, Option("--zero-points/--symmetric", help="Symmetric by default.")]
Fields = Annotated[
    list[str] | None, Option("--field", metavar="NAME=VALUE", help="Any other field of the key, such as experts=8.")
]

OnlyOp = Annotated[str | None, Option("--op", help="Only this operation.")]
OnlyDevice = Annotated[str | None, Option("--device", help="Only devices with this in their name.")]
OnlyDtype = Annotated[str | None, Option("--dtype", help="Only this dtype.")]
OnlyGroupSize = Annotated[int | None, Option("--group-size", help="Only this group size.")]
OnlyZeroPoints = Annotated[bool | None, Option("--zero-points/--symmetric", help="Only this kind of weights.")]


def key_fields(
    dtype: str | None, group_size: int | None, zero_points: bool | None, others: list[str] | None
) -> dict[str, Any]:
    given: dict[str, FieldValue | None] = {"dtype": dtype, "group_size": group_size, "zero_points": zero_points}
    return given | dict(map(parse_field, others or ()))
