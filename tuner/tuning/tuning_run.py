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

from rich.console import Console
from rich.progress import Progress, TimeElapsedColumn

from gemmtune.db import store
from gemmtune.db.connection import Database
from gemmtune.db.run import Run
from gemmtune.kernels.core.errors import TuningError
from gemmtune.kernels.core.problem import Environment, Key
from gemmtune.kernels.core.table import Entry, Table
from gemmtune.kernels.dispatch.dispatcher import Dispatcher
from gemmtune.tuner.search.ranker import Ranker
from gemmtune.tuner.search.strategy import Strategy
from gemmtune.tuner.search.training import trained_ranker
from gemmtune.tuner.shapes.plan import Task
from gemmtune.tuner.tuning.key_tuner import KeyTuner
from gemmtune.tuner.workers.link import WorkerGone
from gemmtune.tuner.workers.recording import RecordingWorker
from gemmtune.tuner.workers.supervisor import Supervisor

log = logging.getLogger("gemmtune")
Tiers = Sequence[Sequence[Task]]


@dataclass
class TuningRun:
    run: Run
    strategy: Strategy
    accepts: bool  # whether a finished key is put in force at once, or left pending for a gate
    deadline: float = math.inf  # on the monotonic clock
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
        self._supervisors, self._lock = (
            [each for worker_pool in busy.values() for each in worker_pool],
            threading.Lock(),
        )
        for supervisor in self._supervisors:
            supervisor.start()  # It imports torch while the ranker trains.
        workers = {
            env: [RecordingWorker(each, self.run, retry_failed) for each in worker_pool]
            for env, worker_pool in busy.items()
        }
        columns = (*Progress.get_default_columns(), TimeElapsedColumn())
        shown = progress and bool(busy)
        with Progress(*columns, console=Console(stderr=True), disable=not shown, refresh_per_second=2) as self._bar:
            self._total = self._bar.add_task("", total=sum(len(tier) for tiers in work.values() for tier in tiers))
            self._in_threads(
                [functools.partial(self._lead, list(worker_pool), work[env]) for env, worker_pool in workers.items()]
            )
        return [worker for worker_pool in workers.values() for worker in worker_pool]

    def _lead(self, alive: list[RecordingWorker], tiers: Tiers) -> None:
        device = alive[0].environment.device
        keys = {task.key.op: task.key for tier in tiers for task in tier}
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
        reported = 0.0

        def report(share_done: float) -> None:
            nonlocal reported
            self._bar.update(self._total, advance=share_done - reported, description=f"{task.key.n}x{task.key.k}")
            reported = share_done

        tuner = KeyTuner(worker, self.strategy, ranker, Dispatcher(Table()), worker.has_failed)
        previous = latest_entry(self.run.database, worker.environment, task.key, or_pending=not self.accepts)
        try:
            entry = tuner.tune(task.key, task.ms, previous, seconds, report)
        finally:
            worker.save()
        selection = self.run.propose(entry)
        if self.accepts:
            self.run.accept(selection)
        self.entries[worker.environment, task.key] = entry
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


def latest_entry(database: Database, environment: Environment, key: Key, or_pending: bool) -> Entry | None:
    """What a key's next tuning on a device builds on."""
    if or_pending and (pending := store.pending(database, environment, key)):
        return pending[1]
    return next(iter(store.accepted_table(database, (key.n, key.k)).entries_for(key, environment.device)), None)
