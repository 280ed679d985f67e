"""explain, rollback, accept, import, pin, deny, forget and rules, as a team would use them."""

import dataclasses
import datetime
import json
import re
from pathlib import Path

import pytest

from gemmtune.db import best_config, editor, winners
from gemmtune.db.run import Run
from gemmtune.reports import export
from tests.tuner.machine import FAST, MIDDLING, SLOW, before_first, killed

PIN = f"pin 128x1024 --m 9-16 --instance {SLOW} --kbatch 2"


def table():
    return Path("table.json").read_text()


def test_explain_names_the_winner_its_rivals_their_margins_and_the_run(machine):
    machine.nightly(SLOW)
    machine.upgrade()
    run = machine.nightly(FAST)["run"]
    machine.tune(FAST, n=256)
    found = machine.json("explain 12 128 1024")
    assert (found["winner"]["instance"], found["run"], found["command"], found["raced_m"]) == (FAST, run, "nightly", 16)
    assert (found["rivals"][0]["instance"], found["rivals"][0]["margin"]) == (SLOW, pytest.approx(0.4))
    assert all(word in machine.run("explain 12 128 1024") for word in (FAST, "+40.0%", run, found["date"][:10]))
    assert "no race" in machine.run("explain 5000 128 1024")
    machine.run("explain 1 64 1024", 1)


def test_a_run_that_was_rolled_back_returns_only_when_its_cause_changes(machine):
    good, before = machine.nightly(SLOW)["run"], table()
    machine.upgrade()
    bad, after = machine.nightly(FAST)["run"], table()
    machine.run(f"rollback {good[:8]}")
    summary = machine.nightly(FAST)
    assert (summary["tuned"], len(summary["published"]), table()) == ([], 2, before)
    assert {step["action"] for step in machine.json("nightly job.toml --dry-run")} == {"skip"}
    machine.tune(FAST)
    assert ("rules --remove" in machine.err.getvalue(), export()) == (True, before)

    machine.run(f"rollback {bad}")  # A rollback can be undone too.
    assert export() == after
    machine.run(f"rollback {good}")
    machine.upgrade()
    assert (len(machine.nightly(FAST)["tuned"]), machine.serving()) == (2, [FAST] * 3)


def test_a_rollback_leaves_the_shapes_that_are_not_selected(machine):
    good = machine.nightly(SLOW)["run"]
    machine.upgrade()
    machine.nightly(FAST)
    machine.run(f"rollback {good} --shape 256x1024")
    assert (machine.serving(128), machine.serving(256)) == ([FAST] * 3, [SLOW] * 3)


def test_a_rollback_restores_which_pin_covers_which(machine):
    machine.run(f"pin 128x1024 --m 1-64 --instance {MIDDLING}")
    machine.run(PIN)
    both, before = machine.json("runs")[-1]["run"], export()
    machine.run("rules --remove 1")
    machine.run(f"rollback {both}")
    assert (export(), machine.serving()) == (before, [MIDDLING, SLOW, MIDDLING])


def test_runs_keep_their_order_when_the_clock_steps_back(machine, monkeypatch):
    first, before = machine.nightly(SLOW)["run"], table()
    monkeypatch.setattr(editor, "now", lambda: datetime.datetime(2020, 1, 1))
    machine.tune(FAST)
    assert [run["command"] for run in machine.json("runs")] == ["nightly", "tune"]
    assert export(run=first) == before


@pytest.fixture
def held_back(machine):
    """The run in which one shape became faster, and the other slower."""
    machine.write_job(outputs='report = "report.html"')
    machine.nightly(SLOW)
    machine.upgrade(slows=[256])
    return machine.nightly(FAST, status=3)["run"]


def test_one_regression_does_not_hold_back_the_good_shapes(machine, held_back):
    assert (machine.serving(128, table="table.json"), machine.serving(256, table="table.json")) == (
        [FAST] * 3,
        [SLOW] * 3,
    )


