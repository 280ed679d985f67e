"""Drives `gemmtune ck` through a stand-in for ckProfiler, whose times are synthetic."""

import json
import re
import shlex
import subprocess
from pathlib import Path

import pytest

from gemmtune.db import best_config, measurements
from gemmtune.kernels.families.ck.instances import BY_ID
from tests.reports.cpp import compile_and_run, documented
from tests.samples import python

FEW = "--shape 1024x512"  # KBatch may be 1 or 2.

# A mock of rtp-llm's two files, with the docs' lines in their places.
INSTANCES = """
#include "int4_table.h"
#include <cstdio>
void int4Gemm_impl(const char* symbol, std::size_t M, std::size_t N, std::size_t K) {
  KBATCH_SITE
  std::printf("%s %d\\n", symbol, KBatch);
}
#define DEFINE(id, function) void function(int m, int n, int k) { int4Gemm_impl(#function, m, n, k); }
GEMMTUNE_CK_INSTANCES(DEFINE)
"""
WRAPPER = """
#include "int4_table.h"
#include <cstdio>
#include <functional>
#define DECLARE(id, function) void function(int, int, int);
GEMMTUNE_CK_INSTANCES(DECLARE)
using int4QuantKernel = std::function<void(int, int, int)>;
int4QuantKernel int4Gemm_heuristic_dispatch(int, int, int) { return FALLBACK; }
int4QuantKernel int4Gemm_dispatch(int M, int N, int K) {
  DISPATCH_SITE
}
int main() {
  for (int m, n, k; std::scanf("%d %d %d", &m, &n, &k) == 3;) int4Gemm_dispatch(m, n, k)(m, n, k);
}
"""


def scripted(script):
    """The M, N, K and KBatch of each command."""
    return [tuple(map(int, each)) for each in re.findall(r" (\d+) (\d+) (\d+) -1 -1 -1 (\d+) ", script)]


def test_m_17_gets_the_instance_and_kbatch_of_its_own_range_from_a_compiled_dispatcher(gemmtune, rocm, tmp_path):
    assert "M=17-32" in gemmtune("ck run --shape 8192x29696 --m 1,16,32").out
    calls = Path("calls.txt").read_text()
    assert calls.startswith("gemm_b_scale 8 1 1 0 2 0 1 1 8192 29696 -1 -1 -1 1 20 50 512\n")
    assert scripted(calls) == [(m, 8192, 29696, kbatch) for m in (1, 16, 32) for kbatch in (1, 2, 4, 8, 29, 58)]

    gemmtune("export --format cpp --namespace int4_table -o int4_table.h")
    dispatch_site, kbatch_site = documented("ck.md")
    expected = {1: (37, 29), 2: (8, 4), 16: (8, 4), 17: (18, 8), 32: (18, 8), 33: (36, 1)}
    launched = compile_and_run(
        tmp_path,
        INSTANCES.replace("KBATCH_SITE", kbatch_site),
        WRAPPER.replace("DISPATCH_SITE", dispatch_site).replace("FALLBACK", BY_ID[36].symbol),
        given="".join(f"{m} 8192 29696\n" for m in expected) + "17 29696 8192\n",
    )
    assert launched == [f"{BY_ID[each].symbol} {kbatch}" for each, kbatch in (*expected.values(), (36, 1))]


def test_the_script_gives_what_a_run_gives_and_keeps_a_path_as_text(gemmtune, rocm, monkeypatch):
    monkeypatch.setenv("STANDIN", json.dumps({"wrong": [(0, 1)]}))
    program = (rocm / "ckProfiler").rename(rocm / "A=b c'\"; touch made $(touch made) `touch made`\n#")
    options = f"{FEW} --m 8 --verify --profiler {shlex.quote(program.name)}"
    with Path("sweep.log").open("w") as file:
        subprocess.run(["sh"], input=gemmtune(f"ck script {options}").out, text=True, stdout=file, check=True)
    assert gemmtune("ck import sweep.log") == gemmtune(f"ck run {options} --db direct.db")
    assert gemmtune("export") == gemmtune("export --db direct.db")
    assert best_config(8, 1024, 512).instance == BY_ID[1].name
    assert not Path("made").exists()


@pytest.mark.parametrize(
    ("fault", "status", "said"), [("crash_at", 1, "Memory access fault"), ("interrupt_at", 130, "")]
)
def test_a_crash_or_an_interrupt_keeps_what_was_finished(gemmtune, rocm, monkeypatch, fault, status, said):
    monkeypatch.setenv("STANDIN", json.dumps({fault: 9}))
    assert said in gemmtune(f"ck run {FEW} --m 8,9", status).err
    assert set(measurements().m) == {8}
    assert best_config(8, 1024, 512).time_us == 1001


def test_a_named_device_stands_in_for_rocminfo(gemmtune, rocm, monkeypatch):
    (rocm / "rocminfo").unlink()
    monkeypatch.setenv("PATH", str(rocm))
    assert "cannot run rocminfo" in gemmtune(f"ck run {FEW} --m 8", 2).err
    assert "on Mine" in gemmtune(f"ck run {FEW} --m 8 --device Mine,gfx90a,104").out


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("", "name a preset or a shape"),
        ("--shape 8192x14784", "K must be a multiple of 128"),
        ("--shape 1023x512", "N even"),
        (f"{FEW} --m 0", "M must be"),
        (f"{FEW} --tp 2", "only to a model's config"),
        (f"{FEW} --profiler ./missing", "no program './missing'"),
        ("--shapes missing.csv", "cannot read missing.csv"),
    ],
)
def test_a_mistake_gets_one_line_and_runs_nothing(gemmtune, rocm, tmp_path, options, cause):
    (line,) = gemmtune(f"ck run {options}", 2).err.splitlines()
    assert cause in line
    assert list(tmp_path.iterdir()) == [rocm]


def test_a_file_gives_its_own_ms_less_the_shapes_that_cannot_run(gemmtune):
    Path("shapes.csv").write_text("m,n,k\n5,1024,512\n7,1024,100\n")
    printed = gemmtune("ck script --shapes shapes.csv")
    assert scripted(printed.out) == [(5, 1024, 512, 1), (5, 1024, 512, 2)]
    assert "no instance can run 1024x100" in printed.err


def test_types_that_ck_would_get_wrong_are_warned_of(gemmtune):
    Path("shapes.csv").write_text("n,k,group_size\n1024,512,64\n")
    printed = gemmtune("ck script --shapes shapes.csv")
    assert "group_size=64" in printed.err
    assert printed.out == gemmtune(f"ck script {FEW}").out


def test_the_reference_preset_takes_the_documented_runs(gemmtune):
    assert len(set(scripted(gemmtune("ck script --preset qwen2-72b").out))) == 360


def test_a_run_does_not_import_torch(rocm, tmp_path):
    hidden = "import sys; sys.modules['torch'] = None; from gemmtune.tuner.cli import main; main()"
    assert "Added" in python("-c", hidden, "ck", "run", *FEW.split(), "--m", "8", cwd=tmp_path)


@pytest.mark.parametrize(("n", "k"), [(256, 512), (1024, 1024), (2048, 4096), (8192, 29696)])
def test_there_are_enough_iterations_to_time_small_weights_cold(gemmtune, n, k):
    commands = re.findall(r" 20 (\d+) 512;", gemmtune(f"ck script --shape {n}x{k} --m 1").out)
    assert min(map(int, commands)) * n * k // 2 > 256 << 20  # An MI300X's last cache.
