"""Chooses a config for a problem, from the user's table, then the shipped one, then the fallback."""

import functools
import os
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from gemmtune.kernels.core import table_file
from gemmtune.kernels.core.buckets import MAX_M
from gemmtune.kernels.core.errors import CompileError, InputError
from gemmtune.kernels.core.problem import Config, Device, Key, Problem
from gemmtune.kernels.core.table import Entry, Table
from gemmtune.kernels.cuda import devices
from gemmtune.kernels.dispatch import catalog, traffic
from gemmtune.kernels.dispatch.fallback import fallbacks, last_resorts
from gemmtune.kernels.dispatch.table_warnings import TableWarnings
from gemmtune.kernels.families.instance import Launch, Operands

SHIPPED_TABLE = Path(__file__).with_name("data") / "tables.json"


@functools.cache
def shipped_table() -> Table:
    return table_file.read(SHIPPED_TABLE)


class Choice(NamedTuple):
    config: Config
    entry: Entry | None = None
    is_shipped: bool = False


class Dispatcher:
    def __init__(self, table: Table | None = None, shipped: Table | None = None, records: bool = False) -> None:
        """By default the tables are the one that GEMMTUNE_TABLE names and the package's own, read on first use.

        With `records`, its calls count as traffic for GEMMTUNE_RECORD.
        """
        self._table, self._shipped, self._records = table, shipped, records
        self.warnings = TableWarnings()
        self.plans: dict[Hashable, Any] = {}  # call.py's, by signature

    @property
    def tables(self) -> tuple[Table, Table]:
        if self._table is None:
            path = os.environ.get("GEMMTUNE_TABLE")
            self._table = table_file.read(Path(path)) if path else Table()
        return self._table, shipped_table() if self._shipped is None else self._shipped

    def resolve(self, problem: Problem[Key], device: Device) -> Config:
        return next(self.choices(problem, device)).config

    def choices(self, problem: Problem[Key], device: Device) -> Iterator[Choice]:
        """Each serves if none before it compiles."""
        for table, is_shipped in zip(self.tables, (False, True), strict=True):
            for entry in table.entries_for(problem.key, device):
                config = entry.row(problem.m).config
                if reason := catalog.why_not(config, problem.key, device):
                    self.warnings.unusable(config, reason)
                else:
                    yield Choice(config, entry, is_shipped)
        yield from map(Choice, fallbacks(problem, device))
        yield from map(Choice, last_resorts(problem, device))

    def bind(self, problem: Problem[Key], operands: Operands, config: Config | None = None) -> Launch:
        """Compiles if need be. A config that the caller names is used or refused, never replaced."""
        key, device, instances = problem.key, operands[0].device, catalog.instances(problem.key)
        target = devices.describe(device)
        if problem.m > MAX_M:
            raise InputError(f"M may be at most {MAX_M}, not {problem.m}")
        if config is not None:
            if reason := catalog.why_not(config, key, target):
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
        entries = (entry for table in self.tables for entry in table.entries_for(key, device))
        return {*key.buckets, *(row.m_max for entry in entries for row in entry.rows if row.m_max is not None)}


current = Dispatcher(records=True)


def load_table(path: str | os.PathLike[str] | None) -> None:
    """Replaces the user's table. None goes back to GEMMTUNE_TABLE, if set. Captured graphs keep their configs."""
    global current
    current = Dispatcher(None if path is None else table_file.read(Path(path)), records=True)