def test_a_run_that_was_held_back_can_be_reviewed_with_its_reasons(machine, held_back):
    (held,) = machine.json("runs")[-1]["held_back"]
    assert (held["key"]["n"], held["verdict"], held["run"]) == (256, "regression", held_back)
    assert machine.json("diff")["held_back"] == [held]
    for text in (*map(machine.run, ("runs", "diff", "explain 1 256 1024")), Path("report.html").read_text()):
        assert held["reasons"][0] in text
    machine.run(f"export --run {held_back} -o reviewed.json")
    assert machine.serving(256, table="reviewed.json") == [FAST] * 3


def test_accept_publishes_the_very_rows_that_were_reviewed(machine, held_back):
    reviewed = machine.run(f"export --run {held_back}")
    machine.nightly(MIDDLING, status=3)
    machine.run(f"accept {held_back}")
    assert (machine.nightly(MIDDLING)["tuned"], table()) == ([], reviewed)


def test_rows_that_gave_wrong_results_cannot_be_accepted(machine):
    machine.nightly(SLOW)
    machine.upgrade()
    with before_first(Run, "propose", lambda: setattr(machine, "wrong", [FAST])):
        run = machine.nightly(FAST, status=1)["run"]
    assert "held back for a fault" in machine.run(f"accept {run}", 2)
    assert FAST not in machine.serving(128) + machine.serving(256)


def test_a_pin_holds_through_tuning_and_merges_until_it_is_lifted(machine):
    machine.nightly(MIDDLING)
    machine.run(f"{PIN} --reason 'steadier under load'")
    assert machine.json("explain 16 128 1024")["displaced"]["cost"] == pytest.approx(140 / 120 - 1)
    assert "steadier under load" in machine.run("rules")
    machine.upgrade()
    machine.nightly(MIDDLING)
    machine.tune(MIDDLING)
    machine.tune(FAST, options="--db other.db")
    machine.run("merge other.db")
    assert machine.serving() == [FAST, SLOW, FAST]
    assert winners(n=128).query("pinned").m_min.tolist() == [9]
    machine.run("rules --remove 1")
    assert (machine.serving(), machine.json("rules")) == ([FAST] * 3, [])


def test_a_pin_that_gives_wrong_results_is_not_taken(machine):
    machine.nightly(FAST)
    machine.wrong = [SLOW]
    machine.run(PIN, 1)
    assert "nothing is pinned" in machine.err.getvalue()
    assert (export(), machine.json("rules")) == (table(), [])


def test_a_real_kernel_can_be_pinned_where_nothing_was_tuned(run):
    run("pin 64x512 --m 1-2 --instance cpu-64x128x256 --kbatch 2 --device cpu")
    assert (best_config(2, 64, 512).kbatch, best_config(2, 64, 512).time_us > 0) == (2, True)


def test_a_denied_instance_gives_way_to_the_runner_up_and_is_never_measured_again(machine):
    machine.nightly(SLOW)
    machine.tune(FAST)
    machine.run("deny 'cpu-64x128x2*' --shape 128x1024")
    assert machine.serving() == [SLOW] * 3
    assert machine.json("explain 16 128 1024")["displaced"]["cost"] == pytest.approx(0.4)
    machine.screened.clear()
    assert len(machine.nightly(FAST)["tuned"]) == 1
    assert FAST not in {*machine.serving(), *(config.instance for *_, config in machine.screened)}
    machine.tune(FAST, n=256)
    assert machine.serving(256) == [FAST] * 3


def test_a_denied_row_that_never_raced_gets_the_cost_models_next_choice(machine):
    machine.run("import shipped --shape 8192x8192 --dtype fp16 --symmetric")
    machine.run("deny 'hopper-[12]??x*'")
    assert re.match(r"hopper-(64|80|96)x|ampere-128x", best_config(4096, 8192, 8192).instance)


