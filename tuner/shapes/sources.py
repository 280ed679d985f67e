"""What to tune, from the files that users have. Only a model's config imports torch."""

import os
from collections.abc import Iterable, Mapping

from gemmtune.kernels.core.problem import FieldValue
from gemmtune.tuner.shapes import aiter, hipblaslt, hipblaslt_profile, log, model, table, tunableop
from gemmtune.tuner.shapes.counted import CountedShape, KeyMaker, merged
from gemmtune.tuner.shapes.document import load
from gemmtune.tuner.shapes.model.sharding import parse_tp

__all__ = ["CountedShape", "read"]
_LOGS: tuple[log.Format, ...] = (hipblaslt, hipblaslt_profile, tunableop, aiter)


def read(
    source: str | os.PathLike[str],
    *,
    tp: str | int | Iterable[int] | None = None,
    fused: bool = True,
    op: str = "int4",
    fields: Mapping[str, FieldValue | None] = {},
) -> list[CountedShape]:
    """The problems in a file, a model folder or a hub id, with repeats merged. The content tells the format.

    `tp` and `fused` apply to models. `fields` that are not None override what the source says.
    """
    keys, tps, document = KeyMaker(op, fields), parse_tp(tp), load(source)
    # A log comes first: the output around its commands can look like anything.
    logs = [each for each in _LOGS if each.recognises(document.text)]
    if not logs and model.recognises(document.text):
        shapes = merged(model.read(document, keys, tps, fused))
    elif tps != [1] or not fused:
        raise document.error("only a model's config can be sharded or unfused; leave out --tp and --unfused")
    else:
        shapes = merged(log.read(document, keys, logs) if logs else table.read(document, keys))
    if not shapes:
        raise document.error(f"it lists no GEMM to tune as {op}")
    if keys.unused:
        raise document.error(f"none of its GEMMs has the field {min(keys.unused)!r}")
    return shapes
