"""Every operation goes through the same commands."""

import json
import re

import pytest
import torch

from gemmtune.kernels.core.keys.grouped import GroupedKey
from gemmtune.kernels.families.cpu.instances import CpuInstance
from gemmtune.tuner.measure.workloads.grouped import GroupedWorkload

WORKLOADS = {
    "int8": ("72x200", "--op int8 --dtype bf16", "floor"),
    "nvfp4": ("72x208", "--op nvfp4", "floor"),
    "mxfp4 experts": ("72x160", "--op grouped --field experts=4 --field weights=mxfp4", "loop"),
    "experts": ("72x256", "--op grouped --field experts=4", "loop"),
    "moe up": ("128x256", "--op moe --field experts=4 --field top_k=2", "floor"),
    "list": ("72x100+9x256", "--op grouped --field bits=16", "loop"),
    "batched": ("72x256", "--op batched --field batch=3 --field transpose_a=true", "torch"),
    "int4x4": ("72x256", "--op int4x4", "torch"),
}


@pytest.mark.parametrize("name", WORKLOADS)
def test_an_operation_is_tuned_queried_verified_and_served(run, in_process, tmp_path, device, name):
    shape, key, peer = WORKLOADS[name]
    run(f"tune --shape {shape} {key} --m 1,24 --trials 2 --device {device} -o table.json")
    best = json.loads(run(f"best 17 {shape.partition('x')[0]} {shape[-3:]} {key} --json").out)
    assert best["time_us"] > 0
    assert run("export").out == (tmp_path / "table.json").read_text()
    assert best["instance"] in run("export --format csv").out
    assert best["instance"] in run("export --format cpp").out
    assert "rows pass" in run(f"verify table.json --device {device}").out
    (cell,) = json.loads(run(f"bench --shape {shape} {key} --m 17 --table table.json --device {device} --json").out)[
        "cells"
    ]
    assert (cell["instance"], cell["kbatch"]) == (best["instance"], best["kbatch"])
    assert cell["time_us"][peer] > 0


def test_one_run_tunes_them_all_into_one_table_and_report(run, tmp_path):
    (tmp_path / "shapes.csv").write_text(
        "op,M,N,K,experts,batch\nint8,2,64,256\ngrouped,2,64,256,4\nmxfp4,2,64,256\nbatched,2,64,256,,3\nint4x4,2,64,256\n"
    )
    (tmp_path / "job.toml").write_text(
        'trials = 2\ndevices = "cpu"\n[output]\ntable = "table.json"\n[[tune]]\nsources = "shapes.csv"'
    )
    run("nightly job.toml")
    entries = json.loads((tmp_path / "table.json").read_text())["entries"]
    assert sorted(entry["op"] for entry in entries) == ["batched", "grouped", "int4x4", "int8", "mxfp4"]
    run("report -o report.html")
    assert all(word in (tmp_path / "report.html").read_text() for word in ("experts=4", "batch=3", "int4x4", "int8"))


def test_each_turn_reads_other_experts():
    counts = GroupedWorkload(GroupedKey(8, 128, experts=32), torch.device("cpu"), exact=False).counts(8)
    assert counts[:4].sum(0).tolist() == [1] * 32


@pytest.mark.parametrize("init", ["integer", "decimal"])
def test_run_prints_composable_kernels_line(run, device, init):
    printed = run(f"run 17 192 512 --op int8 --verify --init {init} --repeat 2 --device {device}").out
    ms, tflops, gbs = map(float, re.search(r"^Perf: (\S+) ms, (\S+) TFlops, (\S+) GB/s$", printed, re.M).groups())
    assert tflops == pytest.approx(2 * 17 * 192 * 512 / ms / 1e9, rel=0.01)
    assert gbs == pytest.approx((192 * 512 + 2 * 17 * (192 + 512)) / ms / 1e6, rel=0.03)
    assert "Verification passed" in printed
    assert ("worst error is 0 times" in printed) == (init == "integer")


def test_run_takes_a_config_and_fails_on_a_wrong_result(run, monkeypatch):
    monkeypatch.setattr(CpuInstance, "_run", lambda self, kbatch, x, weights, out, *addends: out.zero_())
    printed = run("run 3 64 512 --instance cpu-512x128x256 --kbatch 2 --verify --device cpu", 1).out
    assert "cpu-512x128x256 with KBatch 2" in printed
    assert "Verification FAILED" in printed


def test_run_lists_what_can_run_first(run):
    first, *_, last = run("run 1 64 128 --op batched --list --device cpu").out.splitlines()
    assert first == "torch-bmm"
    assert "cannot run: the ampere family does not run on cpu" in last


def test_run_takes_the_batch_invariant_mode(run):
    found = json.loads(run("run 2 64 128 --batch-invariant --verify --repeat 1 --device cpu --json").out)
    assert (found["key"]["batch_invariant"], found["passed"]) == (True, True)
