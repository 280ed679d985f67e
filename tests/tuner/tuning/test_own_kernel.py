"""A user's kernel file, through every command."""

import csv
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from gemmtune.db import best_config
from gemmtune.kernels import load_table
from gemmtune.kernels.core.errors import TuningError
from gemmtune.kernels.ops.tunable import loading
from gemmtune.tuner import tune
from gemmtune.tuner.measure import timer
from tests.kernels.ops.tunable.kernels import declare

pytestmark = pytest.mark.usefixtures("declarations")
KERNEL = """
import os, pathlib, time, types, torch
from gemmtune.kernels import tunable
from gemmtune.tuner.measure import timer

pathlib.Path(__file__).with_name("imported").touch()
calls, seconds = [], []

# A clock that only its own readings and the kernel advance, so that no load on the machine moves a winner.
timer.time = types.SimpleNamespace(**vars(time) | {"perf_counter": lambda: seconds.append(1e-5) or sum(seconds)})

@tunable(
    space=[{"way": way, "kbatch": 2 if way == "low" else 1} for way in ("slow", "low", "tall", "wrong", "fatal")],
    inputs=lambda m, n, k, device: (torch.randn(m, k, device=device), torch.randn(n, k, device=device)),
    reference=lambda x, w: x @ w.T,
    sizes=lambda x, w: (x.shape[0], *w.shape),
    fields={"layout": "nt"},
)
def my_gemm(x, w, *, way, kbatch):
    calls.append((way, kbatch))
    if way == "fatal":
        os.abort()
    if way == "wrong":
        return x[:, ::2] @ w[:, ::2].T
    seconds.append(0.002 if way == ("low" if len(x) <= 2 else "tall") else 0.02)
    return x @ w.T
"""
JOB = """
devices = ["cpu"]
[output]
table = "published.json"
[[tune]]
kernel = "mine.py:my_gemm"
shapes = ["16x32"]
m = [2, 4]
"""
QUERIES = """
import sys
from gemmtune.tuner.cli import main
for line in sys.argv[1:]:
    try:
        main(line.split())
    except SystemExit as stop:
        assert not stop.code, line
assert "torch" not in sys.modules
"""


@pytest.mark.slow
def test_a_kernel_file_goes_through_tune_best_export_nightly_report_and_dispatch(run, monkeypatch):
    monkeypatch.setattr(timer, "time", timer.time)  # Restores the clock that the kernel's file replaces.
    Path("mine.py").write_text(KERNEL)
    printed = run("tune --kernel mine.py:my_gemm --shape 16x32 --m 2,4 --device cpu -o table.json").err
    assert "way=wrong,kbatch with KBatch 1 at my_gemm 16x32 layout=nt M=2: wrong result" in printed
    assert "way=fatal,kbatch with KBatch 1 at my_gemm 16x32 layout=nt M=2: the worker died: Aborted" in printed

    Path("imported").unlink()
    queries = [
        "best 2 16 32 --op my_gemm --field layout=nt --json",
        "best 500 16 32 --table table.json --json",
        "explain 2 16 32",
        "export -o table.csv",
        "export -o table.h",
        "report -o report.html",
    ]
    lines = subprocess.check_output([sys.executable, "-c", QUERIES, *queries], text=True).splitlines()
    assert [json.loads(line)["params"] for line in lines[:2]] == [
        {"way": "low", "kbatch": 2},
        {"way": "tall", "kbatch": 1},
    ]
    assert not Path("imported").exists()
    first = next(csv.DictReader(Path("table.csv").read_text().splitlines()))
    assert (first["op"], first["layout"], first["instance"], first["kbatch"]) == (
        "my_gemm",
        "nt",
        "way=low,kbatch",
        "2",
    )
    assert "way=tall,kbatch" in Path("table.h").read_text()
    assert all(text in Path("report.html").read_text() for text in ("my_gemm", "way=low", "wrong result", "Aborted"))

    Path("job.toml").write_text(JOB)
    assert "Nothing is new or stale" in run("nightly job.toml --dry-run").out
    Path("mine.py").write_text(KERNEL.replace('"wrong", "fatal"', '"wide"').replace('else "tall"', 'else "wide"'))
    assert "my_gemm 16x32" in run("nightly job.toml --dry-run").out
    run("nightly job.toml")

    load_table("published.json")
    module = loading.load("mine.py").function.__globals__
    x, w = torch.randn(9, 32), torch.randn(16, 32)
    for m in (1, 9):
        torch.testing.assert_close(module["my_gemm"](x[:m], w), x[:m] @ w.T)
    assert module["calls"] == [("low", 2), ("wide", 1)]
    run("verify published.json --kernel mine.py --device cpu")


@pytest.mark.slow
def test_python_tunes_a_function_of_a_million_configs_and_shows_the_first_cause_if_all_fail(tmp_path):
    def sampled(x, w, **params):
        assert len(w) == 8, "only for 8 outputs"
        return x @ w.T

    kernel, db = declare(sampled, space={name: range(10) for name in "abcdef"}), tmp_path / "db.sqlite"
    with pytest.raises(TuningError, match=r"sampled 4x16.*AssertionError: only for 8 outputs"):
        tune(["8x16", "4x16"], kernel=kernel, m=1, trials=8, device="cpu", db=db)
    assert best_config(1, 8, 16, db).params.keys() == set("abcdef")