def test_a_devices_whole_name_spares_another_whose_name_holds_it(machine):
    for name, ns in (("GPU L4", [128]), ("GPU L40S", [128, 256])):
        machine.device = dataclasses.replace(machine.device, name=name)
        machine.write_job(ns)
        machine.nightly(FAST)
    machine.run(f"deny {FAST} --device 'GPU L4'")
    machine.run("forget 256x1024 --device 'GPU L4'", 1)
    assert FAST not in machine.serving(device="GPU L4")
    assert machine.serving(device="L40S") == machine.serving(256) == [FAST] * 3


def test_a_forgotten_shape_stays_out_until_the_rule_is_lifted(machine):
    machine.nightly(FAST)
    machine.run("forget 128x1024")
    machine.tune(FAST, options="--db other.db")
    machine.run("merge other.db")
    assert (len(machine.nightly(FAST)["removed"]), set(winners().n)) == (1, {256})
    assert len(json.loads(table())["entries"]) == 1
    with pytest.raises(LookupError, match=r"rule 1: forget .* until `gemmtune rules --remove 1`"):
        best_config(1, 128, 1024)
    machine.run("rules --remove 1")
    assert machine.serving() == [FAST] * 3


def test_rules_that_are_set_while_a_killed_run_awaits_the_gate_hold(machine):
    with before_first(Run, "accept", lambda: 1 / 0), pytest.raises(ZeroDivisionError):
        machine.nightly(FAST)
    with killed(commits=0):
        machine.run(PIN)
    assert machine.json("rules") == []
    machine.run(PIN)
    machine.run(f"deny {FAST} --shape 256x1024")
    machine.nightly(MIDDLING)
    assert (machine.serving(128)[1], machine.serving(256)) == (SLOW, [MIDDLING] * 3)


def test_an_imported_row_stays_until_it_is_beaten(machine):
    machine.tune(MIDDLING, options="--db elsewhere.db")
    document = json.loads(export(db="elsewhere.db"))
    for entry in document["entries"]:  # as typed by hand, without times
        entry["rows"] = [
            {name: row[name] for name in ("m_min", "m_max", "instance", "kbatch")} for row in entry["rows"]
        ]
    Path("typed.json").write_text(json.dumps(document))
    machine.run("import typed.json")
    machine.tune(SLOW, options="--db other.db")
    machine.run("merge other.db")
    machine.nightly(SLOW)
    assert machine.serving() == [MIDDLING] * 3
    machine.tune(FAST)
    assert machine.serving() == [FAST] * 3


@pytest.mark.parametrize(
    ("line", "status", "cause"),
    [
        ("rollback nosuch", 2, "0 runs"),
        ("rollback ''", 2, "`gemmtune runs` lists them"),
        ("accept RUN", 1, "held back nothing"),
        ("import job.toml", 2, "is not JSON"),
        ("forget 64x1024", 1, "nothing in force for 64x1024"),
        ("deny 'cpu-*'", 2, "leaves no instance"),
        ("deny ' '", 2, "blank"),
        ("deny x --reason \udcff", 2, "cannot hold one of the values"),
        ("rules --remove 7", 2, "no rule '7'"),
        (PIN.replace("9-16", "16-9"), 2, "must ascend"),
        (PIN.replace("9-16", "1,16"), 2, "one range of M"),
        (PIN.replace(SLOW, "cpu-1x1x1"), 2, "--list"),
        (f"{PIN} --kbatch 99", 2, "KBatch must be"),
    ],
)
def test_a_mistake_gets_one_line_and_changes_nothing(machine, line, status, cause):
    machine.write_job(ns=[128], ms=[1])
    machine.run(line.replace("RUN", machine.nightly(FAST)["run"]), status)
    (message,) = machine.err.getvalue().splitlines()
    assert cause in message
    assert (export(), len(machine.json("runs"))) == (table(), 1)
