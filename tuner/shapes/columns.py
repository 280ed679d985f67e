"""What a table's columns mean, by their names and wherever they stand."""

import functools
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.keys.dense import DenseKey
from gemmtune.kernels.core.keys.registry import DECLARED, KEY_TYPES, field_types, parse_field
from gemmtune.kernels.core.keys.tunable import MARK
from gemmtune.tuner.shapes import cells
from gemmtune.tuner.shapes.counted import CountedShape, KeyMaker, Stated

TRAFFIC = ["op", "n", "k", "fields", "m", "count", "misses", "captured"]
_ALIASES = {
    **dict.fromkeys(("b", "batch_count"), "batch"),
    **dict.fromkeys(("calls", "call_count"), "count"),
    "groupsize": "group_size",
    "trans_a": "transa",
    "trans_b": "transb",
}
_BLAS_LAYOUT, _BLAS_TYPES = {"transa", "transb", "lda", "ldb"}, {"a_type", "b_type"}
_BLAS_RESULT = re.compile(r"\w*blas\w*_gflops")
_TOTALS = re.compile(r"\W*((grand |sub-?)?totals?|sum|summe|gesamt|average|avg|mean)\W*", re.IGNORECASE)
_TYPE_NAME = re.compile(r"(u?int|(mx|nv)?fp|bf)\d+|w\d+a\d+", re.IGNORECASE)


