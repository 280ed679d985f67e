"""What logs share: a line names a call or is other output, and they hold every GEMM that a process ran."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from gemmtune.kernels.core.errors import InputError
from gemmtune.tuner.shapes import cells
from gemmtune.tuner.shapes.counted import CountedShape, KeyMaker
from gemmtune.tuner.shapes.document import Document


@dataclass(frozen=True, kw_only=True)
class Call:
    """As the log spells its values, with M the rows of the activations.

    BLAS is column-major, and PyTorch has it compute the transposed product. So BLAS's m is our N, and its n our M.
    """

    m: str
    n: str
    k: str
    batch: str = "1"
    dtype: str = ""
    transposes: tuple[str, str] = ("T", "N")  # of BLAS's A and B; by default a linear layer's
    count: str = "1"


class Format(Protocol):
    def recognises(self, text: str) -> bool: ...

    def parse(self, line: str) -> Call | None:
        """None for a line that is not a call."""


def read(document: Document, keys: KeyMaker, formats: Sequence[Format]) -> Iterator[CountedShape]:
    @functools.cache
    def parse(text: str) -> Call | None:
        return None if text.lstrip().startswith("#") else next(filter(None, (f.parse(text) for f in formats)), None)

    unfit, reason, found = [], "", False
    for line, text in _lines(document.text):
        try:
            if (call := parse(text)) is None:
                continue
            n, m, k = cells.whole("N", call.n), cells.whole("M", call.m), cells.whole("K", call.k)
            batch, count = cells.whole("the batch count", call.batch), cells.weight("the call count", call.count)
            transposes = cells.transposes(*call.transposes)
        except InputError as error:
            raise document.error(error, line) from None
        try:
            dtype = cells.dtype(call.dtype, strict=True) if call.dtype else ()
            key, _ = keys.batched(n, k, (*dtype, *transposes), batch)
        except InputError as error:
            # Attention's products, whose K is a sequence length, must not block the weights beside them.
            unfit.append(line)
            reason = reason or str(error)
            continue
        found = True
        yield CountedShape(key, m, count)
    if unfit and not found:
        raise document.error(reason, unfit[0])
    if unfit:
        document.warn(f"skipped, because {reason}", unfit)


def _lines(text: str) -> Iterator[tuple[int, str]]:
    """With their numbers. As in a shell, a backslash at the end of a line joins the next one to it.

    A log that was copied from a web page has no-break spaces.
    """
    pieces: list[str] = []
    for number, line in enumerate([*text.replace("\u00a0", " ").split("\n"), ""], 1):
        pieces.append(line.rstrip().removesuffix("\\"))
        if not line.rstrip().endswith("\\") or line.lstrip().startswith("#"):
            yield number - len(pieces) + 1, " ".join(pieces)
            pieces.clear()
