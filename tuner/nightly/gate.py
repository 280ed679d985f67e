"""Decides, key by key, whether new rows may replace those in force."""

from collections.abc import Sequence

from gemmtune.db import store
from gemmtune.db.connection import Database
from gemmtune.db.run import Run
from gemmtune.db.selectors import describe
from gemmtune.kernels.core.errors import TuningError
from gemmtune.kernels.core.table import Entry
from gemmtune.tuner.nightly.summary import Summary
from gemmtune.tuner.tuning.progress import Progress
from gemmtune.tuner.tuning.regressions import race_again, regressions
from gemmtune.tuner.workers.link import DeviceUnavailable, WorkerGone
from gemmtune.tuner.workers.recording import RecordingWorker


class Gate:
    """What passes is put in force together, at the end. What fails is kept for review, and tuned again next time."""

    def __init__(self, run: Run, summary: Summary, tolerance: float, accept_regressions: bool, progress: bool) -> None:
        self._run, self._summary, self._progress = run, summary, Progress(0, progress)
        self._tolerance, self._accept_regressions = tolerance, accept_regressions
        self._passed: dict[int, str] = {}

    def examine(self, pending: Sequence[tuple[int, Entry]], workers: Sequence[RecordingWorker]) -> None:
        summary, alive = self._summary, list(workers)
        for selection, entry in pending:
            name = describe(*entry.place)
            try:
                faults, slowdowns = _examine(entry, alive, self._run.database, self._tolerance)
            except (DeviceUnavailable, WorkerGone) as error:  # Not the entry's fault, so it stays pending.
                summary.errors.append(f"{name} could not be gated: {error}")
                continue
            except TuningError as error:
                faults, slowdowns = [f"{name} fails at the gate: {error}"], []
            summary.errors += faults
            summary.regressions += slowdowns
            if faults or (slowdowns and not self._accept_regressions):
                self._run.hold_back(selection, "fault" if faults else "regression", faults or slowdowns)
                summary.held_back.append(name)
                self._progress.log(f"held back {name}: {(faults or slowdowns)[0]}")
            else:
                self._passed[selection] = name

    def publish(self) -> None:
        if self._passed:
            self._run.accept(*self._passed)
            self._summary.published = list(self._passed.values())


def _examine(
    entry: Entry, workers: list[RecordingWorker], database: Database, tolerance: float
) -> tuple[list[str], list[str]]:
    """Its faults and its regressions, on the first worker that is alive. Pins are verified along with it."""
    served = store.rules(database).on(*entry.place).pinned(entry)
    while workers:
        worker = workers[0]
        try:
            for each in dict.fromkeys([served, entry]):
                if faults := [f"{at.key} {at.row}: {at.fault}" for at in worker.verify(each) if at.fault]:
                    return faults, []
            found = list(map(str, regressions(entry, worker, database, tolerance)))
            worker.save()
            race_again(entry, worker, database)
            return [], found
        except WorkerGone:
            del workers[0]
        finally:
            worker.save()
    raise WorkerGone("no worker is left")
