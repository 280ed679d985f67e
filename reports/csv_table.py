"""A table as CSV, one line for each row."""

import csv
import dataclasses
import io

from gemmtune.kernels.core.table import Table, Timing
from gemmtune.kernels.core.table_file import row_fields

_ROW_COLUMNS = ("m_min", "m_max", "instance", "kbatch", *(field.name for field in dataclasses.fields(Timing)), "source")


def to_csv(table: Table) -> str:
    key_columns = dict.fromkeys(name for entry in table for name in entry.key.fields)
    columns = ["device", "arch", "sm_count", "op", *key_columns, *_ROW_COLUMNS, "driver", "compiler", "torch"]
    text = io.StringIO()
    writer = csv.DictWriter(text, columns, extrasaction="ignore")
    writer.writeheader()
    for entry in table:
        device = dataclasses.asdict(entry.device) | {"device": entry.device.name}
        context = dataclasses.asdict(entry.environment) | device | {"op": entry.key.op} | entry.key.fields
        writer.writerows(
            {name: _inert(cell) for name, cell in (context | row_fields(row)).items()} for row in entry.rows
        )
    return text.getvalue()


def _inert(cell: object) -> object:
    """Keeps a spreadsheet from running text as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell
