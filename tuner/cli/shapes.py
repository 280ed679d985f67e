"""The command that shows what a model, a table or a log would have tuned."""

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

from typer import Argument

from gemmtune.tuner.cli import options
from gemmtune.tuner.shapes.operation import operation

if TYPE_CHECKING:
    from gemmtune.tuner.shapes.sources import CountedShape


def shapes(
    source: Annotated[
        str, Argument(metavar="FILE", help="A config.json, model folder, hub id, table, TunableOp file or log.")
    ],
    tp: options.Tp = None,
    unfused: options.Unfused = False,
    op: options.Op = "int4",
    kernel: options.Kernel = None,
    dtype: options.Dtype = None,
    group_size: options.GroupSize = None,
    zero_points: options.ZeroPoints = None,
    fields: options.Fields = None,
    as_json: options.Json = False,
) -> None:
    """Print the shapes in a model, a table or a log. The options override what it says."""
    from gemmtune.tuner.shapes import sources

    op = op if kernel is None else operation(op, kernel)  # vllm-moe's shapes need no vLLM.
    given = options.key_fields(dtype, group_size, zero_points, fields, None if kernel is None else op)
    counted_shapes = sources.read(source, tp=tp, fused=not unfused, op=op, fields=given)
    records = [_record(each) for each in sorted(counted_shapes, key=lambda each: not each.captured)]
    if as_json:
        print("[", ",\n".join(map(json.dumps, records)), "]", sep="\n")
    else:
        _print_columns(records)


def _record(counted_shape: "CountedShape") -> dict[str, object]:
    optional = ("m", "misses", "captured", "tp", "top_k", "layers")
    known = {name: value for name in optional if (value := getattr(counted_shape, name))}
    return {"op": counted_shape.key.op, **counted_shape.key.fields, "count": counted_shape.count, **known}


def _print_columns(records: Sequence[dict[str, object]]) -> None:
    """Plain padding, because Rich takes minutes to lay out a long log's rows."""
    order = ("m", "n", "k", *dict.fromkeys(name for each in records for name in each if name != "layers"), "layers")
    names = [name for name in dict.fromkeys(order) if any(name in each for each in records)]
    rows = [names, *([_cell(each.get(name, "")) or "-" for name in names] for each in records)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def _cell(value: object) -> str:
    return ",".join(map(str, value)) if isinstance(value, tuple) else str(value)
