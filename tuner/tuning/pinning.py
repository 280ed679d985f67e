"""Checks a config that a user has picked, times it beside the tuned ones, and pins it."""

import re
from collections.abc import Sequence
from dataclasses import replace

from gemmtune.db import overrides, query, store
from gemmtune.db.connection import Database, Location, existing
from gemmtune.db.editor import Changes
from gemmtune.db.rules import Pin
from gemmtune.db.run import Run
from gemmtune.db.selectors import Selectors, describe
from gemmtune.kernels.core.buckets import ALL_BUCKETS, MAX_M, bucket_above
from gemmtune.kernels.core.errors import InputError, TuningError
from gemmtune.kernels.core.keys.registry import make_key
from gemmtune.kernels.core.problem import Config, Key, Problem
from gemmtune.kernels.core.table import Entry, Row, Table, Timing
from gemmtune.kernels.dispatch import catalog, orders
from gemmtune.kernels.dispatch.dispatcher import Dispatcher
from gemmtune.kernels.dispatch.fallback import fallbacks
from gemmtune.tuner.measure.worker import Worker
from gemmtune.tuner.selection import ranges
from gemmtune.tuner.selection.race import Race
from gemmtune.tuner.workers import pool
from gemmtune.tuner.workers.link import Link
from gemmtune.tuner.workers.recording import RecordingWorker


def pin(db: Location, selectors: Selectors, span: str, config: Config, reason: str = "") -> Changes:
    """The selectors name N and K. A key that was never tuned takes its defaults for what they leave out."""
    # Without a source hash, an edit of the kernel brings no warning that tuning could not end. The gate verifies it.
    row = Row(*_parse_span(span), config, source="")
    key, link = _target(existing(db), selectors)
    if why := catalog.why_not(config, key, link.environment.device):
        way_out = f"with the key's options, `gemmtune run 1 {key.n} {key.k} --list` names those that can"
        raise InputError(f"{config} cannot run {key}: {why}; {way_out}")
    run = Run(Database(db, create=True), "pin")
    with pool.supervised([link]) as worker_pools:
        ((environment, (supervisor,)),) = worker_pools.items()
        worker = RecordingWorker(supervisor, run, retry_failed=True)
        if denial := store.rules(run.database).on(key, environment.device).denial(config):
            raise InputError(f"{denial} bars this instance; lift it with `gemmtune rules --remove {denial.id}`")
        device, chosen = environment.device, store.basis(run.database, environment, key).entry
        settled = chosen or store.serving(run.database, key, device)
        order = Dispatcher(Table([settled] if settled else [])).order(key.as_called, device)
        if why := orders.why_not(config, key, device, order):
            raise InputError(f"{config} would change the results of {key}: {why}; pin a config of that order")
        default = Entry(environment, key, ranges.default_rows(key, device, Dispatcher(Table()), order))
        try:
            rule = Pin(key.op, key.identity, environment, _timed(row, chosen or default, worker), reason=reason)
            _verify(rule, default, worker)
        except TuningError as error:
            raise TuningError(f"nothing is pinned: {error}") from None
        finally:
            worker.save()
    return overrides.pin(run, rule, default)


def _parse_span(text: str) -> tuple[int, int | None]:
    if not (parts := re.fullmatch(r"\s*(\d{1,12})\s*(?:-\s*(\d{1,12})|([+-]))?\s*", text)):
        raise InputError(f"a pin takes one range of M, such as 16, 1-16 or 129+, not {text!r}")
    low, high = int(parts[1]), int(parts[2] or parts[1])
    if not 1 <= low <= high <= MAX_M:
        raise InputError(f"the range of M must ascend from 1 to at most {MAX_M}, not {text!r}")
    return low, None if parts[3] else high


def _target(database: Database | None, selectors: Selectors) -> tuple[Key, Link]:
    fields = dict(selectors.values)
    device, op = str(fields.pop("device", "")), str(fields.pop("op", "int4"))
    links = {link.environment.device: link for link in reversed(pool.local_links(["cpu"] if "cpu" in device else []))}
    tuned = query.among(store.accepted_table(database), selectors) if database else []
    if here := [entry for entry in tuned if entry.device in links]:
        entry = query.only_answer(here)
        return entry.key, links[entry.device]
    if tuned:
        raise InputError(f"a pin is run before it is taken, so pin {describe(*tuned[0].place)} on such a device")
    key = make_key(op, fields)
    found: Sequence[Link] = [link for each, link in links.items() if device.lower() in each.name.lower()]
    if len(found) != 1:
        raise InputError(
            f"choose one of this machine's devices with --device: {'; '.join(each.name for each in links)}"
        )
    return key, found[0]


def _timed(row: Row, chosen: Entry, worker: Worker) -> Row:
    """Races it in each bucket against the row that it would cover, which also checks every element."""
    key, device = chosen.key, worker.environment.device
    top = row.m_max or max(key.buckets[-1], bucket_above(row.m_min))
    for m in [*(m for m in ALL_BUCKETS if row.m_min <= m < top), top]:
        rivals = [
            chosen.row(m).config,
            fallback := fallbacks(Problem(key, m), device, None, orders.order_of(chosen))[0],
        ]
        race = Race(
            worker, Problem(key, m), [row.config, *(each for each in rivals if not catalog.why_not(each, key, device))]
        )
        race.require(row.config)
    if failure := worker.audit(Problem(key, max(row.m_min, top - (top % 8 == 0))), [row.config])[0].failure:
        raise TuningError(f"{row.config} fails for {key}: {failure}")
    low, mean, high = race.time(row.config)
    times = (mean, low, high, race.time(fallback if fallback in race.finishers else row.config).mean, race.anchor_us)
    return replace(row, timing=Timing(top, *(round(us, 2) for us in times)))


def _verify(rule: Pin, default: Entry, worker: Worker) -> None:
    """Where a pin alters a batch-invariant key's bits, the fault may show in the row after it."""
    for verdict in worker.verify(rule.over(default)):
        if verdict.fault and (rule.row.covers(verdict.row.m_min) or default.key.batch_invariant):
            raise TuningError(f"{verdict.key} {verdict.row}: {verdict.fault}")
