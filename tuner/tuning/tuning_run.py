"""Runs tasks on every worker at once. Only this process writes to the database."""

import collections
import copy
import functools
import logging
import math
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field

from gemmtune.db import store
from gemmtune.db.run import Run
from gemmtune.db.selectors import Place, describe
from gemmtune.kernels.core.errors import TuningError
from gemmtune.kernels.core.problem import Environment, Key
from gemmtune.kernels.core.table import Entry, Table
from gemmtune.kernels.dispatch.dispatcher import Dispatcher
from gemmtune.reports import wording
from gemmtune.tuner.search.ranker import Ranker
from gemmtune.tuner.search.strategy import Strategy
from gemmtune.tuner.search.training import trained_ranker
from gemmtune.tuner.shapes.plan import Task
from gemmtune.tuner.tuning.freshness import why_stale
from gemmtune.tuner.tuning.key_tuner import KeyTuner
from gemmtune.tuner.tuning.progress import Progress
from gemmtune.tuner.tuning.regressions import Regression, race_again, regressions
from gemmtune.tuner.workers.link import WorkerGone
from gemmtune.tuner.workers.recording import RecordingWorker
from gemmtune.tuner.workers.supervisor import Supervisor

log = logging.getLogger("gemmtune")
FEW_MS = 8  # With more, the rows vouch for each other at the next gate, and a second race is not worth its time.
Tiers = Sequence[Sequence[Task]]


@dataclass
class TuningRun:
    run: Run
    strategy: Strategy
    accepts: bool  # whether a finished key is put in force at once, or left pending for a gate
    deadline: float = math.inf  # on the monotonic clock
    resumed: Sequence[str] = ()  # the runs that were killed at the same work
    new_orders: set[Place] = field(default_factory=set)  # whose order of summation is yet to be chosen afresh
    held_back: dict[Place, list[Regression]] = field(default_factory=dict, init=False)
    entries: dict[tuple[Environment, Key], Entry] = field(default_factory=dict, init=False)
    errors: list[str] = field(default_factory=list, init=False)

    def execute(
        self,
        worker_pools: Mapping[Environment, Sequence[Supervisor]],
        work: Mapping[Environment, Tiers],
        retry_failed: bool = False,
        progress: bool = False,
    ) -> list[RecordingWorker]:
        """Returns the workers that took part. A task that fails is noted in `errors`, and the others go on."""
        busy = {environment: worker_pools[environment] for environment, tiers in work.items() if any(tiers)}
        self._supervisors = [each for worker_pool in busy.values() for each in worker_pool]
        self._lock = threading.Lock()
        for supervisor in self._supervisors:
            supervisor.start()
        workers = {
            env: [RecordingWorker(each, self.run, retry_failed, self.resumed) for each in worker_pool]
            for env, worker_pool in busy.items()
        }
        self._progress = Progress(sum(len(tier) for tiers in work.values() for tier in tiers), progress)
        with self._progress.showing():
            self._in_threads([functools.partial(self._run_tiers, list(own), work[env]) for env, own in workers.items()])
        return [worker for worker_pool in workers.values() for worker in worker_pool]

    def _run_tiers(self, alive: list[RecordingWorker], tiers: Tiers) -> None:
        device = alive[0].environment.device
        keys = {task.key.op: task.key for tier in tiers for task in tier}
        first = next(task for tier in tiers for task in tier)
        KeyTuner(alive[0], self.strategy, None, Dispatcher(Table())).compile_ahead(first.problems)
        rankers = {op: trained_ranker(key, device, self.strategy, self.run.database) for op, key in keys.items()}
        for queue in map(collections.deque, tiers):
            while queue and alive:  # A lost worker may hand a task back after the others have finished.
                self._in_threads([functools.partial(self._work, worker, queue, alive, rankers) for worker in alive])

    def _work(
        self,
        worker: RecordingWorker,
        queue: collections.deque[Task],
        alive: list[RecordingWorker],
        rankers: Mapping[str, Ranker | None],
    ) -> None:
        while claim := self._claim(queue, len(alive)):
            task, seconds = claim
            try:
                self._perform(task, seconds, worker, copy.copy(rankers[task.key.op]))  # The copy learns on its own.
            except WorkerGone as error:
                with self._lock:
                    queue.appendleft(task)
                    alive.remove(worker)
                    if not alive:
                        self.errors.append(f"no worker is left for {worker.environment.device.name}: {error}")
                    elif not error.on_purpose:
                        log.warning("A worker is lost, and the others take over: %s", error)
                return
            except TuningError as error:
                self.errors.append(str(error))
                self._progress.log(f"failed {describe(task.key, worker.environment.device)}: {error}")

    def _claim(self, queue: collections.deque[Task], workers: int) -> tuple[Task, float] | None:
        """The next task, and its share by weight of the time that is left. A run always does at least one."""
        with self._lock:
            left = self.deadline - time.monotonic()
            if left <= 0 and (self.entries or self.errors):
                queue.clear()
            if not queue:
                return None
            share = min(1, workers * queue[0].weight / sum(task.weight for task in queue))
            return queue.popleft(), left * share

    def _perform(self, task: Task, seconds: float, worker: RecordingWorker, ranker: Ranker | None) -> None:
        key, environment, database = task.key, worker.environment, self.run.database
        start, reported = time.monotonic(), 0.0

        def report(share_done: float) -> None:
            nonlocal reported
            self._progress.advance(share_done - reported, f"{key.n}x{key.k}")
            reported = share_done

        if (key, environment.device) not in self.held_back:  # Its other M would only be held back in turn.
            tuner = KeyTuner(worker, self.strategy, ranker, Dispatcher(Table()), worker.has_failed, worker.is_denied)
            basis = store.basis(database, environment, key, or_pending=not self.accepts)
            try:
                if key.batch_invariant:
                    place = key, environment.device
                    settled = basis.entry or store.serving(database, *place)
                    tuner = tuner.in_order(key, task.cells, settled, is_new=place in self.new_orders)
                entry = tuner.tune(key, task.ms, basis.entry, seconds - (time.monotonic() - start), report)
                is_gated = self.accepts and basis.entry and _is_stale(basis.entry, environment)
                slowdowns = regressions(entry, worker, database) if is_gated else []
                if self.accepts and len(task.ms) <= FEW_MS:
                    worker.save()
                    race_again(entry, worker, database)
            finally:
                worker.save()
            selection = self.run.propose(entry, basis)
            if slowdowns:
                self.run.hold_back(selection, "regression", list(map(str, slowdowns)))
                self.held_back[entry.place] = slowdowns
            elif self.accepts:
                self.run.accept(selection)
            self.entries[environment, key] = entry
            self.new_orders.discard(entry.place)
            spent = f"{wording.count(len(task.ms), 'value')} of M in {time.monotonic() - start:.1f} s"
            self._progress.log(f"tuned {describe(*entry.place)}: {spent}")
        report(1)

    def _in_threads(self, jobs: Sequence[Callable[[], None]]) -> None:
        with ThreadPoolExecutor(len(jobs) or 1) as pool:
            try:
                for job in as_completed([pool.submit(job) for job in jobs]):
                    job.result()
            except BaseException:  # Ctrl-C too. The threads save what they have measured, and end.
                for supervisor in self._supervisors:
                    supervisor.close()
                raise


def _is_stale(entry: Entry, now: Environment) -> bool:
    """If not, the races that a new row had to win are all the gate that it needs."""
    return any(row.timing and why_stale(entry, row, now) for row in entry.rows)
