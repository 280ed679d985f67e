"""Tables with a header that names N and K: people's own, aiter's, and the dispatcher's traffic file."""

import csv
import io
import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.keys.registry import KEY_TYPES
from gemmtune.tuner.shapes.columns import TRAFFIC, Columns, is_header
from gemmtune.tuner.shapes.counted import CountedShape, KeyMaker
from gemmtune.tuner.shapes.document import Document

HEADER_WITHIN = 100
_DELIMITERS = ",;\t|"
_ROW = re.compile(r"(?!#).*\d\W*[,;\t| ]")
# A row whose first cell is a spreadsheet's error, such as #N/A, #REF! or ####, is no comment.
_COMMENT = re.compile(r"\s*#(?!(N/[AD]|NV|[¡¿]?[A-Z/0]+[!?]|##+)[,;\t|].*\d)")
_RULE = re.compile(r":?[-=]{3,}:?|:-+:?|-+:|```\w*|")  # What Markdown draws around a table.


def read(document: Document, keys: KeyMaker) -> list[CountedShape]:
    first, delimiter = _find_header(document)
    columns, found, notes = None, list[CountedShape](), defaultdict[str, list[int]](list)
    unended = document.text.count("\n") + 1  # No row has this number if the text ends with a line break.
    for line, row in _rows(document, first, delimiter):
        try:
            if columns and columns.is_as_recorded and _is_cut(row, line == unended):
                notes["skipped, because the process that wrote it did not finish the line"].append(line)
            elif columns is None or is_header(row):
                columns = Columns(row, delimiter == ",", keys)
            elif columns.is_totals(row):
                notes["skipped as a row of totals"].append(line)
            elif not columns.is_other_output(row):
                found.append(columns.read(row))
                for doubt in columns.doubts(row, found[-1].key.op):
                    notes[doubt].append(line)
        except InputError as error:
            raise document.error(error, line) from None
    if _ends_in_its_sum(found):
        notes["its sizes are the sums of those above; if it is a row of totals, remove it"].append(line)
    for cause, lines in notes.items():
        document.warn(cause, lines)
    return found


def _ends_in_its_sum(shapes: Sequence[CountedShape]) -> bool:
    """Without a label that says so, such a row may be a real shape."""
    sizes = [(each.m or 0, each.key.n, each.key.k) for each in shapes]
    return len(sizes) > 2 and sizes[-1] == tuple(map(sum, zip(*sizes[:-1], strict=True)))


def _find_header(document: Document) -> tuple[int, str]:
    """The header's line and its delimiter. Spaces come last, since a title can be "Sizes of M N and K"."""
    lines = [line[:10_000] for line in document.text.split("\n", HEADER_WITHIN)[:HEADER_WITHIN]]
    headers = []
    for delimiters in (_DELIMITERS, " "):
        for (number, line), delimiter in itertools.product(enumerate(lines, 1), delimiters):
            if is_header(next(csv.reader([line.lstrip("# ")], delimiter=delimiter, skipinitialspace=True))):
                headers.append((number, delimiter))
        # A title such as "Sizes by M, N, K" looks like a header too, but another follows it before any row.
        for (number, delimiter), (following, _) in itertools.pairwise([*headers, (len(lines) + 1, "")]):
            if number == headers[-1][0] or any(_ROW.match(line[:500]) for line in lines[number : following - 1]):
                return number, delimiter
    if any("model_dim" in line and "inter_dim" in line for line in lines):
        raise document.error("aiter's MoE tables do not give the rows of each expert; use the model's config.json")
    raise document.error(
        f"no header with columns N and K in the first {HEADER_WITHIN} lines; give such a table, a config.json, "
        "or a log of TunableOp, hipBLASLt or aiter, as UTF-8 text"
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


def _is_cut(row: Sequence[str], is_unended: bool) -> bool:
    """Whether a traffic line was cut short, perhaps with another process's first line appended to it."""
    if is_unended and row[-1].lower() not in ("true", "false"):
        return True
    starts = ("op", *KEY_TYPES)
    return len(row) != len(TRAFFIC) or (row[0] not in starts and row[0].endswith(starts))
