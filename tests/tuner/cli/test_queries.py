"""What scripts and notebooks get from the commands and the functions."""

import re
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest
import torch

from gemmtune.db import best_config, measurements, winners
from gemmtune.kernels.core import table_file
from gemmtune.kernels.core.keys.moe import MoeKey
from gemmtune.kernels.core.problem import Config, Device
from gemmtune.kernels.core.table import Table
from gemmtune.kernels.formats.int4.format import Int4Key
from gemmtune.reports import diff, export, exporters
from gemmtune.tuner import tune
from gemmtune.tuner.cli import app
from tests import samples
from tests.tuner.machine import FAST, MIDDLING, SLOW, K, contender


def test_a_table_file_or_the_shipped_one_needs_no_database(machine):
    machine.tune(FAST, options="-o table.json")
    best, csv = machine.json("best 16 128 1024"), machine.run("export --format csv")
    Path("gemmtune.db").unlink()
    assert machine.json("best 16 128 1024 --table table.json") == best
    assert machine.run("export --format csv --table table.json") == csv
    shipped = best_config(16, 8192, 8192, table="shipped", dtype="fp16", zero_points=False)
    assert (shipped.instance in export(table="shipped"), "H100" in shipped.device) == (True, True)
    assert not Path("gemmtune.db").exists()


@pytest.mark.parametrize("dtype", [torch.float16, np.float16, np.dtype("float16"), "float16", "half", "fp16"])
def test_every_function_takes_what_python_users_pass(machine, dtype):
    (entry,) = tune(torch.empty(128, K).shape, m=np.int64(1), dtype=dtype, group_size=np.int32(128), exhaustive=True)
    assert best_config(np.int64(1), torch.tensor(128), 1024.0, dtype=dtype).config == entry.row(1).config
    assert len(winners(dtype=dtype, n=np.int64(128))) == len(entry.rows)
    assert len(measurements(dtype=dtype, m=np.array([1]))) == len(measurements(m={1})) == len(measurements())
    assert export(dtype=dtype, group_size=np.int64(128)) == export()


@pytest.mark.parametrize("m", [16, "16", [16], range(16, 17), np.array([16]), torch.tensor([16])])
def test_m_may_be_one_number_or_any_collection(machine, m):
    (entry,) = tune(np.array([[128, K]]), m=m, exhaustive=True)
    assert [row.timing.measured_m for row in entry.rows if row.timing] == [16]


def test_a_number_selects_a_gpu_and_not_the_names_that_hold_it():
    with pytest.raises(ValueError, match="no device cuda:100"):
        best_config(16, 8192, 8192, table="shipped", dtype="fp16", device=100)


def test_winners_are_the_rows_in_force_with_their_runs(machine):
    nightly = machine.nightly(SLOW)["run"]
    tuned = machine.json("tune --shape 128x1024 --m 16 --exhaustive")["run"]
    frame = winners().query("measured_m == 16").set_index("n")
    assert frame.run.to_dict() == {128: tuned, 256: nightly}
    assert frame.instance.tolist() == [SLOW, SLOW]
    assert len(winners()) == export(format="csv").count("\n") - 1
    assert list(winners(dtype="bf16").columns)[:3] == ["device", "arch", "sm_count"]


def test_measurements_are_filtered_and_say_what_was_chosen(machine):
    first = machine.nightly(SLOW)["run"]
    machine.tune(FAST)
    every = measurements()
    some = measurements(n=128, m=16, stage="race", run=first[:8])
    assert some.equals(every.query("n == 128 and m == 16 and stage == 'race' and run == @first").reset_index(drop=True))
    chosen = every.query("chosen and n == 128 and m == 16")
    assert set(zip(chosen.run == first, chosen.instance, chosen.kbatch, strict=True)) == {
        (True, SLOW, 2),
        (False, FAST, 2),
    }
    assert set(measurements(instance=FAST).instance) == {FAST}
    assert list(measurements(device="no such").columns)[:2] == ["run", "started_at"]


def test_two_devices_are_compared_shape_by_shape(machine):
    machine.nightly(FAST)
    machine.device = Device("other cpu", "cpu", 2)
    machine.tune(SLOW)
    found = machine.json("diff --device test --device other")
    assert [(shape["key"]["n"], round(shape["ratio"], 2)) for shape in found["shapes"]] == [(128, 1.4)]
    assert [each["key"]["n"] for each in found["only_first"]] == [256]
    assert "time +40.0%" in diff(devices=["test", "other"])
    machine.run("report")
    assert "time -28.6%" in Path("report.html").read_text().partition("<h2>test cpu against other cpu")[2]


