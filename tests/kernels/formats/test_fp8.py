"""fp8 activations, on the emulator and on a GPU."""

import pytest
import torch

from gemmtune.kernels import Config, fp4_gemm, int4_gemm, pack_fp4, pack_int4, quantize_fp4, quantize_int4
from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.formats.fp4.format import Mxfp4Key
from gemmtune.kernels.formats.fp8 import rows
from gemmtune.kernels.formats.int4.format import Int4Key
from gemmtune.tuner.measure import workloads
from tests.kernels import sweep
from tests.samples import random_weights

SMALL = Config("hopper-16x64x128-w1x1-s4")


def relative_error(y, expected):
    return ((y.double() - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_quantiser_gives_torchs_bytes_in_the_codes_order(hopper, dtype):
    x = torch.randn(5, 4104, device=hopper).mul(torch.tensor([[1e-6], [1], [3e3], [0], [1]], device=hopper)).to(dtype)
    x[4, 9], k = 500, 4099
    found = rows.quantize(x[:, :k], x.stride(0))
    scales = found.as_strided((5, 4), found.stride(), found.stride(0) - 128).view(torch.float32)
    values = found.view(torch.float8_e4m3fn).float().view(5, -1, 4, 2, 2).permute(0, 1, 4, 2, 3).flatten(1)
    torch.testing.assert_close(values[:, :k] * scales, rows.rounded(x[:, :k]), rtol=3e-7, atol=0)
    assert values.abs().amax(1).tolist() == [448, 448, 448, 0, 448]
    assert not values[:, k:].any()


@pytest.mark.slow
@pytest.mark.usefixtures("emulated")
@pytest.mark.parametrize(("op", "stride"), [("int4-fp8", 23), ("mxfp4-fp8", 47)])
def test_a_sample_of_instances_matches_float64(op, stride):
    assert sweep.check_all(sweep.cuda_cases(op, cpu := torch.device("cpu"), stride, size=1), cpu) >= 3


def test_every_int4_code_and_zero_point_is_exact(hopper):
    q, zeros = torch.arange(32, device=hopper).repeat(16, 1) % 16, torch.arange(16, device=hopper)[:, None]
    w = pack_int4(q, torch.full((16, 1), 0.25, device=hopper).half(), zeros)
    y = int4_gemm(torch.eye(32, device=hopper).half(), w, config=SMALL, activations="fp8")
    assert torch.equal(y.T, w.dequantize())


def test_mxfp4_is_exact_over_twelve_exponents_of_a_row_and_zero_below(hopper):
    codes = torch.randint(256, (20, 64), dtype=torch.uint8, device=hopper)
    below = torch.stack([torch.arange(20), *torch.zeros(3, 20, dtype=torch.long)], 1).to(hopper)
    below = torch.stack([row.roll(index) for index, row in enumerate(below)])
    w = pack_fp4(codes, (130 - below).to(torch.uint8))
    y = fp4_gemm(torch.eye(128, device=hopper).bfloat16(), w, config=SMALL, activations="fp8")
    assert torch.equal(y.T, w.dequantize() * (below < 12).repeat_interleave(32, 1))


def test_mxfp4s_error_does_not_grow_with_k(hopper):
    for k in (640, 8192):
        w, x = quantize_fp4(torch.rand(64, k, device=hopper).half()), torch.rand(2, k, device=hopper).half()
        y = fp4_gemm(x, w, config=SMALL, activations="fp8")
        assert relative_error(y, rows.rounded(x).double() @ w.dequantize(torch.float64).T) < 1e-2


def test_the_error_is_that_of_rounding_the_tokens_at_any_k(hopper):
    """Positive products are the worst case for sums that are cut short."""
    for k in (256, 8192):
        w = quantize_int4(torch.rand(64, k, device=hopper).half(), -1)
        x, values = torch.rand(2, k, device=hopper).half(), w.dequantize(torch.float64)
        y = int4_gemm(x, w, config=SMALL, activations="fp8")
        assert relative_error(y, rows.rounded(x).double() @ values.T) < 5e-3
    (w, values), x = (
        random_weights(Int4Key(64, 1024, group_size=-1), hopper),
        torch.randn(9, 1024, device=hopper).half(),
    )
    assert (
        0.02 < relative_error(int4_gemm(x, w, config=SMALL, activations="fp8"), x.double() @ values.double().T) < 0.033
    )


def test_a_token_is_alone_with_its_zeros_infinities_and_nans(hopper):
    (w, _), bias = random_weights(Int4Key(64, 256, group_size=-1), hopper), torch.randn(64, device=hopper).half()
    x = torch.randn(2, 2, 256, device=hopper).half()
    alone = int4_gemm(x[0, 0], w, bias, config=SMALL, activations="fp8")
    x[0, 1], x[1, 0, 7], x[1, 1, 7] = 0, torch.inf, torch.nan
    y = int4_gemm(x, w, bias, config=SMALL, activations="fp8")
    assert torch.equal(y[0], torch.stack([alone, bias]))
    assert y[1].isnan().all()


def test_it_is_used_only_when_asked_for_and_under_torch_compile_too(hopper):
    (w, _), x = random_weights(Int4Key(64, 256, group_size=-1), hopper), torch.randn(3, 256, device=hopper).half()

    def layer(x, activations):
        return int4_gemm(x, w, config=SMALL, activations=activations)

    plain, quantised = layer(x, None), layer(x, "fp8")
    assert not torch.equal(plain, quantised)
    assert torch.equal(layer(x, None), plain)
    assert torch.equal(torch.compile(layer, backend="aot_eager", fullgraph=True)(x, "fp8"), quantised)


@pytest.mark.gpu
def test_a_graph_quantises_each_replays_tokens():
    (w, _), x = random_weights(Int4Key(512, 1024), "cuda"), torch.randn(300, 1024, device="cuda").half()
    int4_gemm(x, w, activations="fp8")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = int4_gemm(x, w, activations="fp8")
    x.normal_(std=5)
    graph.replay()
    assert torch.equal(y, int4_gemm(x, w, activations="fp8"))


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize(
    "key", [Int4Key(70, 1024, zero_points=True, activations="fp8"), Mxfp4Key(70, 2880, activations="fp8")], ids=str
)
def test_the_tuner_finds_right_results_right(hopper, key, exact):
    workload = workloads.workload(key, hopper, exact)
    case = workload.case(11)
    case.direct(Config(SMALL.instance, 2))(workload.weights)
    assert case.error() <= (0 if exact else 0.5)


def test_what_has_no_kernel_is_refused_by_name():
    x, dense = torch.randn(2, 128).half(), torch.randn(8, 128).half()
    with pytest.raises(InputError, match="fp8 activations need a Hopper GPU"):
        int4_gemm(x, quantize_int4(dense), activations="fp8")
    with pytest.raises(InputError, match="no kernel for nvfp4 weights with fp8 activations"):
        fp4_gemm(x, quantize_fp4(dense, "nvfp4"), activations="fp8")
    for wrong in ("int8", torch.float8_e4m3fn, True, ["fp8"]):
        with pytest.raises(InputError, match="activations must be 'fp8'"):
            int4_gemm(x, quantize_int4(dense), activations=wrong)
