"""Triton's compiles run ahead in other processes. A stand-in for its driver lets them run without a GPU."""

import pytest
import torch

from gemmtune.kernels.core.keys.registry import make_key
from gemmtune.kernels.core.params import config_of
from gemmtune.kernels.core.problem import Problem
from gemmtune.kernels.ops.tunable import loading
from gemmtune.tuner.measure.triton_compiles import TritonCompiles
from gemmtune.tuner.measure.workloads import tunable as workloads
from tests.samples import ROOT

triton = pytest.importorskip("triton")
CONFIG = {"BLOCK_M": 16, "BLOCK_N": 32, "BLOCK_K": 32, "kbatch": 1, "num_warps": 4, "num_stages": 2}


class Hopper:
    def get_current_target(self):
        return triton.backends.compiler.GPUTarget("cuda", 90, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


@pytest.mark.slow
def test_a_call_finds_its_kernels_in_tritons_cache(declarations, monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(triton.runtime.driver, "_active", Hopper())
    monkeypatch.setattr(workloads, "COMPILES", compiles := TritonCompiles())
    (tmp_path / "split_k.py").write_bytes((ROOT / "examples/kernels/split_k.py").read_bytes())
    declared, hits = loading.load(tmp_path / "split_k.py"), []
    problem = Problem(make_key("split_k", {"n": 64, "k": 64}), 3)
    variants = [CONFIG, CONFIG | {"kbatch": 2, "num_warps": 8}]

    workload = workloads.workload(problem.key, torch.device("cpu"), False)
    for params in variants:  # One by one, as a search of a few trials asks.
        workload.compile_ahead(3, [config_of(params)])
    for params in variants:
        compiles.wait(problem, config_of(params))

    launch = triton.JITFunction.run
    monkeypatch.setattr(triton.JITFunction, "run", lambda *args, **options: launch(*args, **options | {"warmup": True}))
    monkeypatch.setattr(triton.knobs.compilation, "listener", lambda cache_hit, **others: hits.append(cache_hit))
    for params in variants:
        declared.function(torch.ones(3, 64).half(), torch.ones(64, 64).half(), **params)
    assert hits == [True] * 3
