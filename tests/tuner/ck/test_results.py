"""What the other commands make of Composable Kernel's results. Every log here is synthetic."""

import csv
import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from gemmtune.db import best_config
from gemmtune.kernels import int4_gemm, load_table, quantize_int4
from gemmtune.kernels.core import table_file
from gemmtune.kernels.core.table import Table
from gemmtune.kernels.cuda.devices import environment
from gemmtune.kernels.families.ck.instances import BY_ID
from tests.reports.entries import publish, ranges, timing
from tests.reports.test_report import Page
from tests.samples import SMALL
from tests.tuner.ck.standin import GPU, output


def test_best_and_export_give_the_winner(gemmtune, imported):
    imported(output(kbatch=0))
    best = json.loads(gemmtune("best 9 8192 29696 --op ck --json").out)
    assert (best["instance"], best["kbatch"], best["time_us"], best["fallback_us"]) == (BY_ID[8].name, 4, 50, 1361)
    first, _ = csv.DictReader(gemmtune("export --format csv").out.splitlines())
    assert (first["op"], first["device"], first["instance"], first["kbatch"]) == ("ck", GPU, BY_ID[8].name, "4")


def test_diff_shows_a_new_winner(gemmtune, imported):
    imported(output(kbatch=4))
    imported(output(kbatch=29, times={(37, 29): 0.01}))
    assert f"1-16  {BY_ID[8].name} KBatch 4  {BY_ID[37].name} KBatch 29" in gemmtune("diff").out


def test_the_report_claims_only_what_ckprofiler_measured(imported, tmp_path):
    imported(output(kbatch=4, wrong=[(0, 4)]))
    imported(output(32, times={(18, 1): 0.6805}))
    page = Page(tmp_path / "gemmtune.db")
    assert "Gain over the fallback +100.0% +100.0% at best" in page.text
    assert "over 0 rows with a baseline" in page.text
    assert "Roofline: bandwidth not measured, compute not measured" in page.text
    assert "verification found incorrect results" in page.text
    assert "No baseline was measured" in page.labels
    assert "roofline" not in page.labels
    assert "±" not in page.text


def test_they_stay_out_of_the_other_shapes_averages(imported, tmp_path):
    imported(output(kbatch=4))
    publish(tmp_path / "gemmtune.db", ranges((1, SMALL, timing(1024, 200, 100, gain=1.5))))
    page = Page(tmp_path / "gemmtune.db")
    assert "Gain over the fallback +50.0%" in page.text
    assert "Share of the roofline 50% over 1 row with" in page.text
    assert "The fallback was not measured" in page.labels


def test_the_dispatcher_ignores_them_even_for_its_own_device_and_shape(gemmtune, imported):
    imported(output(n=64, k=512))
    gemmtune("export -o table.json")
    here = [replace(each, environment=environment(torch.device("cpu"))) for each in table_file.read(Path("table.json"))]
    Path("table.json").write_text(table_file.dumps(Table(here)))
    x, w = torch.randn(16, 512).half(), quantize_int4(torch.randn(64, 512).half())
    without = int4_gemm(x, w)
    load_table("table.json")
    with pytest.warns(UserWarning, match="as ck, called as int4"):
        assert torch.equal(int4_gemm(x, w), without)


@pytest.mark.parametrize("command", ["tune", "bench"])
def test_commands_that_launch_kernels_point_to_gemmtune_ck(gemmtune, command):
    assert "use `gemmtune ck`" in gemmtune(f"{command} --op ck --shape 1024x512 --device cpu", 2).err
    assert not Path("gemmtune.db").exists()


def test_a_denial_holds_through_later_imports(gemmtune, imported):
    imported(output())
    winner = best_config(16, 8192, 29696).instance
    gemmtune(f"deny {winner}")
    runner_up = best_config(16, 8192, 29696).instance
    imported(output(m=32))
    assert winner not in (runner_up, *(best_config(m, 8192, 29696).instance for m in (16, 32)))
