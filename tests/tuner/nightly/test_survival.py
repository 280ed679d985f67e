"""Signals, and disks that fail."""

import os
import signal
import subprocess
import sys

import pytest

from gemmtune.db import measurements
from gemmtune.kernels.errors import InputError
from tests.db.test_store import execute
from tests.samples import ROOT, python
from tests.tuner.nightly.conftest import JOB
from tests.tuner.test_supervisor import is_running, wait_until

NIGHT = """
import os, pathlib, resource, signal, sys
from gemmtune.tuner.cli import main
from gemmtune.tuner.measure.process_link import ProcessLink
from gemmtune.tuner.nightly import night
from tests.tuner.nightly.conftest import Site
from tests.tuner.scripted import InlineLink

site = Site.__new__(Site)
site.folder = pathlib.Path(sys.argv[1])
signal.signal(signal.SIGINT, signal.default_int_handler)
{}
main(["nightly", str(site.folder / "job.toml")])
"""


def start(site, set_up):
    command = [sys.executable, "-c", NIGHT.format(set_up), site.folder]
    return subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE, text=True)


def test_fifty_kills_lose_nothing_and_repeat_no_finished_key(tmp_path):
    assert python("-m", "tests.tuner.nightly.killer", tmp_path) == "50 kills\n"


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_signal_ends_a_night_cleanly_and_the_next_resumes(site, number, status):
    set_up = "w = site.worker(faults={128: 'hang'}); night.links_for = lambda job: [ProcessLink(w, w.environment)]"
    with start(site, set_up) as process:
        wait_until(lambda: any(line.startswith("screen 128") for line in site.worker().logged("calls")))
        process.send_signal(number)
        errors = process.communicate(timeout=60)[1]
    assert (process.returncode, "Traceback" in errors) == (status, False)
    assert site.summary()["errors"] == ["interrupted"]
    assert not any(map(is_running, site.worker().logged("starts")))
    assert measurements(site.db).failure.isna().all()
    summary = site.night()
    assert (len(summary.tuned), len(summary.published)) == (1, 2)


def test_a_full_disk_gets_one_line_and_loses_nothing(site):
    site.night()
    table, count = site.table.read_bytes(), len(measurements(site.db))
    site.write(JOB.replace("[1, 16]", '"1-8192"'))
    # With this limit, a write that would make the database grow fails.
    set_up = f"""resource.setrlimit(resource.RLIMIT_FSIZE, ({site.db.stat().st_size},) * 2)
night.links_for = lambda job: [InlineLink(site.worker())]"""
    with start(site, set_up) as process:
        errors = process.communicate(timeout=120)[1]
    assert (process.returncode, "Traceback" in errors) == (2, False)
    assert errors.splitlines()[-1].startswith("gemmtune: cannot use the database")
    assert (site.table.read_bytes(), len(measurements(site.db))) == (table, count)
    site.write(JOB)
    assert site.night().status == "success"


def test_a_read_only_folder_is_refused_before_any_work(site):
    site.folder.chmod(0o555)
    # Root may write anywhere, so the night becomes nobody, who may be unable to read Python or the folders above.
    set_up = "import encodings.utf_8_sig; os.chdir(site.folder); site.folder = pathlib.Path()"
    with start(site, set_up + "; os.setuid(65534)" * (os.geteuid() == 0)) as process:
        errors = process.communicate(timeout=120)[1]
    site.folder.chmod(0o755)
    assert (process.returncode, errors.count("\n")) == (2, 1), errors
    assert "cannot be written" in errors


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda site: site.db.write_text("M,N,K\n" * 99), "not a database"),
        (lambda site: execute(site.db, "UPDATE gemmtune_version SET version_num = '9999'"), "schema 9999, newer"),
        (lambda site: site.table.write_text('{"format": "gemmtune-table", "version": 2}'), "version 2, newer"),
    ],
)
def test_a_file_that_is_not_ours_to_change_is_left_alone(site, spoil, cause):
    site.night()
    spoil(site)
    before = site.db.read_bytes(), site.table.read_bytes()
    with pytest.raises(InputError, match=cause):
        site.night(driver="2")
    assert (site.db.read_bytes(), site.table.read_bytes()) == before
