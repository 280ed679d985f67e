"""A key's order of summation through the commands, on an imaginary H100."""

import collections
import functools
import shutil
from pathlib import Path
from unittest import mock

import pytest

from gemmtune.db import best_config, store
from gemmtune.db.connection import Database
from gemmtune.kernels.core import table_file
from gemmtune.kernels.core.problem import Config, Problem
from gemmtune.kernels.dispatch import catalog, orders
from gemmtune.kernels.formats.int4.format import Int4Key
from gemmtune.tuner.selection.order_choice import CONFIGS, ORDERS, weighted_ms
from gemmtune.tuner.shapes.plan import Cell
from gemmtune.tuner.tuning.progress import Progress
from tests.samples import H100, H200
from tests.tuner.machine import Killed

KEY = Int4Key(4096, 512, batch_invariant=True)
WHOLE, HALVES, QUARTERS = "wgmma-4", "wgmma-2+2", "wgmma-1+1+1+1"
TUNE = "tune --shape 4096x512 --trials 2 --sampler random"
CLUSTER = "hopper-16x64x128-w1x1-s4"


@pytest.fixture
def h100(machine):
    """A config takes 100 us, unless `times` has a function of M for its order."""
    machine.device, machine.times = H100, {}

    def time_us(n, m, config):
        return machine.times.get(catalog.order(KEY, config), lambda m: 100)(m)

    machine.time_us = time_us
    return machine


def tune(machine, favoured, m="1,4096", options="", status=0):
    machine.times = {favoured: lambda m: 10}
    return machine.run(f"{TUNE} --batch-invariant --m {m} {options}", status)


def in_force(db="gemmtune.db"):
    """The orders of all the batch-invariant rows."""
    (entry,) = (entry for entry in store.accepted_table(Database(db)) if entry.key == KEY)
    return {catalog.order(KEY, row.config) for row in entry.rows}


def test_the_order_is_the_best_over_all_m_and_takes_few_measurements(h100):
    h100.times = {QUARTERS: lambda m: 9 if m == 1 else 30, HALVES: lambda m: 11, WHOLE: lambda m: 20 if m < 999 else 10}
    h100.run(f"{TUNE} --batch-invariant --m 1,4096")
    assert in_force() == {HALVES}
    assert len(h100.screened) <= (ORDERS + 1) * CONFIGS * len(orders.spread_of_m(KEY)) + 2 * 2


@pytest.mark.parametrize(("counts", "order"), [((99999, 1), QUARTERS), ((1, 99999), WHOLE)])
def test_recorded_traffic_weighs_the_choice(h100, counts, order):
    h100.times = {QUARTERS: lambda m: 10 if m < 99 else 20, WHOLE: lambda m: 20 if m < 99 else 10}
    Path("traffic.csv").write_text("m,n,k,count\n2,4096,512,{}\n3000,4096,512,{}".format(*counts))
    h100.run("tune --shapes traffic.csv --trials 2 --sampler random --batch-invariant --time-budget 999")
    assert in_force() == {order}


def test_captured_calls_weigh_as_much_as_all_the_counted_ones():
    cells = [Cell(Problem(KEY, 8), 1, captured=True, counted=True), Cell(Problem(KEY, 3000), 9e9, counted=True)]
    weights = weighted_ms(KEY, cells)
    assert list(weights) == [1, 8, 64, 256, 1024, 3000]
    assert weights[8] == weights[3000] > 20 * weights[64] > 0


def test_the_fallbacks_order_stays_if_it_ties_and_no_m_is_measured_above_those_asked_for(h100):
    h100.run(f"{TUNE} --batch-invariant --m 1,16")
    assert in_force() == {orders.default_order(KEY, H100)}
    assert max(m for _, m, _ in h100.screened) == 16


def test_the_order_stays_until_a_new_one_is_asked_for_and_diff_says_when_it_changes(h100):
    tune(h100, HALVES)
    h100.upgrade()
    h100.times[QUARTERS] = lambda m: 1
    h100.run(f"{TUNE} --batch-invariant --m 64")
    Path("job.toml").write_text('trials = 2\n[[tune]]\nshapes = "4096x512"\nm = [1, 256]\nbatch_invariant = true')
    assert h100.json("nightly job.toml")["published"]
    assert in_force() == {HALVES}
    assert "order" not in h100.run("diff")

    tune(h100, QUARTERS, options="--new-order")
    assert in_force() == {QUARTERS}
    assert f"order of summation: {HALVES} -> {QUARTERS}" in h100.run("diff")
    found = h100.json("diff")
    assert found["changed"][0]["order"] == {"old": HALVES, "new": QUARTERS}

    h100.run(f"rollback {found['old']}")
    assert in_force() == {HALVES}


