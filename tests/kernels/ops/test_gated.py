from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from gemmtune.kernels import Config, warmup
from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.keys.moe import MoeKey
from gemmtune.kernels.core.problem import Problem
from gemmtune.kernels.cuda import compiler, devices
from gemmtune.kernels.dispatch import catalog, dispatcher
from gemmtune.kernels.formats.int4.format import Int4Key
from gemmtune.kernels.models.codes import Codes, pack_codes
from gemmtune.kernels.models.gated import GatedLinear
from gemmtune.kernels.models.linear import linear_for
from gemmtune.kernels.ops.gated.gemm import GATED, gated_gemm
from gemmtune.tuner.measure.workloads.moe import gated_and_bound
from tests.kernels import sweep
from tests.samples import H100, KEY, product_and_bound, random_weights

CPU, GPU = torch.device("cpu"), torch.device("cuda:0")


def with_even_n(cases):
    return [(replace(key, n=key.n + key.n % 2), m, config) for key, m, config in cases]


def check_all(cases, device):
    with catalog.compile_pool() as pool:
        for key, _, config in cases:
            pool.submit(GATED.instances(key)[config.instance].compile, key, devices.describe(device))
    for key, m, config in cases:
        (w, values), x = random_weights(key, device), sweep.Inputs(key, m, device).values(m, key.k).mul_(0.25)
        y, as_expert = gated_gemm(x, w.data, key, config), MoeKey(key.n, 128, interleaved=True)
        expected, bound = gated_and_bound(*product_and_bound(x, values, None, y.dtype), as_expert, y.dtype)
        assert y.shape == (m, key.n // 2)
        assert ((y - expected).abs() <= bound).all(), (key, m, config)
    return len(cases)


def random_codes(device, n=200, k=128):
    q, zeros = (torch.randint(16, (n, size), dtype=torch.uint8, device=device) for size in (k, k // 32))
    g_idx = torch.randperm(k, device=device) // 32
    return Codes(q, torch.rand(zeros.shape, device=device).half() / 50, zeros, g_idx)


@pytest.mark.usefixtures("emulated")
@pytest.mark.parametrize(
    "case",
    [
        (Int4Key(70, 1024), 9, Config("hopper-8x64x128-w1x2-s8", 3)),
        (Int4Key(202, 160, "bf16", 32, True), 20, Config("ampere-16x128x128-w2-s4")),
    ],
    ids=str,
)
def test_the_epilogue_matches_float64(case):
    assert check_all([case], CPU)


@pytest.mark.gpu
@pytest.mark.parametrize(("op", "stride"), [("int4", 1), ("int8", 5)])
def test_cuda_instances_match_float64(op, stride):
    assert check_all(with_even_n(sweep.cuda_cases(op, GPU, stride)), GPU)


@pytest.mark.skipif(compiler.version() is None, reason="needs NVRTC")
def test_the_tallest_tile_still_fits_in_the_registers():
    assert GATED.instances(KEY)["hopper-256x128x128-w2x1-s3-stream"].cubin(KEY, H100).startswith(b"\x7fELF")


def test_a_layer_equals_its_two_halves_with_the_activation_between(device):
    codes, x = random_codes(device), torch.randn(2, 5, 128, device=device).half()
    gate, up = linear_for(*pack_codes(codes, x.dtype))(x).float().chunk(2, -1)
    layer, expected = GatedLinear.of(codes, x.dtype), (F.silu(gate) * up).half()
    torch.testing.assert_close(layer(x), expected, atol=2e-3, rtol=4e-3)
    assert torch.equal(torch.compile(layer, fullgraph=True, backend="aot_eager")(x), layer(x))


@pytest.mark.usefixtures("emulated")
def test_a_layer_is_warmed_up_and_called_with_the_plain_gemms_config(bound, monkeypatch):
    layer, loaded = GatedLinear.of(random_codes(CPU), torch.float16), []
    monkeypatch.setattr("gemmtune.kernels.cuda.driver.load", lambda cubin, *rest: loaded.append(cubin))
    warmup([layer], max_m=1)
    monkeypatch.delattr(compiler, "build")
    layer(torch.randn(1, 128).half())
    assert len(loaded) == 1
    assert bound == [dispatcher.current.resolve(Problem(layer.weight.key, 1), devices.describe(CPU))]


def test_an_odd_n_is_refused():
    w, _ = random_weights(Int4Key(63, 128), CPU)
    with pytest.raises(InputError, match="needs an even N"):
        gated_gemm(torch.randn(1, 128).half(), w.data, w.key)
