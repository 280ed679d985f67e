"""Chooses a config for a call, from the user's table, then the shipped one, then the fallback rule."""

import functools
import os
import warnings
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from gemmtune.kernels.core import table_file
from gemmtune.kernels.core.buckets import MAX_M
from gemmtune.kernels.core.errors import CompileError, InputError
from gemmtune.kernels.core.problem import Config, Device, Key, Problem
from gemmtune.kernels.core.table import Entry, Table
from gemmtune.kernels.cuda import devices
from gemmtune.kernels.dispatch import catalog
from gemmtune.kernels.dispatch.fallback import fallbacks
from gemmtune.kernels.dispatch.traffic import Recorder
from gemmtune.kernels.families.instance import Launch

SHIPPED_TABLE = Path(__file__).with_name("data") / "tables.json"
MAX_PLANS = 1 << 15


@functools.cache
def shipped_table() -> Table:
    return table_file.read(SHIPPED_TABLE)


class _Choice(NamedTuple):
    config: Config
    entry: Entry | None = None
    is_shipped: bool = False


class Dispatcher:
    def __init__(self, table: Table | None = None, shipped: Table | None = None) -> None:
        """By default the tables are the one that GEMMTUNE_TABLE names and the package's own, read on first use."""
        self._table, self._shipped = table, shipped
        self._warned: set[Hashable] = set()
        # Each operation's function keeps here what it has worked out for the signature of a call.
        self.plans: dict[Hashable, Any] = {}

    @property
    def tables(self) -> tuple[Table, Table]:
        if self._table is None:
            path = os.environ.get("GEMMTUNE_TABLE")
            self._table = table_file.read(Path(path)) if path else Table()
        return self._table, shipped_table() if self._shipped is None else self._shipped

    def resolve(self, problem: Problem[Key], device: Device) -> Config:
        return next(self._choices(problem, device)).config

    def bind(
        self, problem: Problem[Key], device: torch.device, config: Config | None = None, recorded: bool = True
    ) -> Launch:
        """Compiles if need be. A config that the caller names is used or refused, never replaced."""
        target, instances = devices.describe(device), catalog.instances(problem.key)
        if problem.m > MAX_M:
            raise InputError(f"M may be at most {MAX_M}, not {problem.m}")
        if torch._C._is_tracing():  # Its sizes are tensors, so no plan is ever found for them.
            raise InputError("torch.jit.trace cannot record these kernels; use torch.compile or torch.export")
        if config is not None:
            if not isinstance(config, Config):
                raise InputError(f"config must be a Config(instance, kbatch), not {config!r}")
            if reason := catalog.why_not(config, problem.key, target):
                raise InputError(f"{config} cannot run {problem.key}: {reason}")
            return instances[config.instance].bind(problem, config.kbatch, device)
        for choice in self._choices(problem, target):
            try:
                launch = instances[choice.config.instance].bind(problem, choice.config.kbatch, device)
            except CompileError as error:
                self._warn_of_unusable(choice.config, str(error))
                continue
            self._warn_if_stale(choice, problem.m, device)
            if recorded and (path := os.environ.get("GEMMTUNE_RECORD")):  # When off, no call pays for it.
                is_tuned = bool(choice.entry and choice.entry.row(problem.m).timing)
                return _recorder(path).counting(launch, problem, is_tuned, device.type == "cuda")
            return launch
        raise CompileError(f"no instance for {problem.key} compiles on {target.name}")

    def launch_for(self, key: Key, m: int, device: torch.device, config: Config | None) -> Launch:
        """`bind`, remembered."""
        signature = (key, m, device, config)
        launch: Launch | None = self.plans.get(signature)
        if launch is None:
            self.remember(signature, launch := self.bind(Problem(key, m), device, config))
        return launch

    def remember(self, signature: Hashable, plan: object) -> None:
        if len(self.plans) >= MAX_PLANS:
            self.plans.clear()
        self.plans[signature] = plan

    def breakpoints(self, key: Key, device: Device) -> set[int]:
        """The values of M after which the choice may change."""
        entries = (entry for table in self.tables for entry in table.entries_for(key, device))
        return {*key.buckets, *(row.m_max for entry in entries for row in entry.rows if row.m_max is not None)}

    def _choices(self, problem: Problem[Key], device: Device) -> Iterator[_Choice]:
        for table, is_shipped in zip(self.tables, (False, True), strict=True):
            for entry in table.entries_for(problem.key, device):
                config = entry.row(problem.m).config
                if reason := catalog.why_not(config, problem.key, device):
                    self._warn_of_unusable(config, reason)
                else:
                    yield _Choice(config, entry, is_shipped)
        yield from map(_Choice, fallbacks(problem, device))

    def _warn_if_stale(self, choice: _Choice, m: int, device: torch.device) -> None:
        if choice.entry is None:
            return
        then, now, row = choice.entry.environment, devices.environment(device), choice.entry.row(m)
        changes = {
            "kernel source": row.source not in ("", catalog.source_hash(choice.entry.key, row.config)),
            # Hardly anyone has the very driver that the shipped tables were tuned on.
            "driver": then.driver != now.driver and not choice.is_shipped,
            "compiler": then.compiler != now.compiler and not choice.is_shipped,
        }
        if changed := " and ".join(name for name, differs in changes.items() if differs):
            whose = "gemmtune's shipped" if choice.is_shipped else "Your gemmtune"
            self._warn_once(whose, f"{whose} table was tuned with another {changed}. It still works; tune again.")

    def _warn_of_unusable(self, config: Config, reason: str) -> None:
        self._warn_once(config.instance, f"gemmtune cannot use {config}: {reason}. It falls back; tune again.")

    def _warn_once(self, topic: Hashable, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warnings.warn(message, stacklevel=1)


@functools.cache
def _recorder(path: str) -> Recorder:
    return Recorder(Path(path))


current = Dispatcher()


def load_table(path: str | os.PathLike[str] | None) -> None:
    """Replaces the user's table. None goes back to GEMMTUNE_TABLE, if set. Captured graphs keep their configs."""
    global current
    current = Dispatcher(None if path is None else table_file.read(Path(path)))
