"""Kills nights at random moments, and checks what each leaves. A script, since it forks."""

import os
import random
import signal
import sys
import time
from pathlib import Path

from gemmtune.db import measurements, store
from gemmtune.db.connection import Database
from gemmtune.db.run import Run
from gemmtune.kernels import table_file
from gemmtune.tuner.measure import recording
from tests.tuner.nightly.conftest import JOB, Site

site = Site(Path(sys.argv[1]))
site.write(JOB.replace('["128x1024", "256x1024"]', str([f"{64 * count}x1024" for count in range(1, 5)])))
recording.SAVE_INTERVAL_S = 0
record, log = Run.record, site.worker()


def record_and_acknowledge(self, environment, batch):
    record(self, environment, batch)
    log._log("committed", len(batch))


Run.record = record_and_acknowledge
site.night()
start = time.monotonic()
site.night(driver="2")
duration, chance, driver, kills = time.monotonic() - start, random.Random(0), 3, 0

while kills < 50:
    if (pid := os.fork()) == 0:
        os._exit(site.night(driver=str(driver)).status != "success")
    time.sleep(chance.uniform(0, duration))
    os.kill(pid, signal.SIGKILL)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert status in (0, -signal.SIGKILL)
    kills += status != 0

    assert len(measurements(site.db)) >= sum(map(int, log.logged("committed")))
    published = list(table_file.read(site.table))
    assert len(published) == 4
    assert len({entry.environment for entry in published}) == 1
    assert site.summary()["status"] in ("running", "success")
    driver += published[0].environment.driver == str(driver)  # Makes everything stale again.

assert site.night(driver=str(driver)).status == "success"
with Database(site.db).reading() as connection:
    assert connection.exec_driver_sql("PRAGMA integrity_check").scalar() == "ok"
    # However often a night was cut short, it tuned no key twice.
    assert connection.exec_driver_sql("SELECT count(*) FROM selections").scalar() == 4 * driver
assert len(store.acceptances(Database(site.db))) == 4 * driver
print(kills, "kills")