class Columns:
    """Reads the rows under one header."""

    def __init__(self, header: Sequence[str], comma_separated: bool, keys: KeyMaker) -> None:
        names = [_ALIASES.get(name, name) for name in map(_column_name, header)]
        self.is_as_recorded = names == TRAFFIC  # So a process may have been stopped while it wrote a line.
        # The results of hipblaslt-bench, which is column-major.
        has_blas_arguments = not (_BLAS_LAYOUT.isdisjoint(names) or _BLAS_TYPES.isdisjoint(names))
        self._is_blas = has_blas_arguments or any(map(_BLAS_RESULT.fullmatch, names))
        activations = "b_type" if self._is_blas and "b_type" in names else "a_type"  # as PyTorch calls BLAS
        meanings = {activations: "dtype"} | ({"m": "n", "n": "m"} if self._is_blas else {})
        names = [meanings.get(name, name) for name in names]
        for name in (*TRAFFIC, *field_types()):
            if names.count(name) > 1:
                raise InputError(f"{names.count(name)} columns give {name}; rename all but one")
        self._names, self._commas, self._keys = names, comma_separated, keys
        self._is_traffic = {"op", "fields"} <= set(names)
        self._label = ""  # The first one, so that all share a warning.

    def is_totals(self, row: Sequence[str]) -> bool:
        """A @tunable kernel may be called `sum`."""
        return any(_TOTALS.fullmatch(cell) and cell not in DECLARED for cell in row)

    def is_other_output(self, row: Sequence[str]) -> bool:
        """hipblaslt-bench prints its solutions and devices between the rows."""
        return self._is_blas and len(row) != len(self._names) and not any(map(str.isdecimal, row))

    def read(self, row: Sequence[str]) -> CountedShape:
        if any(row[len(self._names) :]):
            raise InputError(f"{len(row)} cells under a header of {len(self._names)}; look for a stray separator")
        cell, commas = self._cells(row), self._commas
        n, k = cells.whole("N", cell["n"], commas), cells.whole("K", cell["k"], commas)
        m = cells.whole("M", cell["m"], commas) if "m" in cell else None
        batch = cells.whole("B", cell["batch"], commas) if cell.get("batch") else 1
        count = cells.weight("count", cell["count"], commas) if "count" in cell else 1
        misses = cells.whole("misses", cell.get("misses") or "0", commas, 0, cells.MAX_COUNT)
        captured = cells.truth("captured", cell.get("captured") or "false")
        op = self._op(cell, batch)
        stated = self._stated(cell, self._keys.op_for(batch, op))
        key, calls = self._keys.batched(n, k, stated, int(dict(stated).get("batch", batch)), op)
        return CountedShape(key, m, count * calls, captured, misses)

    def doubts(self, row: Sequence[str], op: str) -> Iterator[str]:
        """What `read` passed over in making this operation of a row, though it may have been meant."""
        cell = self._cells(row)
        if (text := cell.get("op")) and not _operation(text):
            self._label = self._label or text[:40]
            yield f"ops such as {self._label!r} are no operation's name, and are taken as labels"
        if cell.get("experts", "") not in ("", "0", "1") and not text and "experts" not in field_types(op):
            yield f"experts is ignored, since {op} has none; give --op moe or --op grouped"
        if _TYPE_NAME.fullmatch(weights := cell.get("weights", "").lower()) and weights != op and _is_dense(op):
            yield f"weights is ignored, since there is no format {weights}, and the shape is tuned as {op}"
        if not self._is_blas and "transa" in self._names:
            yield "transA is ignored, and M is read as the tokens; add a_type if these are BLAS's column-major sizes"

    def _cells(self, row: Sequence[str]) -> dict[str, str]:
        return dict(itertools.zip_longest(self._names, row, fillvalue=""))

    def _op(self, cell: Mapping[str, str], batch: int) -> str | None:
        """People also use a column of this name for labels, such as qkv_proj."""
        text = cell.get("op", "")
        op = _operation(text) or (text if self._is_traffic or _TYPE_NAME.fullmatch(text) else None)
        if _is_dense(weights := cell.get("weights", "").lower()) and _is_dense(self._keys.op_for(batch, op)):
            if op not in (None, weights):
                raise InputError(f"weights is {weights}, but op is {op}; correct either")
            op = weights
        key_type = KEY_TYPES.get(self._keys.op_for(batch, op))
        if cell.get("bits") and key_type and issubclass(key_type, DenseKey):
            bits = cells.whole("bits", cell["bits"], self._commas)
            if bits != key_type.format.bits:
                if op or bits not in (4, 8):
                    raise InputError(f"bits is {bits}, but {key_type.op} has {key_type.format.bits}; correct either")
                return f"int{bits}"
        return op

    def _stated(self, cell: Mapping[str, str], op: str) -> Stated:
        names = sorted(field_types(op).keys() - {"n", "k", "batch"})
        own = [each for name in names if cell.get(name) for each in cells.field(op, name, cell[name], self._commas)]
        blas = cells.transposes(cell.get("transa", "N"), cell.get("transb", "N")) if self._is_blas else ()
        text = cell.get("fields", "")
        listed = _listed_fields(text, op) if self._is_traffic or "=" in text else ()
        if unknown := [name for name, _ in listed if name not in field_types(op) and name != MARK]:
            raise InputError(f"{op} has no field {unknown[0]!r}; remove it, or name another op")
        for name, value in own:
            if dict(listed).get(name, value) != value:
                raise InputError(f"the columns {name} and fields give different values; correct either")
        return *blas, *own, *listed


def is_header(row: Sequence[str]) -> bool:
    return not any(map(str.isdecimal, row)) and {"n", "k"} <= set(map(_column_name, row))


def _column_name(cell: str) -> str:
    """Drops an index in front, a note in brackets, and the byte-order mark that joining files leaves in the text."""
    name = re.sub(r"^\[\d+\]\W*", "", cell.partition("(")[0].strip("\ufeff\u00a0 \t\"'*`:"))
    return re.sub(r"[\s-]+", "_", name.lower())


def _is_dense(op: str) -> bool:
    """Such an operation is named for its weight format."""
    return op in KEY_TYPES and issubclass(KEY_TYPES[op], DenseKey)


def _operation(text: str) -> str | None:
    names = (*KEY_TYPES, *DECLARED)
    return text if text in names else next((name for name in names if name.lower() == text.lower()), None)


@functools.lru_cache(maxsize=1024)
def _listed_fields(text: str, op: str) -> Stated:
    return tuple(parse_field(each, op) for each in text.split())
