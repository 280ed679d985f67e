import functools
import subprocess
import sys

import pytest
import torch

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.keys.registry import make_key
from gemmtune.kernels.core.problem import Config, Device, Problem
from gemmtune.kernels.core.table import Entry, Row, Table
from gemmtune.kernels.cuda import compiler
from gemmtune.kernels.dispatch import catalog
from gemmtune.kernels.dispatch.dispatcher import Dispatcher
from gemmtune.kernels.dispatch.fallback import fallbacks
from gemmtune.kernels.families.cublas.instances import CublasInstance
from gemmtune.kernels.ops.dense.gemm import dense_gemm
from gemmtune.reports.cpp_library.export import to_cpp_library
from gemmtune.tuner.measure import trial
from gemmtune.tuner.measure.quantized import Quantized
from gemmtune.tuner.search.ranker import Ranker
from gemmtune.tuner.search.strategy import Strategy
from gemmtune.tuner.tuning.key_tuner import KeyTuner
from tests.samples import A100, H100, KEY, environment
from tests.tuner.fakes import FakeWorker, modelled

pytestmark = pytest.mark.skipif(compiler.version() is None, reason="needs NVRTC")
SMALLEST = Config("cublas-16MiB")
FORMATS = [
    ("int4", {"group_size": 32, "zero_points": True}),
    ("int8", {"dtype": "bf16"}),
    ("mxfp4", {"dtype": "bf16"}),
    ("nvfp4", {}),
]


@pytest.fixture(params=["emulated", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def gpu(request):
    if request.param == "emulated":
        request.getfixturevalue("emulated")
    return torch.device("cpu" if request.param == "emulated" else request.param)


@pytest.mark.parametrize(("op", "fields"), FORMATS)
def test_every_panel_holds_the_weights_rounded_once(gpu, monkeypatch, op, fields):
    monkeypatch.setattr(CublasInstance, "_most_tiles", lambda *given: 2)
    weight = Quantized.random(make_key(op, {"n": 135, "k": 160, **fields}), gpu)
    w = weight.packed()
    identity = torch.eye(160, dtype=w.dtype, device=gpu)
    torch.testing.assert_close(dense_gemm(identity, w, config=SMALLEST), weight.values().T.to(w.dtype), rtol=0, atol=0)


def test_it_takes_a_bias_and_any_rows_that_a_kernel_takes(gpu, monkeypatch):
    monkeypatch.setattr(CublasInstance, "_most_tiles", lambda *given: 1)
    weight = Quantized.random(make_key("int4", {"n": 135, "k": 128}), gpu)
    x = torch.randn(2, 3, 129, device=gpu).half()[..., 1:].requires_grad_()
    bias = torch.nn.Parameter(torch.randn(270, device=gpu).half()[::2])
    y = dense_gemm(x, weight.packed(), bias, config=SMALLEST)
    torch.testing.assert_close(y.float(), x.float() @ weight.values().T + bias, atol=4e-3, rtol=2e-3)
    assert not y.requires_grad
    assert not y.is_inference()


@pytest.mark.parametrize("allowed", [False, True])
def test_it_reduces_in_fp32_and_leaves_torchs_setting_as_it_was(emulated, monkeypatch, request, allowed):
    matmul, seen = torch.backends.cuda.matmul, []
    w = Quantized.random(make_key("int4", {"n": 64, "k": 128}), torch.device("cpu")).packed()
    switch = "allow_fp16_reduced_precision_reduction"
    request.addfinalizer(functools.partial(setattr, matmul, switch, getattr(matmul, switch)))
    setattr(matmul, switch, allowed)
    monkeypatch.setattr(torch, "mm", lambda *given, out: seen.append(getattr(matmul, switch)))
    dense_gemm(torch.ones(2, 128).half(), w, config=SMALLEST)
    assert (seen, getattr(matmul, switch)) == ([False], allowed)


@pytest.mark.parametrize(("n", "k"), [(1, 128), (4096, 4096), (29696, 8192), (8192, 29696), (321, 131072)])
def test_a_panel_fits_in_the_scratch(n, k):
    key = make_key("int4", {"n": n, "k": k})
    for instance in catalog.competitors(key, A100, "cublas"):
        assert 0 < instance.panel_tiles(key) * 64 * k * 2 <= instance.scratch_mib << 20
    assert "do not fit" in catalog.why_not(SMALLEST, make_key("int4", {"n": n, "k": 131200}), A100)


@pytest.mark.parametrize(("arch", "format"), [*zip(("sm_80", "sm_86", "sm_89", "sm_120"), FORMATS, strict=True)])
def test_it_compiles(arch, format):
    key, device = make_key(format[0], {"n": 64, "k": 128, **format[1]}), Device("any", arch, 80)
    catalog.instances(key)[SMALLEST.instance].compile(key, device)
    assert catalog.why_not(SMALLEST, key, device) is None


def test_it_competes_only_at_large_m_off_hopper_and_is_never_the_fallback():
    def competes(m, device, family=None):
        return SMALLEST in catalog.candidates(Problem(KEY, m), device, family)

    assert (competes(4096, A100), competes(128, A100), competes(4096, H100)) == (True, False, False)
    assert competes(4096, H100, "cublas")
    assert all(each.instance.startswith("ampere") for each in fallbacks(Problem(KEY, 8192), A100))
    assert "depends on the batch" in catalog.why_not(SMALLEST, KEY.as_batch_invariant(), A100)


@pytest.mark.parametrize(("slowdown", "family"), [(0.8, "cublas"), (3, "ampere")])
def test_tuning_takes_it_where_it_is_fastest(slowdown, family):
    def time_us(problem, config):
        best = min(modelled(problem, each) for each in fallbacks(problem, A100))
        return best * slowdown if config.instance.startswith("cublas") else max(best, modelled(problem, config))

    worker = FakeWorker(time_us, environment=environment(A100))
    entry = KeyTuner(worker, Strategy(), Ranker([]), Dispatcher(Table(), Table())).tune(KEY, [256, 4096])
    assert [entry.row(m).config.instance.partition("-")[0] for m in (256, 4096)] == ["ampere", family]


def test_the_cpp_library_refuses_it_and_names_a_way_out():
    with pytest.raises(InputError, match=r"only the hopper and ampere families.*gemmtune deny 'cublas-\*'"):
        to_cpp_library(Table([Entry(environment(A100), KEY, [Row(1, None, SMALLEST, "")])]))


@pytest.mark.gpu
@pytest.mark.parametrize("exact", [False, True])
def test_several_panels_pass_the_tuners_check(exact):
    problem = Problem(make_key("int4", {"n": 4100, "k": 4096}), 1024)
    assert trial.run(problem, SMALLEST, torch.device("cuda:0"), exact, samples=1).error <= 1


FIRST_CALL = """
import torch
from gemmtune.kernels import Config, int4_gemm, quantize_int4

w, x = quantize_int4(torch.randn(4096, 4096, device="cuda").half()), torch.zeros(512, 4096, device="cuda").half()
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    y = int4_gemm(x, w, config=Config("cublas-16MiB"))
x.normal_()
graph.replay()
assert torch.equal(y, int4_gemm(x, w, config=Config("cublas-16MiB")))
"""


@pytest.mark.gpu
def test_a_graph_may_hold_the_first_use_of_cublas(tmp_path):
    subprocess.run([sys.executable, "-c", FIRST_CALL], cwd=tmp_path, check=True)
