"""One `tune` command, from its checked arguments to its table."""

import collections
import hashlib
import math
import sys
import time
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from gemmtune.db import decisions, races, store
from gemmtune.db.connection import Database, Location, existing
from gemmtune.db.rules import Rules
from gemmtune.db.run import Run
from gemmtune.db.selectors import describe
from gemmtune.kernels.core.buckets import bucket_above
from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.problem import Environment, Key, Problem
from gemmtune.kernels.core.table import Entry, Table
from gemmtune.kernels.dispatch import catalog, orders
from gemmtune.reports import outputs, wording
from gemmtune.reports.exporters import export, format_of
from gemmtune.tuner.measure.samples import try_declarations
from gemmtune.tuner.search.strategy import Strategy
from gemmtune.tuner.shapes.plan import Cell
from gemmtune.tuner.tuning.freshness import barring_rule, why_stale
from gemmtune.tuner.tuning.regressions import Regression
from gemmtune.tuner.tuning.steps import Step, Work
from gemmtune.tuner.tuning.tuning_run import TuningRun
from gemmtune.tuner.workers import pool
from gemmtune.tuner.workers.link import Link
from gemmtune.tuner.workers.recording import RecordingWorker


@dataclass(frozen=True)
class Outcome:
    run: str
    entries: list[Entry]  # in force, for the keys that were asked for
    regressions: list[Regression]  # of the keys that were held back
    skipped: list[Step]
    errors: list[str]


