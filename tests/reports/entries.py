"""Entries and runs for the tests of reports."""

from gemmtune.db.connection import Database
from gemmtune.db.run import Run
from gemmtune.kernels.core.table import Entry, Row, Timing
from tests.samples import H100, KEY, environment


def timing(m, time_us, anchor_us, gain=1.0):
    return Timing(m, time_us, time_us, time_us, time_us * gain, anchor_us)


def ranges(*rows, key=KEY, device=H100, driver="580", source="abc"):
    """Each row is its first M, its config and perhaps a timing, and runs up to the next."""
    ends = [row[0] - 1 for row in rows[1:]] + [None]
    built = (Row(m, end, config, source, *rest) for (m, config, *rest), end in zip(rows, ends, strict=True))
    return Entry(environment(device, driver), key, tuple(built))


def publish(db, *entries):
    """One run that puts all of these in force. Returns its uuid."""
    run = Run(Database(db, create=True))
    run.accept(*map(run.propose, entries))
    return run.uuid
