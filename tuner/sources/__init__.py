"""What to tune, from the files that users have. Nothing here imports torch."""

import os
from collections.abc import Iterable, Mapping

from gemmtune.kernels.problem import FieldValue
from gemmtune.tuner.sources import table
from gemmtune.tuner.sources.demand import Demand, KeyMaker, merged
from gemmtune.tuner.sources.document import load

__all__ = ["Demand", "read"]


def read(
    source: str | os.PathLike[str],
    *,
    tp: str | Iterable[int] | None = None,
    fused: bool = True,
    op: str = "int4",
    fields: Mapping[str, FieldValue | None] = {},
) -> list[Demand]:
    """The problems in a file, a model folder or a hub id, with repeats merged. The content tells the format.

    `tp` and `fused` apply to models. `fields` that are not None override what the source says.
    """
    keys, document = KeyMaker(op, fields), load(source)
    if tp is not None or not fused:
        raise document.error("only a model's config can be sharded or unfused; leave out --tp and --unfused")
    if not (demands := merged(table.read(document, keys))):
        raise document.error("it lists no GEMM to tune")
    return demands
