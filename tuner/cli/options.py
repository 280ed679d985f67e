"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Option

from gemmtune.tuner.shapes import PRESETS

Db = Annotated[str, Option(metavar="FILE|URL", help="The database: an SQLite file, or an SQLAlchemy URL.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Output = Annotated[Path | None, Option("--output", "-o", metavar="FILE", help="The table to write.")]

Preset = Annotated[str | None, Option(metavar="NAME", help=f"A set of shapes: {', '.join(PRESETS)}.")]
Shapes = Annotated[list[str] | None, Option("--shape", metavar="NxK", help="A weight shape; may be repeated.")]
Ms = Annotated[str | None, Option("--m", metavar="LIST", help="Values and ranges of M, such as 1,16,32-128.")]
RunOn = Annotated[str | None, Option("--device", help="Where to run: cuda, cuda:1 or cpu. By default the GPU, if any.")]
RetryFailed = Annotated[bool, Option("--retry-failed", help="Try configs again that failed in earlier runs.")]

Op = Annotated[str, Option(help="The operation.")]
Dtype = Annotated[str | None, Option(help="fp16 (the default) or bf16.")]
GroupSize = Annotated[int | None, Option(help="32, 64, 128 (the default), or -1 for one scale a channel.")]
ZeroPoints = Annotated[bool | None, Option("--zero-points/--symmetric", help="Symmetric by default.")]

OnlyOp = Annotated[str | None, Option("--op", help="Only this operation.")]
OnlyDevice = Annotated[str | None, Option("--device", help="Only devices with this in their name.")]
OnlyDtype = Annotated[str | None, Option("--dtype", help="Only this dtype.")]
OnlyGroupSize = Annotated[int | None, Option("--group-size", help="Only this group size.")]
OnlyZeroPoints = Annotated[bool | None, Option("--zero-points/--symmetric", help="Only this kind of weights.")]