def test_an_interrupted_change_of_order_is_not_made_twice(h100):
    Path("traffic.csv").write_text("m,n,k,count\n1,4096,512,99999\n64,4096,512,1")
    tune(h100, HALVES)
    line = "tune --shapes traffic.csv --trials 2 --sampler random --batch-invariant --new-order --time-budget 999"
    h100.times = {QUARTERS: lambda m: 1}
    with mock.patch.object(Progress, "log", side_effect=Killed), pytest.raises(Killed):  # once the first M is in force
        h100.run(line)
    h100.times = {WHOLE: lambda m: 1}
    h100.run(line)
    assert "done before" in h100.err.getvalue()
    assert best_config(64, 4096, 512).measured_m == 64
    assert in_force() == {QUARTERS}


def test_a_merge_takes_another_order_only_if_it_was_asked_for_in_place_of_this_one(h100):
    tune(h100, HALVES, "1")
    shutil.copy("gemmtune.db", "copy.db")
    tune(h100, QUARTERS, options="--db stranger.db")
    h100.run("merge stranger.db")
    assert in_force() == {HALVES}
    tune(h100, QUARTERS, options="--db copy.db --new-order")
    h100.run("merge copy.db")
    assert in_force() == {QUARTERS}


def test_experts_keep_their_order_under_another_routing(h100):
    Path("routing.json").write_text("[9, 1]")
    line = f"{TUNE} --batch-invariant --m 1 --op moe --field experts=2 --field projection=down"
    for favoured, options in ((HALVES, ""), (QUARTERS, "--field routing=routing.json")):
        h100.times = {favoured: lambda m: 1}
        h100.run(f"{line} {options}")
    assert [orders.order_of(entry) for entry in store.accepted_table(Database("gemmtune.db"))] == [HALVES] * 2


def test_pins_and_denials_keep_the_order(h100):
    tune(h100, HALVES)
    pin = functools.partial("pin 4096x512 --batch-invariant --m 1-2 --instance {} --kbatch {}".format, CLUSTER)
    assert f"this key's is {HALVES}" in h100.run(pin(4), status=2)
    h100.run(pin(2))
    h100.run(f"deny {best_config(4096, 4096, 512).instance}")
    h100.run("deny *-serial")
    assert in_force() == {HALVES}
    assert best_config(1, 4096, 512).config == Config(CLUSTER, 2)

    tune(h100, QUARTERS, options="--new-order")
    assert in_force() == {QUARTERS}
    assert h100.json("explain 1 4096 512")["displaced"] is None


def test_a_like_device_takes_over_the_order(h100):
    tune(h100, QUARTERS, "1")
    h100.device = H200
    h100.run(f"pin 4096x512 --batch-invariant --device H200 --m 1 --instance {CLUSTER} --kbatch 4")
    assert [orders.order_of(entry) for entry in store.accepted_table(Database("gemmtune.db"))] == [QUARTERS] * 2
    assert best_config(1, 4096, 512, device="H200").config == Config(CLUSTER, 4)


def test_an_order_that_cannot_be_kept_is_an_error(h100):
    tune(h100, HALVES)
    tune(h100, "mma", options="--family ampere", status=1)
    assert "--new-order" in h100.err.getvalue()
    assert in_force() == {HALVES}


def test_a_fresh_database_does_not_replace_the_order_in_a_table_file(h100):
    tune(h100, HALVES, options="-o table.json")
    assert "gemmtune import" in tune(h100, QUARTERS, options="-o table.json --db fresh.db", status=2)
    h100.run("import table.json --db fresh.db")
    tune(h100, QUARTERS, options="-o table.json --db fresh.db")
    assert in_force("fresh.db") == {HALVES}


def test_both_kinds_stand_side_by_side_and_no_export_mixes_them(h100):
    h100.run(f"{TUNE} --m 1,4096")
    ordinary, header = best_config(1, 4096, 512), h100.run("export --format cpp")
    assert not any(catalog.instances(KEY)[config.instance].only_for_invariance for *_, config in h100.screened)
    tune(h100, HALVES, options="--shape 64x512 -o table.json")
    kinds = collections.Counter(entry.key.batch_invariant for entry in table_file.read(Path("table.json")))
    assert kinds == {False: 1, True: 2}
    assert (best_config(1, 4096, 512), h100.run("export --format cpp")) == (ordinary, header)
    assert catalog.order(KEY, best_config(1, 4096, 512, batch_invariant=True).config) == HALVES
    assert "batch_invariant" not in h100.run("export --format csv --ordinary")
    assert "batch_invariant" in h100.run("export --format csv").splitlines()[0]
    assert "no batch-invariant mode" in h100.run("export --format cpp-lib -o lib --batch-invariant", status=2)
    h100.run("report -o report.html")
    assert "batch_invariant" in Path("report.html").read_text()


@pytest.mark.parametrize(
    ("options", "cause"),
    [("--new-order", "add --batch-invariant"), ("--batch-invariant --op batched --family torch", "fixed order")],
)
def test_a_request_that_cannot_be_met_is_refused_before_any_work(h100, options, cause):
    assert cause in h100.run(f"{TUNE} {options}", status=2)
    assert not Path("gemmtune.db").exists()
