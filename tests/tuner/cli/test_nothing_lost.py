"""No command drops a tuned row, or a file, without being told to."""

import itertools
import json
import stat
from pathlib import Path

import pytest

from gemmtune.db import best_config
from gemmtune.db.run import Run
from gemmtune.reports import export, exporters
from gemmtune.tuner import tune
from tests.tuner.machine import FAST, MIDDLING, SLOW, K, Killed, before_first, contender

TABLE = Path("table.json")


def summary():
    return json.loads(Path("summary.json").read_text())


@pytest.mark.parametrize("line", ["nightly job.toml", "tune --shape 128x1024 --m 1 --exhaustive -o table.json"])
def test_a_table_outlives_its_database(machine, line):
    machine.nightly(FAST)
    Path("gemmtune.db").unlink()
    before, machine.screened = TABLE.read_text(), []
    machine.write_job(ns=[128], ms=[1])
    assert "`gemmtune import table.json`" in machine.run(line, 2)
    assert (TABLE.read_text(), machine.screened) == (before, [])
    machine.run("import table.json")
    machine.run(line)
    assert TABLE.read_text() == before


@pytest.mark.parametrize("line", ["export -o table.json", "export --format csv -o table.json", "report -o table.json"])
def test_another_databases_table_is_not_replaced(machine, line):
    machine.nightly(FAST)
    machine.tune(FAST, options="--db other.db")
    before = TABLE.read_text()
    assert "256x1024" in machine.run(f"{line} --db other.db", 2)
    assert TABLE.read_text() == before
    machine.run("export -o table.json --db other.db --force")
    assert TABLE.read_text() == export(db="other.db")


def test_a_job_does_not_write_its_other_outputs_over_a_table(machine):
    machine.tune(FAST, options="-o kept.json")
    machine.write_job(outputs='summary = "kept.json"')
    assert "would overwrite the table" in machine.run("nightly job.toml", 2)
    assert Path("kept.json").read_text() == export()


def test_a_table_that_was_edited_by_hand_stops_a_nightly_run(machine):
    machine.nightly(FAST)
    TABLE.write_text(edited := TABLE.read_text().replace(FAST, SLOW, 1))
    machine.run("nightly job.toml", 2)
    assert (TABLE.read_text(), summary()["status"]) == (edited, "failure")
    assert (len(machine.nightly(FAST, "--force")["published"]), TABLE.read_text()) == (1, export())


@pytest.mark.parametrize("job", ["[[tune]\n", "[[tune]]\nshapes = '128'", "[[tune]]\nsources = 'gone.csv'", None])
def test_a_run_that_fails_early_does_not_leave_success_standing(machine, job):
    machine.write_job(ns=[128], ms=[1])
    machine.nightly(FAST)
    Path("job.toml").write_text(job) if job else Path("job.toml").unlink()
    message = machine.run("nightly job.toml", 2)
    assert (summary()["status"], f"gemmtune: {summary()['errors'][0]}\n") == ("failure", message)


def test_a_run_that_cannot_write_its_table_names_the_file_in_its_summary(machine):
    machine.write_job(ns=[128], ms=[1])
    with before_first(Run, "propose", TABLE.mkdir):
        message = machine.run("nightly job.toml", 2)
    (error,) = summary()["errors"]
    assert (error.endswith("table.json: Is a directory"), message.splitlines()[-1]) == (True, f"gemmtune: {error}")


def test_two_tunes_of_one_key_keep_each_others_rows(machine, location):
    with before_first(Run, "propose", lambda: tune((128, K), m=64, exhaustive=True, db=location)):
        machine.tune(FAST, ms=[1], options=f"--db {location}")
    assert [best_config(m, 128, K, location).time_us for m in (1, 64)] == [pytest.approx(100, abs=0.1)] * 2


def test_two_tunes_into_one_file_leave_both_their_rows_in_it(machine):
    with before_first(exporters, "write_atomically", lambda: tune((256, K), m=1, exhaustive=True, output=TABLE)):
        machine.tune(FAST, ms=[1], options="-o table.json")
    assert len(json.loads(TABLE.read_text())["entries"]) == 2


def test_neither_tune_nor_merge_replaces_a_row_with_a_slower_one(machine):
    machine.tune(MIDDLING)
    machine.tune(SLOW)
    machine.tune(SLOW, ms=[1, 16], options="--db other.db")
    machine.tune(FAST, ms=[64], options="--db other.db")
    assert "Kept rows" in machine.run("merge other.db")
    assert machine.serving() == [MIDDLING, MIDDLING, FAST]