def test_diff_tells_a_change_from_none_by_its_exit_status(machine):
    machine.tune(SLOW, options="-o old.json")
    machine.tune(SLOW)
    machine.run("diff --exit-code")
    machine.tune(FAST, ms=[16], options="-o new.json")
    machine.run("diff old.json new.json")
    (changed,) = machine.json("diff old.json new.json --exit-code", 1)["changed"]
    (part,) = changed["ranges"]
    assert (part["m_min"], part["m_max"], part["new"]) == (9, 16, vars(contender(FAST, 16)))


def test_a_dry_run_of_tune_lists_its_work_and_writes_nothing(machine):
    (step,) = machine.json("tune --shape 128x1024 --m 1,16 -o table.json --dry-run")
    assert (step["action"], step["key"]["n"], step["reasons"][0]["ms"]) == ("tune", 128, [1, 16])
    assert ([path.name for path in Path().iterdir()], machine.screened) == (["job.toml"], [])


def test_verify_and_run_give_fields(machine):
    found = machine.json("run 4 64 256 --verify --repeat 2 --device cpu")
    assert (found["m"], found["passed"], found["time_us"] > 0) == (4, True, True)
    machine.tune(MIDDLING, ms=[1], options="-o table.json")
    Path("table.json").write_text(export(device="cpu").replace(MIDDLING, "gone"))
    found = machine.json("verify table.json --device cpu", 1)
    assert [row["row"]["instance"] for row in found["rows"] if row["fault"]] == ["gone"]


@pytest.mark.parametrize("line", ["nightly job.toml", "tune --shape 128x1024 --shape 256x1024 --m 1 --exhaustive"])
def test_redirected_output_gets_one_dated_line_for_each_key(machine, line):
    machine.run(line)
    logged = re.findall(r"^\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ tuned int4 (\d+)x", machine.err.getvalue(), re.M)
    assert (sorted(logged), "\x1b" in machine.err.getvalue()) == (["128", "256"], False)


def test_a_format_may_make_a_folder(machine, monkeypatch):
    monkeypatch.setitem(exporters.FORMATS, "files", lambda table: {f"by n/{each.key.n}": b"x" for each in table})
    machine.tune(FAST, ms=[1])
    assert "name it with -o" in machine.run("export --format files", 2)
    machine.run("export --format files -o out")
    assert Path("out/by n/128").read_bytes() == b"x"


def test_the_version_is_the_installed_one(machine):
    installed = [each.version for each in metadata.distributions(name="gemmtune")]
    assert machine.run("--version") == f"gemmtune {[*installed, '(not installed)'][0]}\n"


def test_every_command_has_a_summary_that_fits_and_help_by_h(machine):
    assert "..." not in machine.run("-h").partition("Commands:")[2]
    for command in app.registered_commands:
        assert machine.run(f"{command.name} -h").startswith(f"Usage: gemmtune {command.name}")


@pytest.mark.parametrize(
    ("selectors", "answer"),
    [
        ("--op int4", "plain"),
        ("--field activations=fp8", "fp8"),
        ("--field weights=int4", "recorded"),
        ("--field routing=routing.json", "recorded"),
        ("--field routing=2/750", "recorded"),
        ("--field routing=", "skewed"),
    ],
)
def test_each_of_a_shapes_entries_can_be_selected(machine, selectors, answer):
    keys = {"plain": Int4Key(128, K), "fp8": Int4Key(128, K, activations="fp8")}
    keys |= {"skewed": MoeKey(128, K, experts=2), "recorded": MoeKey(128, K, routing="2/750")}
    table = Table(samples.entry(key, small=Config(name)) for name, key in keys.items())
    Path("table.json").write_text(table_file.dumps(table))
    Path("routing.json").write_text("[1, 3]")
    assert machine.json(f"best 1 128 {K} --table table.json {selectors}")["instance"] == answer


def test_a_second_recorded_routing_is_named_with_a_way_to_make_it_serve(machine):
    entries = [samples.entry(MoeKey(128, K, experts=2, routing=each)) for each in ("", "2/600", "2/750")]
    Path("both.json").write_text(table_file.dumps(Table(entries)))
    machine.run("import both.json")
    with pytest.warns(UserWarning, match="routing=2/750 on .* will not serve") as caught:
        export("table.json")
    machine.run(str(caught[0].message).split("`")[1].removeprefix("gemmtune "))
    export("table.json")
    assert table_file.read(Path("table.json")).entries_for(*entries[0].place) == [entries[2], entries[0]]
