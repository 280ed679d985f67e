"""What logs of BLAS calls share: they are column-major, and they hold every GEMM that a process ran."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from gemmtune.kernels.core.errors import InputError
from gemmtune.tuner.shapes import cells
from gemmtune.tuner.shapes.counted import CountedShape, KeyMaker
from gemmtune.tuner.shapes.document import Document


@dataclass(frozen=True)
class Call:
    """As the log spells it. PyTorch computes the transposed product, so BLAS's m is our N and its n is our M."""

    m: str
    n: str
    k: str
    batch: str
    dtype: str
    transposes: str  # such as "tn"


def read(document: Document, keys: KeyMaker, parse: Callable[[str], Call | None]) -> Iterator[CountedShape]:
    """`parse` gives None for a line that is not a call."""
    parse = functools.cache(parse)
    unfit, reason, found = [], "", False
    for line, text in enumerate(document.text.split("\n"), 1):
        try:
            if (call := parse(text)) is None:
                continue
            n, m, k = cells.whole("N", call.m), cells.whole("M", call.n), cells.whole("K", call.k)
            batch = cells.whole("the batch count", call.batch)
        except InputError as error:
            raise document.error(error, line) from None
        try:
            key, _ = keys.batched(n, k, (*cells.dtype(call.dtype), *cells.transposes(*call.transposes)), batch)
        except InputError as error:
            # Attention's products, whose K is a sequence length, must not block the weights beside them.
            unfit.append(line)
            reason = reason or str(error)
            continue
        found = True
        yield CountedShape(key, m)
    if unfit and not found:
        raise document.error(reason, unfit[0])
    if unfit:
        document.warn(f"skipped, because {reason}", unfit)
