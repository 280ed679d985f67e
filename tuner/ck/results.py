"""Stores ckProfiler's measurements once each, and keeps the rows in force in step with them."""

import functools
from collections.abc import Iterable, Sequence

import sqlalchemy as sa

from gemmtune.db import rows, schema, store
from gemmtune.db.connection import Database
from gemmtune.db.measurement import Measurement
from gemmtune.db.run import Run
from gemmtune.kernels.core.errors import TuningError
from gemmtune.kernels.core.keys.ck import CkKey
from gemmtune.kernels.core.problem import Config, Device, Problem
from gemmtune.kernels.core.table import Entry
from gemmtune.tuner.ck.samples import Sample
from gemmtune.tuner.ck.winners import Record, choose


class ResultWriter:
    """One command's writes. They share a run, which begins only if there is something to write."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self.added = self.failed = 0  # measurements
        self.entries: list[Entry] = []
        self.errors: list[str] = []

    def add(self, samples: Iterable[Sample]) -> None:
        """A key for which nothing may win is noted in `errors`, and the others go on."""
        places: dict[tuple[CkKey, Device], list[Sample]] = {}
        for each in samples:
            if each.measurements:
                key = each.measurements[0].problem.key
                places.setdefault((CkKey(key.n, key.k), each.environment.device), []).append(each)
        for (key, device), own in places.items():
            self._record_new(own, set(self._history(key, device)))
            rules = store.rules(self._database).on(key, device)
            history = [each for each in self._history(key, device) if not rules.denial(each.measurement.config)]
            try:
                if not history:
                    raise TuningError(f"every instance that was measured for {key} is denied")
                self._put_in_force(choose(key, history))
            except TuningError as error:
                self.errors.append(str(error))

    @functools.cached_property
    def _run(self) -> Run:
        return Run(self._database, "ck")

    def _record_new(self, samples: Sequence[Sample], known: set[Record]) -> None:
        """A run of ckProfiler is known by its times, whatever file it comes in. They all share one environment."""
        new: list[Measurement] = []
        for sample in samples:
            if not (records := {Record(sample.environment, each) for each in sample.measurements}) <= known:
                known |= records
                new += sample.measurements
        if new:
            self._run.record(samples[0].environment, new)
            self.added += len(new)
            self.failed += sum(bool(each.failure) for each in new)

    def _put_in_force(self, entry: Entry) -> None:
        """Rules stand above it, as above any tuning."""
        if entry != store.basis(self._database, entry.environment, entry.key).entry:
            with self._run.editing() as editor:
                editor.choose(entry.place, editor.merged(entry, editor.state(entry.place).chosen))
        shape = entry.key.n, entry.key.k
        self.entries += (each for each in store.accepted_table(self._database, shape) if each.place == entry.place)

    def _history(self, key: CkKey, device: Device) -> list[Record]:
        """Oldest first, which after a merge is not the order of the ids."""
        table = schema.measurements
        query = (
            sa.select(*table.c["m", "instance", "kbatch", "source", "stage", "samples_us", "failure"], *rows.CONTEXT)
            .select_from(rows.with_context(table).join(schema.runs))
            .where(rows.is_key(key), rows.is_device(device))
            .order_by(schema.runs.c.started_at, table.c.id)
        )
        with self._database.reading() as connection:
            return [
                Record(
                    rows.environment_of(r),
                    Measurement(
                        Problem(key, r.m),
                        Config(r.instance, r.kbatch),
                        r.source,
                        r.stage,
                        tuple(r.samples_us),
                        failure=r.failure,
                    ),
                )
                for r in connection.execute(query)
            ]
