"""Tables with a header that names N and K: people's own, aiter's, and the dispatcher's traffic file."""

import csv
import functools
import io
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.keys.registry import KEY_TYPES, field_types, parse_field
from gemmtune.tuner.shapes import cells
from gemmtune.tuner.shapes.counted import CountedShape, KeyMaker, Stated
from gemmtune.tuner.shapes.document import Document

HEADER_WITHIN = 100
_DELIMITERS = ",;\t|"
_TRAFFIC = ["op", "n", "k", "fields", "m", "count", "misses", "captured"]
_ALIASES = {"b": "batch", "batch_count": "batch", "calls": "count", "groupsize": "group_size", "a_type": "dtype"}
_ROW = re.compile(r"(?!#).*\d\W*[,;\t| ]")
# A row whose first cell is a spreadsheet's error, such as #N/A, #REF! or ####, is no comment.
_COMMENT = re.compile(r"\s*#(?!(N/[AD]|NV|[¡¿]?[A-Z/0]+[!?]|##+)[,;\t|].*\d)")
_RULE = re.compile(r":?[-=]{3,}:?|:-+:?|-+:|```\w*|")  # What Markdown draws around a table.


def read(document: Document, keys: KeyMaker) -> Iterator[CountedShape]:
    first, delimiter = _find_header(document)
    rows = _rows(document, first, delimiter)
    layout, cut = None, []
    unended = document.text.count("\n") + 1  # No row has this number if the text ends with a line break.
    for line, row in rows:
        try:
            if layout and layout.is_traffic and _is_cut(row, line == unended):
                cut.append(line)
            elif layout is None or _is_header(row):
                layout = _Layout(row, delimiter, keys)
            else:
                yield layout.read(row)
        except InputError as error:
            raise document.error(error, line) from None
    if cut:
        document.warn("skipped, because the process that wrote it did not finish the line", cut)


class _Layout:
    """Reads the rows under one header."""

    def __init__(self, header: Sequence[str], delimiter: str, keys: KeyMaker) -> None:
        names = [_column_name(cell) for cell in header]
        self.is_traffic = names == _TRAFFIC
        self._is_blas = {"a_type", "transa"} <= set(names)  # The results of hipblaslt-bench, which is column-major.
        if self._is_blas:
            names = [{"m": "n", "n": "m"}.get(name, name) for name in names]
        names = [_ALIASES.get(name, name) for name in names]
        for name in (*_TRAFFIC, *field_types()):
            if names.count(name) > 1:
                raise InputError(f"{names.count(name)} columns give {name}; rename all but one")
        self._names, self._commas, self._keys = names, delimiter == ",", keys

    def read(self, row: Sequence[str]) -> CountedShape:
        if any(row[len(self._names) :]):
            raise InputError(f"{len(row)} cells under a header of {len(self._names)}; look for a stray separator")
        cell, commas = dict(itertools.zip_longest(self._names, row, fillvalue="")), self._commas
        n, k = cells.whole("N", cell["n"], commas), cells.whole("K", cell["k"], commas)
        m = cells.whole("M", cell["m"], commas) if "m" in cell else None
        batch = cells.whole("B", cell["batch"], commas) if cell.get("batch") else 1
        count = cells.weight("count", cell["count"], commas) if "count" in cell else 1
        misses = cells.whole("misses", cell.get("misses") or "0", commas, 0, cells.MAX_COUNT)
        captured = cells.truth("captured", cell.get("captured") or "false")
        # People also use a column of this name for labels, such as qkv_proj.
        op = cell["op"] if self.is_traffic or cell.get("op") in KEY_TYPES else None
        key, calls = self._keys.batched(n, k, *self._stated(cell, op, batch), op)
        return CountedShape(key, m, count * calls, captured, misses)

    def _stated(self, cell: Mapping[str, str], op: str | None, batch: int) -> tuple[Stated, int]:
        """The key's fields, and its batch size."""
        if self.is_traffic:
            fields = _recorded_fields(cell["fields"], op)
            return fields, int(dict(fields).get("batch", 1))
        names = field_types(self._keys.op_for(batch, op)).keys() - {"n", "k", "batch"}
        stated = [
            each for name in sorted(names) if cell.get(name) for each in cells.field(name, cell[name], self._commas)
        ]
        blas = cells.transposes(cell["transa"], cell.get("transb", "N")) if self._is_blas else ()
        return (*blas, *stated), batch


@functools.lru_cache(maxsize=1024)
def _recorded_fields(text: str, op: str | None) -> Stated:
    return tuple(parse_field(each, op) for each in text.split())


def _find_header(document: Document) -> tuple[int, str]:
    """The header's line and its delimiter. Spaces come last, since a title can be "Sizes of M N and K"."""
    lines = [line[:10_000] for line in document.text.split("\n", HEADER_WITHIN)[:HEADER_WITHIN]]
    headers = []
    for delimiters in (_DELIMITERS, " "):
        for (number, line), delimiter in itertools.product(enumerate(lines, 1), delimiters):
            if _is_header(next(csv.reader([line.lstrip("# ")], delimiter=delimiter, skipinitialspace=True))):
                headers.append((number, delimiter))
        # A title such as "Sizes by M, N, K" looks like a header too, but another follows it before any row.
        for (number, delimiter), (following, _) in itertools.pairwise([*headers, (len(lines) + 1, "")]):
            if number == headers[-1][0] or any(_ROW.match(line[:500]) for line in lines[number : following - 1]):
                return number, delimiter
    if any("model_dim" in line and "inter_dim" in line for line in lines):
        raise document.error("aiter's MoE tables do not give the rows of each expert; use the model's config.json")
    raise document.error(
        f"no header with columns N and K in the first {HEADER_WITHIN} lines; give such a table, a config.json, "
        "a TunableOp file or a hipblaslt-bench log, as UTF-8 text"
    )


def _rows(document: Document, first: int, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """The header and the rows that hold something, each with the line on which it starts."""
    header, *body = itertools.islice(io.StringIO(document.text), first - 1, None)
    lines = ["\n" if _COMMENT.match(line) else line for line in body]
    reader = csv.reader([header.lstrip("# "), *lines], delimiter=delimiter, skipinitialspace=True)
    line = first
    try:
        for row in reader:
            last = first + reader.line_num - 1
            if last > line and "".join(lines[line - first - 1 : last - first]).count('"') % 2:
                raise csv.Error("a quotation mark is never closed")  # It would swallow the rows below.
            stripped = [cell.strip() for cell in row]
            if not all(map(_RULE.fullmatch, stripped)):
                yield line, stripped
            line = last + 1
    except csv.Error as error:
        raise document.error(f"{error}; check the quotation marks", line) from None


def _column_name(cell: str) -> str:
    """Drops a note in brackets, and the byte-order mark that joining files leaves inside the text."""
    return re.sub(r"[\s-]+", "_", cell.partition("(")[0].strip("\ufeff\u00a0 \t\"'*`:").lower())


def _is_header(row: Sequence[str]) -> bool:
    return not any(map(str.isdecimal, row)) and {"n", "k"} <= set(map(_column_name, row))


def _is_cut(row: Sequence[str], is_unended: bool) -> bool:
    """Whether a traffic line was cut short, perhaps with another process's first line appended to it."""
    if is_unended and row[-1].lower() not in ("true", "false"):
        return True
    starts = ("op", *KEY_TYPES)
    return len(row) != len(_TRAFFIC) or (row[0] not in starts and row[0].endswith(starts))
