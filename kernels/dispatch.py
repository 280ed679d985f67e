"""Chooses a config for a call, from the user's table, then the shipped one, then the fallback rule."""

import functools
import os
import warnings
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Any

import torch

from gemmtune.kernels import catalog, table_file
from gemmtune.kernels.devices import describe
from gemmtune.kernels.errors import CompileError, InputError
from gemmtune.kernels.fallback import fallbacks
from gemmtune.kernels.family import Launch
from gemmtune.kernels.ladder import LADDER, LARGEST_M
from gemmtune.kernels.problem import Config, Device, Key, Problem
from gemmtune.kernels.table import Table

SHIPPED_TABLE = Path(__file__).with_name("data") / "tables.json"
MOST_PLANS = 1 << 15


@functools.cache
def shipped_table() -> Table:
    return table_file.read(SHIPPED_TABLE)


class Dispatcher:
    def __init__(self, table: Table | None = None, shipped: Table | None = None) -> None:
        """By default the tables are the one that GEMMTUNE_TABLE names and the package's own, read on first use."""
        self._table, self._shipped = table, shipped
        self._warned: set[str] = set()
        # Each operation's function keeps here what it has worked out for the signature of a call.
        self.plans: dict[Hashable, Any] = {}

    @property
    def tables(self) -> tuple[Table, Table]:
        if self._table is None:
            path = os.environ.get("GEMMTUNE_TABLE")
            self._table = table_file.read(Path(path)) if path else Table()
        return self._table, shipped_table() if self._shipped is None else self._shipped

    def resolve(self, problem: Problem[Key], device: Device) -> Config:
        return next(self._choices(problem, device))

    def bind(self, problem: Problem[Key], where: torch.device, config: Config | None = None) -> Launch:
        """Compiles if need be. A config that the caller names is used or refused, never replaced."""
        device, instances = describe(where), catalog.instances(problem.key.op)
        if problem.m > LARGEST_M:
            raise InputError(f"M may be at most {LARGEST_M}, not {problem.m}")
        if config is not None:
            if reason := catalog.why_not(config, problem.key, device):
                raise InputError(f"{config} cannot run {problem.key}: {reason}")
            return instances[config.instance].bind(problem, config.kbatch, where)
        for choice in self._choices(problem, device):
            try:
                return instances[choice.instance].bind(problem, choice.kbatch, where)
            except CompileError as error:
                self._warn_once(choice, str(error))
        raise CompileError(f"no instance for {problem.key} compiles on {device.name}")

    def remember(self, signature: Hashable, plan: object) -> None:
        if len(self.plans) >= MOST_PLANS:
            self.plans.clear()
        self.plans[signature] = plan

    def breakpoints(self, key: Key, device: Device) -> set[int]:
        """The values of M after which the choice may change."""
        entries = (entry for table in self.tables for entry in table.entries_for(key, device))
        return {*LADDER, *(row.m_max for entry in entries for row in entry.rows if row.m_max is not None)}

    def _choices(self, problem: Problem[Key], device: Device) -> Iterator[Config]:
        for table in self.tables:
            for entry in table.entries_for(problem.key, device):
                config = entry.row(problem.m).config
                if reason := catalog.why_not(config, problem.key, device):
                    self._warn_once(config, reason)
                else:
                    yield config
        yield from fallbacks(problem, device)

    def _warn_once(self, config: Config, reason: str) -> None:
        if config.instance not in self._warned:
            self._warned.add(config.instance)
            warnings.warn(f"gemmtune cannot use {config}: {reason}. It falls back; tune again.", stacklevel=2)


current = Dispatcher()


def load_table(path: str | os.PathLike[str] | None) -> None:
    """Replaces the user's table. None goes back to GEMMTUNE_TABLE, if set. Captured graphs keep their configs."""
    global current
    current = Dispatcher(None if path is None else table_file.read(Path(path)))
