import importlib.util
import os
import subprocess
import sys

import pytest
import torch

from gemmtune.kernels import load_table
from gemmtune.kernels.ops.tunable import loading
from tests.samples import ROOT

pytest.importorskip("triton")
pytestmark = pytest.mark.usefixtures("declarations")
SPLIT_K, MACHETE = (ROOT / "examples/kernels" / name for name in ("split_k.py", "machete.py"))


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU runs it")
def test_split_k_is_right_in_tritons_interpreter():
    script = f"""
import runpy, torch
split_k = runpy.run_path({str(SPLIT_K)!r})["split_k"]
x, w = torch.randn(19, 128).half(), torch.randn(70, 128).half()
traced = torch.compile(split_k, backend="eager", fullgraph=True)
for result in (split_k(x, w), split_k(x, w, kbatch=4, BLOCK_M=16), traced(x, w)):
    torch.testing.assert_close(result.float(), x.float() @ w.float().T, atol=0.01, rtol=0.01)
"""
    subprocess.run([sys.executable, "-P", "-c", script], env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)


@pytest.mark.gpu
@pytest.mark.slow
def test_tuned_split_k_works_in_cuda_graphs_and_under_torch_compile(run):
    run(f"tune --kernel {SPLIT_K}:split_k --shape 512x4096 --m 16,128 --trials 8 -o table.json")
    run(f"verify table.json --kernel {SPLIT_K}")
    load_table("table.json")
    split_k = loading.load(SPLIT_K).function.__globals__["split_k"]
    x, w = (torch.randn(rows, 4096, device="cuda").half() for rows in (128, 512))

    compiled = torch.compile(lambda x: split_k(x, w).relu(), fullgraph=True, dynamic=True)
    for m in (16, 128, 77):
        assert torch.equal(compiled(x[:m]), split_k(x[:m], w).relu())

    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = split_k(x, w), compiled(x)
    x.normal_()
    graph.replay()
    torch.testing.assert_close(results[0].float(), x.float() @ w.float().T, atol=0.1, rtol=0.01)
    assert torch.equal(results[1], results[0].relu())


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM")
def test_machetes_schedules_are_tuned(run):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("Machete is for Hopper")
    assert "Failed" not in run(f"tune --kernel {MACHETE} --shape 4096x4096 --m 16,128 -o table.json").err
    run(f"verify table.json --kernel {MACHETE}")