@dataclass(frozen=True)
class TuneCommand:
    cells: Sequence[Cell]
    strategy: Strategy
    time_budget: float | None
    retry_failed: bool
    devices: Sequence[str | torch.device]
    db: Location
    output: Path | None
    force: bool = False
    new_order: bool = False  # of summation, for the batch-invariant keys
    inputs: Sequence[Path] = ()  # that the cells were read from

    def dry_run(self) -> list[Step]:
        environments, database = dict.fromkeys(link.environment for link in self._links()), existing(self.db)
        killed = store.unfinished_runs(database, self._request()) if database else []
        return [step for each in environments for step in self._work(each, database, killed).steps(each.device)]

    def execute(self, progress: bool = False) -> Outcome:
        deadline, links = time.monotonic() + (self.time_budget or math.inf), self._links()
        run = Run(database := Database(self.db, create=True), "tune")
        killed = store.unfinished_runs(database, request := self._request())
        run.begin(request)
        tuning = TuningRun(run, self.strategy, accepts=True, deadline=deadline, resumed=killed)
        with pool.supervised(links) as worker_pools:
            work = {each: self._work(each, database, killed) for each in worker_pools}
            skipped = [step for each in work for step in work[each].steps(each.device) if step.action == "skip"]
            for step in skipped:
                warnings.warn(str(step), stacklevel=1)
            if self.new_order:  # An interrupted command has chosen it for the keys that it skips.
                tuning.new_orders |= {(cell.problem.key, each.device) for each in work for cell in work[each].wanted}
                tuning.new_orders -= {(step.key, step.device) for step in skipped}
            tiers = {environment: own.tiers for environment, own in work.items()}
            workers = tuning.execute(worker_pools, tiers, self.retry_failed, progress)
        run.finish(request)
        if progress:
            keys = sum(len({cell.problem.key for cell in own.wanted}) for own in work.values())
            print(_account(workers, keys - len(tuning.entries)), file=sys.stderr)
        for place, found in tuning.held_back.items():
            way_out = f"`gemmtune accept {run.uuid[:8]}` puts them in force"
            warnings.warn(f"the rows of {describe(*place)} are held back, since {found[0]}; {way_out}", stacklevel=1)
        in_force = {entry.place: entry for entry in store.accepted_table(database)}
        places = [(key, each.device) for each, key in tuning.entries] + [(step.key, step.device) for step in skipped]
        entries = [in_force[place] for place in dict.fromkeys(places) if place in in_force]
        if self.output is not None and entries:
            while export(self.output, self.db, force=self.force) != export(db=self.db, format=format_of(self.output)):
                pass  # Another process has put rows in force meanwhile, and its file may have been replaced by ours.
        found = [each for own in tuning.held_back.values() for each in own]
        return Outcome(run.uuid, entries, found, skipped, list(dict.fromkeys(tuning.errors)))

    def _links(self) -> list[Link]:
        """Refuses any mistake first."""
        if self.time_budget is not None and not self.time_budget > 0:
            raise InputError(f"the time budget must be more than 0 seconds, not {self.time_budget}")
        invariant = {cell.problem.key for cell in self.cells if cell.problem.key.batch_invariant}
        if self.new_order and not invariant:
            raise InputError("only batch-invariant rows have an order of summation to renew; add --batch-invariant")
        path = self.output and outputs.checked_output(self.output, self.db)
        if path and outputs.is_among(path, self.inputs):
            raise InputError(f"the output {path} would overwrite a file that is read; name another")
        links = pool.local_links(self.devices)
        try_declarations([cell.problem for cell in self.cells], self.devices)
        devices = {link.environment.device for link in links}
        for device in devices:
            catalog.competitors(self.cells[0].problem.key, device, self.strategy.family)  # Refuses an unknown family.
            for key in invariant:
                orders.available(key, device, self.strategy.family)  # Refuses a key that has none.
        if path and not self.force:
            buckets = {
                (cell.problem.key, m) for cell in self.cells for m in (outputs.ANY_M, bucket_above(cell.problem.m))
            }
            in_force = store.accepted_table(database) if (database := existing(self.db)) else Table()

            def will_tune(entry: Entry, m: int) -> bool:
                if entry.key.batch_invariant and not self.new_order:  # Only the file knows its order.
                    return False
                return entry.device in devices and (entry.key, m and bucket_above(m)) in buckets

            outputs.check_nothing_lost(path, in_force, database, will_tune)
        return links

    def _request(self) -> str:
        problems = sorted(str(cell.problem) for cell in self.cells)
        search = self.strategy.trials, self.strategy.family, self.retry_failed, *["new order"] * self.new_order
        sampler = self.strategy.sampler if isinstance(self.strategy.sampler, str) else type(self.strategy.sampler)
        return hashlib.sha256(repr((problems, search, sampler, list(map(str, self.devices)))).encode()).hexdigest()

    def _work(self, environment: Environment, database: Database | None, killed: Sequence[str]) -> Work:
        rules = store.rules(database) if database else Rules()
        keys = dict.fromkeys(cell.problem.key for cell in self.cells) if killed else ()
        done = {problem for key in keys if database for problem in _finished(database, environment, key, killed)}
        wanted, skipped = {}, {}
        for cell in self.cells:
            if rule := barring_rule(rules, cell.problem, environment):
                skipped[cell] = f"rule {rule.id} stands, until `gemmtune rules --remove {rule.id}`"
            elif cell.problem in done:
                skipped[cell] = "done before the same command was interrupted"
            else:
                wanted[cell] = "asked for"
        return Work(wanted, skipped, self.time_budget is not None)


def _finished(database: Database, environment: Environment, key: Key, runs: Sequence[str]) -> Iterator[Problem[Key]]:
    """What these runs raced and put in force, if it is still fresh."""
    entry = store.basis(database, environment, key).entry
    with database.reading() as connection:
        log = decisions.read(connection, decisions.about(key, environment.device), decisions.IS_ACCEPTED)
        own = {each.run for each in log}.intersection(runs)
        ms = {race.m for race in races.read(connection, environment, key) if race.run in own}
    return (Problem(key, m) for m in ms if entry and not why_stale(entry, entry.row(m), environment))


def _account(workers: Sequence[RecordingWorker], left_out: int) -> str:
    seconds: dict[str, float] = collections.defaultdict(float)
    for stage, spent in (item for worker in workers for item in worker.seconds.items()):
        seconds[stage] += spent
    spent_in = ", ".join(f"{stage} {spent:.0f} s" for stage, spent in seconds.items())
    lines = [f"Time in the workers: {spent_in or 'none'}"]
    lines += (f"Failed: {each.config} at {each.problem}: {each.failure}" for w in workers for each in w.failures)
    return "\n".join(lines + [f"Not tuned: {wording.count(left_out, 'shape')}"] * (left_out > 0))
