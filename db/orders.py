"""Keeps each batch-invariant entry to one order of summation.

Only instances know their orders, and they import torch. So an ordinary entry, whose order is None, never asks them.
"""

from gemmtune.kernels.core.problem import Config
from gemmtune.kernels.core.table import Entry


def order_of(entry: Entry) -> str | None:
    if not entry.key.batch_invariant:
        return None
    from gemmtune.kernels.dispatch import orders

    return orders.order_of(entry)


def keeps_order(entry: Entry, config: Config) -> bool:
    if not entry.key.batch_invariant:
        return True
    from gemmtune.kernels.dispatch import catalog

    return catalog.order(entry.key, config) == order_of(entry)
