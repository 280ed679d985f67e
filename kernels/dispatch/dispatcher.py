"""Chooses a config for a problem, from the user's table, then the shipped one, then the fallback.

In the batch-invariant mode it first settles the key's order of summation, and then offers only configs of that order.
"""

import functools
import os
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from gemmtune.kernels.core import table_file
from gemmtune.kernels.core.buckets import MAX_M
from gemmtune.kernels.core.errors import CompileError, InputError
from gemmtune.kernels.core.flags import is_set
from gemmtune.kernels.core.problem import Config, Device, Key, Problem
from gemmtune.kernels.core.table import Entry, Table
from gemmtune.kernels.cuda import devices
from gemmtune.kernels.dispatch import catalog, orders, traffic
from gemmtune.kernels.dispatch.fallback import fallbacks, last_resorts
from gemmtune.kernels.dispatch.table_warnings import TableWarnings
from gemmtune.kernels.families.instance import Instances, Launch, Operands

SHIPPED_TABLE = Path(__file__).with_name("data") / "tables.json"


@functools.cache
def shipped_table() -> Table:
    return table_file.read(SHIPPED_TABLE)


class Choice(NamedTuple):
    config: Config
    entry: Entry | None = None
    is_shipped: bool = False


class Dispatcher:
    def __init__(
        self,
        table: Table | None = None,
        shipped: Table | None = None,
        records: bool = False,
        batch_invariant: bool | None = False,
    ) -> None:
        """By default the tables are the one that GEMMTUNE_TABLE names and the package's own, read on first use.

        With `records`, its calls count as traffic for GEMMTUNE_RECORD. A `batch_invariant` of None stands for
        GEMMTUNE_BATCH_INVARIANT, also read on first use.
        """
        self._table, self._shipped, self._records, self._mode = table, shipped, records, batch_invariant
        self.warnings = TableWarnings()
        self.plans: dict[Hashable, Any] = {}  # call.py's, by signature

    @property
    def tables(self) -> tuple[Table, Table]:
        if self._table is None:
            path = os.environ.get("GEMMTUNE_TABLE")
            self._table = table_file.read(Path(path)) if path else Table()
        return self._table, shipped_table() if self._shipped is None else self._shipped

    @functools.cached_property
    def is_batch_invariant(self) -> bool:
        return is_set("GEMMTUNE_BATCH_INVARIANT") if self._mode is None else self._mode

    def in_mode(self, batch_invariant: bool | None) -> "Dispatcher":
        """With the same tables, and plans of its own."""
        other = Dispatcher(self._table, self._shipped, self._records, batch_invariant)
        other.warnings = self.warnings
        return other

    def served_key(self, key: Key) -> Key:
        """The one whose rows serve it. A batch-invariant key is served as such in either mode."""
        return key.as_batch_invariant() if self.is_batch_invariant else key

    def order(self, key: Key, device: Device) -> str | None:
        """That of the first entry that can run here, or else the fallback's. None for an ordinary key."""
        if not (key := self.served_key(key)).batch_invariant:
            return None
        entries = (entry for table in self.tables for entry in table.entries_for(key, device))
        for order in filter(None, map(orders.order_of, entries)):
            if catalog.competitors(key, device, None, order):
                return order
        return orders.default_order(key, device)

    def resolve(self, problem: Problem[Key], device: Device, in_order: str | None = None) -> Config:
        return next(self.choices(problem, device, in_order)).config

    def choices(self, problem: Problem[Key], device: Device, in_order: str | None = None) -> Iterator[Choice]:
        """Each serves if none before it compiles. `in_order` takes the place of the key's order of summation."""
        problem = Problem(key := self.served_key(problem.key), problem.m)
        order = in_order or self.order(key, device)
        for table, is_shipped in zip(self.tables, (False, True), strict=True):
            for entry in table.entries_for(key, device):
                config = entry.row(problem.m).config
                if reason := orders.why_not(config, key, device, orders.order_of(entry)):
                    self.warnings.unusable(config, reason)
                elif catalog.order(key, config) == order:
                    yield Choice(config, entry, is_shipped)
        yield from map(Choice, fallbacks(problem, device, None, order))
        yield from map(Choice, last_resorts(problem, device, order))

    def bind(
        self,
        problem: Problem[Key],
        operands: Operands,
        config: Config | None = None,
        instances_of: Instances = catalog.instances,
    ) -> Launch:
        """Compiles if need be. A config that the caller names is used or refused, never replaced."""
        problem = Problem(key := self.served_key(problem.key), problem.m)
        device, instances = operands[0].device, instances_of(key)
        target = devices.describe(device)
        if problem.m > MAX_M:
            raise InputError(f"M may be at most {MAX_M}, not {problem.m}")
        if config is not None:
            if reason := orders.why_not(config, key, target, self.order(key, target)):
                raise InputError(f"{config} cannot run {key}: {reason}")
            return instances[config.instance].bind(problem, config.kbatch, operands)
        self.warnings.note_call(self.tables[0], key, target)
        for config, entry, is_shipped in self.choices(problem, target):
            try:
                launch = instances[config.instance].bind(problem, config.kbatch, operands)
            except CompileError as error:
                self.warnings.unusable(config, str(error))
                continue
            if entry:
                self.warnings.if_stale(entry, problem.m, devices.environment(device), is_shipped)
            if self._records and (path := os.environ.get("GEMMTUNE_RECORD")):  # When off, no call pays for it.
                is_tuned = bool(entry and entry.row(problem.m).timing)
                return traffic.recorder(path).counting(launch, problem, is_tuned, device.type == "cuda")
            return launch
        raise CompileError(f"no instance for {key} compiles on {target.name}")

    def breakpoints(self, key: Key, device: Device) -> set[int]:
        """The values of M after which the choice may change."""
        entries = (entry for table in self.tables for entry in table.entries_for(self.served_key(key), device))
        return {*key.buckets, *(row.m_max for entry in entries for row in entry.rows if row.m_max is not None)}


requested_mode: bool | None = None  # set_batch_invariant's
current = Dispatcher(records=True, batch_invariant=requested_mode)


def load_table(path: str | os.PathLike[str] | None) -> None:
    """Replaces the user's table. None goes back to GEMMTUNE_TABLE, if set. Captured graphs keep their configs."""
    global current
    table = None if path is None else table_file.read(Path(path))
    current = Dispatcher(table, records=True, batch_invariant=requested_mode)


def set_batch_invariant(enabled: bool | None = True) -> None:
    """While it is on, a row of an output has the same bits in any batch, and a call that cannot promise that raises.

    It holds for the whole process. None goes back to GEMMTUNE_BATCH_INVARIANT. Captured CUDA graphs keep their configs.
    """
    global current, requested_mode
    if enabled not in (True, False, None):
        raise InputError(f"set_batch_invariant takes True, False or None, not {enabled!r}")
    requested_mode = None if enabled is None else bool(enabled)
    current = current.in_mode(requested_mode)


def guard_on_mode() -> bool:
    """Dynamo guards on what it reads here. A compiled graph may replay CUDA graphs, whose kernels are one mode's."""
    return bool(requested_mode)
