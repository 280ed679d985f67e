"""A small kernel to declare, and tables for it."""

import torch

from gemmtune.kernels import load_table, tunable
from gemmtune.kernels.core import table_file
from gemmtune.kernels.core.keys.registry import make_key
from gemmtune.kernels.core.params import config_of
from gemmtune.kernels.core.table import Entry, Row, Table
from gemmtune.kernels.cuda import devices

CPU = torch.device("cpu")
USUAL = {
    "space": {"BLOCK": [1, 2, 4], "kbatch": [1, 4]},
    "inputs": lambda m, n, k, device: (torch.randn(m, k, device=device), torch.randn(n, k, device=device)),
    "reference": lambda x, w: x @ w.T,
    "sizes": lambda x, w, *others, **keywords: (x.shape[0], *w.shape),
}


def marked(x, w, offset=0, *, BLOCK, kbatch):
    """With zeros for x, the result shows the config."""
    return x @ w.T + (10 * BLOCK + kbatch + offset)


def declare(function=marked, **changes):
    return tunable(**USUAL | changes)(function)


def serve(path, rows, op="marked", device=CPU, source="", **fields):
    """Loads a table for 8x16, from each row's first M and its parameters."""
    ends = [*(first - 1 for first in list(rows)[1:]), None]
    made = [Row(first, last, config_of(rows[first]), source) for first, last in zip(rows, ends, strict=True)]
    key = make_key(op, {"n": 8, "k": 16, "tunable": True, **fields})
    (path / "table.json").write_text(table_file.dumps(Table([Entry(devices.environment(device), key, made)])))
    load_table(path / "table.json")


def mark(function, m, *others, device=CPU, dtype=torch.float32, **keywords):
    x, w = (torch.zeros(rows, 16, device=device, dtype=dtype) for rows in (m, 8))
    return function(x, w, *others, **keywords)[0, 0].item()