def test_tune_after_an_upgrade_is_gated_too(machine):
    machine.tune(FAST)
    before = export()
    machine.upgrade(slows=[128])
    machine.tune(FAST, status=3)
    assert ("`gemmtune accept" in machine.err.getvalue(), export()) == (True, before)


def test_an_export_replaces_no_database_and_keeps_a_files_mode(machine):
    machine.tune(FAST, ms=[1], options="--db other.db")
    machine.tune(FAST, ms=[1], options="-o table.json")
    assert "would overwrite a database" in machine.run("export -o other.db --force", 2)
    TABLE.chmod(0o604)
    machine.run("export -o table.json")
    assert (stat.S_IMODE(TABLE.stat().st_mode), export(db="other.db")) == (0o604, TABLE.read_text())


def test_a_killed_tune_resumes(machine, monkeypatch):
    line, proposals = "tune --shape 128x1024 --shape 256x1024 --m 1,16 --exhaustive", itertools.count()
    propose = Run.propose

    def die_on_the_second_key(*arguments):
        if next(proposals) == 1:
            raise Killed
        return propose(*arguments)

    monkeypatch.setattr(Run, "propose", die_on_the_second_key)
    with pytest.raises(Killed):
        machine.run(line)
    machine.screened.clear()
    assert sorted(step["action"] for step in machine.json(f"{line} --dry-run")) == ["skip", "tune"]
    assert (len(machine.json(line)["entries"]), machine.screened) == (2, [])
    machine.run(line)  # Once it has finished, the same command tunes afresh.
    assert {n for n, *_ in machine.screened} == {128, 256}


def disturbed(machine, config, factors):
    """The config's next races take these multiples of its time."""
    factors = iter(factors)
    machine.noise = lambda problem, each: next(factors, 1) if each == config else 1


@pytest.mark.parametrize(("factors", "winner"), [([2], FAST), ([2, 2], MIDDLING)])
def test_after_an_upgrade_a_winner_stays_unless_it_is_beaten_twice(machine, factors, winner):
    machine.write_job(ns=[128], ms=[16])
    machine.nightly(FAST)
    machine.upgrade()
    disturbed(machine, contender(FAST, 16), factors)
    machine.nightly(MIDDLING, "--accept-regressions")
    assert best_config(16, 128, K).instance == winner


@pytest.mark.parametrize(("factors", "status"), [([1, 2], 0), ([1, 2, 2], 3)])
def test_the_gate_holds_rows_back_only_after_two_slow_races(machine, factors, status):
    machine.write_job(ns=[128], ms=[16])
    machine.nightly(FAST)
    machine.upgrade()
    disturbed(machine, contender(FAST, 16), factors)  # The first race is the one that chooses.
    machine.nightly(FAST, status=status)


@pytest.mark.parametrize(
    "first",
    [
        "nightly job.toml",
        *(f"tune --shape 128x1024 --m {m} --exhaustive" for m in ("16", "1,16,64,100,200,300,400,500,600")),
    ],
)
def test_one_lucky_race_does_not_make_the_next_upgrade_look_slow(machine, first):
    machine.write_job(ns=[128], ms=[16])
    disturbed(machine, contender(MIDDLING, 16), [0.7])
    machine.run(first)
    assert best_config(16, 128, K).time_us < 100
    machine.upgrade()
    assert machine.nightly(MIDDLING)["status"] == "success"


def test_importing_a_file_lets_an_export_of_another_table_replace_it(machine):
    machine.tune(FAST, ms=[1], options="--db other.db -o table.json")
    assert "gemmtune import table.json" in machine.run("export --table shipped -o table.json", 2)
    machine.run("import table.json")
    machine.run("export --table shipped -o table.json")
    assert "H100" in TABLE.read_text()


@pytest.mark.parametrize(
    "line",
    [
        "tune --shapes input.json -o input.json --force",
        "tune --op moe --shape 128x128 --field routing=input.json -o ./input.json",
        "nightly job.toml",
    ],
)
def test_an_input_is_not_overwritten(machine, line):
    Path("input.json").write_text(before := "n,k\n128,1024" if "--shapes" in line else "[3, 1]")
    section = 'op = "moe"\nshapes = "128x128"\nrouting = "input.json"'
    Path("job.toml").write_text(f'[output]\ntable = "input.json"\n[[tune]]\n{section}')
    assert "would overwrite" in machine.run(line, 2)
    assert Path("input.json").read_text() == before
